//! An urgent ping, on a connection that is kept full of 16 MiB messages.

use std::time::{Duration, Instant};

use anyhow::Result;
use ferrow::{Error, Message, MessageRef, Transports};

use crate::suites::messaging::scratch::Scratch;
use crate::{Child, Effort, Metric, Sample, Target, Work, hear, tell};

const SHARE: Metric = Metric::new("p99, as a share of one message's time");
const MESSAGE_TIME: Metric = Metric::new("µs for one message");
const BETWEEN_PINGS: Duration = Duration::from_millis(1);

pub(super) fn works(effort: Effort) -> Vec<Work> {
    let seconds = effort.pick(0.3, 2.0);
    let work = |name: &'static str| {
        Work::new(format!("A ping during a stream of 16 MiB messages, {name}"))
            .contender("urgent", move || turn(name, true, seconds))
            .contender("in line", move || turn(name, false, seconds))
            .target(Target::at_most(SHARE, "urgent", 0.25))
    };
    vec![work("shared memory"), work("TCP")]
}

fn turn(path: &str, is_urgent: bool, seconds: f64) -> Result<Sample> {
    let scratch = Scratch::new()?;
    let address = if path == "TCP" { "tcp://127.0.0.1:0".into() } else { scratch.shm_address() };
    let mut server = Child::role("pong", &address)?;
    let (times, messages): (Vec<Duration>, f64) =
        Child::role("ping", &(server.hear::<String>()?, is_urgent, seconds))?.result()?;
    let (sample, each) = (Sample::of_latencies(&times), seconds * 1e6 / messages);
    let share = sample.get(&Metric::P99).unwrap_or(f64::NAN) / each;
    Ok(sample.with(MESSAGE_TIME, each).with(SHARE, share))
}

pub(super) fn pong() -> Result<()> {
    let server = Transports::new().endpoint()?;
    tell(&server.listen(&hear::<String>()?.parse()?)?.to_string())?;
    let connection = server.accept()?;
    while let Ok(message) = connection.recv() {
        if message.payload().is_empty() {
            connection.send(&message)?;
        }
    }
    Ok(())
}

pub(super) fn ping() -> Result<()> {
    let (address, is_urgent, seconds): (String, bool, f64) = hear()?;
    let connection =
        Transports::new().endpoint()?.connect(&address.parse()?, &Default::default())?;
    let bulk = Message::new(vec![1; 16 << 20]);
    let ping = if is_urgent { MessageRef::default().urgent() } else { MessageRef::default() };
    let run = |seconds| -> Result<_> {
        let (start, mut times, mut messages) = (Instant::now(), Vec::new(), 0.0);
        while start.elapsed().as_secs_f64() < seconds {
            let pause = Instant::now() + BETWEEN_PINGS;
            loop {
                match connection
                    .send_timeout(&bulk, pause.saturating_duration_since(Instant::now()))
                {
                    Err(Error::TimedOut) => break,
                    sent => sent.map(|()| messages += 1.0)?,
                }
            }
            let sent = Instant::now();
            connection.send(ping).and_then(|()| connection.recv())?;
            times.push(sent.elapsed());
        }
        Ok((times, messages))
    };
    run(seconds / 4.0)?;
    tell(&run(seconds)?)
}
