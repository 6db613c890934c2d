//! What a further reader of each message costs its sender.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrow::{ConnectOptions, Endpoint, Loan, Message, TransportFactory, Transports};
use serde::{Deserialize, Serialize};

use crate::cores::Side;
use crate::suites::messaging::job::Job;
use crate::suites::messaging::scratch::Scratch;
use crate::{Child, Metric, Sample, Target, Work, cpu_time, hear, plot, tell};

const LOANS: &str = "Ferrow loans";
const ONE_COPY: &str = "one memcpy";
const MORE_READERS: usize = 2;
const ONE: Metric = Metric::new("µs with 1");
const THREE: Metric = Metric::new("µs with 3");
const FURTHER: Metric = Metric::new("µs a reader");

#[derive(Clone, Serialize, Deserialize)]
struct Settings {
    address: String,
    size: usize,
    duration: Duration,
    readers: usize,
    lends: bool,
}

pub(super) fn work(job: Job) -> Work {
    Work::new(format!("A further reader, {}", plot::bytes(job.size)))
        .pinned()
        .contender(LOANS, move || turn(job, true))
        .contender("Ferrow, no loans", move || turn(job, false))
        .contender(ONE_COPY, move || Side::Connector.start(|| copy(job)))
        .note("the figures are the sender's processor time for a message beyond writing it, with 1 reader and with 3")
        .note(
            "the readers share a core, so all sides sleep; each reads every byte, and then answers",
        )
        .target(Target::at_most(FURTHER, LOANS, 0.25).times(ONE_COPY))
}

fn turn(job: Job, lends: bool) -> Result<Sample> {
    let sender_us = |readers| -> Result<f64> {
        let scratch = Scratch::new()?;
        let (size, duration) = (job.size, job.duration / 2);
        let settings = Settings { address: scratch.shm_address(), size, duration, readers, lends };
        let start = |side: Side, role| side.start(|| Child::role(role, &settings));
        let sender = start(Side::Connector, "writer")?;
        let readers = (0..readers).map(|_| start(Side::Listener, "reader"));
        let readers = readers.collect::<Result<Vec<_>>>()?;
        let micros = sender.result()?;
        readers.into_iter().try_for_each(|reader| reader.finish().map(drop))?;
        Ok(micros)
    };
    let (one, three) = (sender_us(1)?, sender_us(1 + MORE_READERS)?);
    let further = (three - one).max(0.0) / MORE_READERS as f64;
    Ok(Sample::new().with(FURTHER, further).with(ONE, one).with(THREE, three))
}

/// The least that a copy can cost: between two buffers that stay in one core's caches.
fn copy(job: Job) -> Result<Sample> {
    let (source, mut target) = (vec![1u8; job.size], vec![2u8; job.size]);
    let times = [(); 9].map(|()| {
        let start = Instant::now();
        black_box(&mut target).copy_from_slice(black_box(&source));
        start.elapsed().as_secs_f64() * 1e6
    });
    Ok(Sample::new().with(FURTHER, times.into_iter().fold(f64::MAX, f64::min)))
}

fn endpoint() -> Result<Endpoint> {
    Ok(Endpoint::builder().spin(Duration::ZERO).build(Transports::new().create()?)?)
}

/// The role that sends each message to every reader, and waits for their answers.
pub(super) fn writer() -> Result<()> {
    let Settings { address, size, duration, readers, lends } = hear()?;
    let endpoint = endpoint()?;
    endpoint.listen(&address.parse()?)?;
    let readers = (0..readers).map(|_| endpoint.accept()).collect::<Result<Vec<_>, _>>()?;
    let mut number = 0u8;
    let mut send_for = |duration| -> Result<f64> {
        let (start, mut spent, mut count) = (Instant::now(), Duration::ZERO, 0);
        while count < 4 || start.elapsed() < duration {
            let mut loan = if lends { endpoint.loan(size)? } else { Loan::private(size)? };
            loan.fill(number);
            let (message, written) = (Message::new(loan), cpu_time());
            readers.iter().try_for_each(|reader| reader.send_owned(&message))?;
            readers.iter().try_for_each(|reader| reader.recv().map(drop))?;
            spent += cpu_time() - written;
            (count, number) = (count + 1, number.wrapping_add(1));
        }
        Ok(spent.as_secs_f64() * 1e6 / f64::from(count))
    };
    send_for(duration / 10)?;
    tell(&send_for(duration)?)
}

/// The role that reads every byte in place, and answers.
pub(super) fn reader() -> Result<()> {
    let Settings { address, .. } = hear()?;
    let options = ConnectOptions::default().waiting_for_listener();
    let connection = endpoint()?.connect(&address.parse()?, &options)?;
    for number in (0..=u8::MAX).cycle() {
        let wrong = match connection.recv_in_place() {
            Err(end) if end.is_closed() => break,
            message => message?.payload().iter().fold(0, |wrong, byte| wrong | (byte ^ number)),
        };
        ensure!(wrong == 0, "bytes have changed");
        connection.send("read")?;
    }
    Ok(())
}
