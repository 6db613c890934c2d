//! One publisher and three subscribers, none of which may lose a message.
//!
//! A peer is a program. With `SIZE COUNT` it prints its address, waits for three subscribers and
//! publishes. With `SIZE COUNT ADDRESS` it subscribes. Each then prints the seconds from its first
//! message to its last, and the processor's microseconds in that time. Message `n` is full of the byte `n`.

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrow::{Message, Subscription, Transports};

use crate::compiler::compile;
use crate::suites::messaging::package::Package;
use crate::suites::messaging::scratch::Scratch;
use crate::suites::socket::ZMQ;
use crate::{Child, Effort, Metric, Sample, Target, Work, cpu_time, hear, tell};

static ZENOH: Package = Package::new("zenoh-topic");
static ICEORYX2: Package = Package::new("iceoryx2-topic");
const FERROW: &str = "Ferrow";
const FRAME_BYTES: usize = 1 << 20;

pub(super) fn works(effort: Effort) -> Vec<Work> {
    let (small, frames) =
        ((64, effort.pick(200_000, 2_000_000)), (FRAME_BYTES, effort.pick(100, 600)));
    let zeromq = move || {
        peer(
            &compile(&[("peer.c", include_str!("c/zeromq.c"))], Some(ZMQ))?.path().join("peer"),
            small,
        )
    };
    vec![
        Work::new("A topic of 64 B to three subscribers, TCP")
            .contender(FERROW, move || ours(small))
            .contender("ZeroMQ", zeromq)
            .contender("Zenoh", move || peer(ZENOH.program()?, small))
            .note("each message counts once, when the slowest subscriber has it")
            .target(Target::at_least(Metric::MESSAGES, FERROW, 2.0).times_best(["ZeroMQ", "Zenoh"])),
        Work::new("A topic of 1 MiB to three subscribers, shared memory")
            .contender(FERROW, move || ours(frames))
            .contender("iceoryx2", move || peer(ICEORYX2.program()?, frames))
            .note("the publisher writes a frame each 2 ms, and each subscriber sleeps and reads all of it")
            .target(Target::at_most(Metric::CPU, FERROW, 1.0).times("iceoryx2")),
    ]
}

fn ours((size, count): (usize, usize)) -> Result<Sample> {
    let scratch = Scratch::new()?;
    let listen =
        if size == FRAME_BYTES { scratch.shm_address() } else { "tcp://127.0.0.1:0".into() };
    turn((size, count), |address| {
        Child::role("topic", &(size, count, address.is_none(), address.unwrap_or(&listen)))
    })
}

fn peer(program: &Path, (size, count): (usize, usize)) -> Result<Sample> {
    let scratch = Scratch::new()?;
    turn((size, count), |address| {
        let mut command = Command::new(program);
        command.env("PEER_FOLDER", scratch.folder()).env("PEER_NAME", scratch.name());
        Child::program(command.args([size, count].map(|it| it.to_string())).args(address), "")
    })
}

fn turn(
    (size, count): (usize, usize),
    start: impl Fn(Option<&str>) -> Result<Child>,
) -> Result<Sample> {
    let mut all = vec![start(None)?];
    let address = all[0].line()?;
    for _ in 0..3 {
        all.push(start(Some(&address))?);
    }
    let reports = all.iter_mut().map(Child::hear).collect::<Result<Vec<(f64, f64)>>>()?;
    let (seconds, cpu) = reports.iter().fold((0.0, 0.0), |sum, it| (it.0.max(sum.0), it.1 + sum.1));
    Ok(match size {
        FRAME_BYTES => Sample::new().with(Metric::CPU, cpu / count as f64),
        _ => Sample::new().with(Metric::MESSAGES, count as f64 / seconds),
    })
}

pub(super) fn side() -> Result<()> {
    let (size, count, publishes, address): (usize, usize, bool, String) = hear()?;
    // Four processes on few cores gain nothing by spinning, and the peers sleep too.
    let endpoint = Transports::new().spin(Duration::ZERO).endpoint()?;
    let mut start = None;
    let mut started = || *start.get_or_insert_with(|| (Instant::now(), cpu_time()));
    let publisher = endpoint.publisher()?;
    if publishes {
        println!("{}", endpoint.listen(&address.parse()?)?);
        publisher.wait_for_subscribers(3, Duration::from_secs(60))?;
        started();
        for number in 0..count {
            if size == FRAME_BYTES {
                let mut frame = endpoint.loan(size)?;
                frame.fill(number as u8);
                publisher.publish("t", &Message::new(frame))?;
                thread::sleep(Duration::from_millis(2));
            } else {
                publisher.publish("t", &[number as u8; 64])?;
            }
        }
    } else {
        let queue = Subscription::holding(if size == FRAME_BYTES { 8 } else { 32_768 });
        let subscriber = endpoint.subscribe(&address.parse()?, &queue.prefix("t").in_place())?;
        for number in 0..count {
            let sample = subscriber.recv()?;
            started();
            let wrong =
                sample.message().payload().iter().fold(0, |all, byte| all | byte ^ number as u8);
            ensure!(wrong == 0, "message {number} is wrong");
        }
    }
    let (time, cpu) = started();
    tell(&(time.elapsed().as_secs_f64(), (cpu_time() - cpu).as_secs_f64() * 1e6))?;
    hear()
}
