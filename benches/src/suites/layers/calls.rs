//! Calls of 64 B over TCP, against plain messages and tonic's gRPC.

use std::collections::VecDeque;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrow::{Connection, Transports};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

use crate::suites::messaging::package::Package;
use crate::{Child, Effort, Metric, Sample, Target, Work, hear, tell};

static TONIC: Package = Package::new("tonic");
const REQUEST: [u8; 64] = [7; 64];
const PATIENCE: Duration = Duration::from_secs(10);
const CALLS: &str = "Ferrow";
const FUTURES: &str = "Ferrow under tokio";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Way {
    Messages,
    Calls,
    Futures,
}

pub(super) fn works(effort: Effort) -> Vec<Work> {
    let seconds = effort.pick(0.15, 1.0);
    let work = |name, at_once: usize| {
        Work::new(name)
            .contender(CALLS, move || ours(Way::Calls, at_once, seconds))
            .contender(FUTURES, move || ours(Way::Futures, at_once, seconds))
            .contender("tonic", move || tonic(at_once, seconds))
            .note("tokio has one thread on each side, which is the faster for tonic")
    };
    vec![
        work("A call of 64 B, one at a time", 1)
            .contender("plain messages", move || ours(Way::Messages, 1, seconds))
            .target(Target::at_most(Metric::LATENCY, CALLS, 1.1).times("plain messages"))
            .target(Target::at_most(Metric::LATENCY, CALLS, 0.3).times("tonic")),
        work("Calls of 64 B, 64 at a time", 64)
            .target(Target::at_least(Metric::MESSAGES, CALLS, 5.0).times("tonic"))
            .target(Target::at_least(Metric::MESSAGES, FUTURES, 5.0).times("tonic")),
    ]
}

/// Every contender reports the microseconds of each call.
fn sample(times: Vec<f64>, at_once: usize, seconds: f64) -> Sample {
    match at_once {
        1 => Sample::of_latencies(&Vec::from_iter(
            times.iter().map(|it| Duration::from_secs_f64(it / 1e6)),
        )),
        _ => Sample::new().with(Metric::MESSAGES, times.len() as f64 / seconds),
    }
}

fn ours(way: Way, at_once: usize, seconds: f64) -> Result<Sample> {
    let mut server = Child::role("serve", &way)?;
    let client = Child::role("call", &(way, server.hear::<String>()?, at_once, seconds))?;
    Ok(sample(client.result()?, at_once, seconds))
}

fn tonic(at_once: usize, seconds: f64) -> Result<Sample> {
    let start =
        |arguments: &[String]| Child::program(Command::new(TONIC.program()?).args(arguments), "");
    let mut server = start(&[])?;
    let client = start(&[server.line()?, at_once.to_string(), seconds.to_string()])?;
    Ok(sample(client.result()?, at_once, seconds))
}

#[expect(deprecated, reason = "its successor is unsafe, for borrowed descriptors")]
fn under_tokio<T>(endpoint: &ferrow::Endpoint, work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.spawn(endpoint.drive(AsyncFd::new, |it, context| {
        it.poll_read_ready(context).map_ok(|mut guard| guard.clear_ready())
    }));
    runtime.block_on(work)
}

pub(super) fn serve() -> Result<()> {
    let (way, server): (Way, _) = (hear()?, Transports::new().endpoint()?);
    server.accept_all()?;
    tell(&server.listen(&"tcp://127.0.0.1:0".parse()?)?.to_string())?;
    loop {
        match way {
            Way::Messages => server.recv().and_then(|(from, message)| from.send(&message))?,
            Way::Calls => server.recv_call().and_then(|call| {
                let echo = call.request().payload().clone();
                call.reply(&echo)
            })?,
            Way::Futures => under_tokio(&server, async {
                loop {
                    let call = server.recv_call_async().await?;
                    let echo = call.request().payload().clone();
                    tokio::spawn(async move { call.reply_async(&echo).await });
                }
            })?,
        }
    }
}

pub(super) fn call() -> Result<()> {
    let (way, address, at_once, seconds): (Way, String, usize, f64) = hear()?;
    let client = Transports::new().endpoint()?;
    let connection = client.connect(&address.parse()?, &Default::default())?;
    let run = |seconds| {
        let end = Instant::now() + Duration::from_secs_f64(seconds);
        match way {
            Way::Futures => under_tokio(&client, futures(&connection, at_once, end)),
            _ => blocking(&connection, way, at_once, end),
        }
    };
    run(seconds / 10.0)?;
    tell(&run(seconds)?)
}

fn blocking(connection: &Connection, way: Way, at_once: usize, end: Instant) -> Result<Vec<f64>> {
    let (mut times, mut pending, mut last) = (Vec::new(), VecDeque::new(), Instant::now());
    while last < end {
        while way == Way::Calls && pending.len() < at_once {
            pending.push_back(connection.start_call(&REQUEST, PATIENCE)?);
        }
        let reply = match pending.pop_front() {
            Some(call) => call.wait()?,
            None => connection.send(&REQUEST).and_then(|()| connection.recv())?,
        };
        ensure!(reply.payload()[..] == REQUEST, "a reply is wrong");
        let before = std::mem::replace(&mut last, Instant::now());
        times.push((last - before).as_secs_f64() * 1e6);
    }
    Ok(times)
}

async fn futures(connection: &Connection, at_once: usize, end: Instant) -> Result<Vec<f64>> {
    let caller = |connection: Connection| async move {
        let (mut times, mut last) = (Vec::new(), Instant::now());
        while last < end {
            let reply = connection.call_async(&REQUEST, PATIENCE).await?;
            ensure!(reply.payload()[..] == REQUEST, "a reply is wrong");
            let before = std::mem::replace(&mut last, Instant::now());
            times.push((last - before).as_secs_f64() * 1e6);
        }
        Ok(times)
    };
    let callers = tokio::task::JoinSet::from_iter((0..at_once).map(|_| caller(connection.clone())));
    Ok(callers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat())
}
