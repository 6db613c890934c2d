//! Round trips under tokio, against its own `UnixStream`. Nothing spins.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrow::{ConnectOptions, Connection, Transports};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::cores::Side;
use crate::suites::messaging::job::Job;
use crate::suites::messaging::scratch::Scratch;
use crate::{Child, Metric, Sample, Target, Work, cpu_time, hear, tell};

const DRIVEN: &str = "Ferrow async";
const UNIX_STREAM: &str = "tokio's UnixStream";
const SIZE: usize = 64;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Way {
    /// Tokio's reactor drives the endpoint.
    Driven,
    NetworkThread,
    UnixStream,
}

#[derive(Serialize, Deserialize)]
struct Settings {
    way: Way,
    socket: PathBuf,
    /// How long to measure, on the side that connects.
    duration: Option<Duration>,
}

pub(super) fn work(Job { duration, .. }: Job) -> Work {
    Work::new(format!("Async round trip, {SIZE} B"))
        .pinned()
        .contender(DRIVEN, move || turn(Way::Driven, duration))
        .contender("Ferrow async, no drive", move || turn(Way::NetworkThread, duration))
        .contender(UNIX_STREAM, move || turn(Way::UnixStream, duration))
        .note("all run on tokio's runtime of one thread; without `drive`, Ferrow's network thread wakes it")
        .note("CPU is for one message, in both processes together")
        .target(Target::at_most(Metric::LATENCY, DRIVEN, 1.1).times(UNIX_STREAM))
}

fn turn(way: Way, duration: Duration) -> Result<Sample> {
    let scratch = Scratch::new()?;
    let start = |side: Side, duration| {
        let settings = Settings { way, socket: scratch.socket(), duration };
        side.start(|| Child::role("async", &settings))
    };
    let mut listener = start(Side::Listener, None)?;
    listener.hear::<()>()?;
    let (sample, cpu_us): (Sample, f64) = start(Side::Connector, Some(duration))?.result()?;
    Ok(sample.with(Metric::CPU, cpu_us + listener.result::<f64>()?))
}

/// The role of either side.
pub(super) fn side() -> Result<()> {
    let settings: Settings = hear()?;
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let mut link = Link::open(&settings).await?;
        match settings.duration {
            Some(duration) => {
                measure(&mut link, duration / 10).await?;
                tell(&measure(&mut link, duration).await?)
            }
            None => tell(&answer(&mut link).await?),
        }
    })
}

/// Returns the round trips, and this side's processor time for each.
async fn measure(link: &mut Link, duration: Duration) -> Result<(Sample, f64)> {
    let (cpu, start, mut times) = (cpu_time(), Instant::now(), Vec::new());
    let mut before = start;
    while times.is_empty() || before - start < duration {
        let message = [times.len() as u8; SIZE];
        link.send(&message).await?;
        ensure!(link.recv().await? == Some(message), "a message came back changed");
        let now = Instant::now();
        times.push(now - before);
        before = now;
    }
    let cpu_us = micros_each(cpu, times.len());
    Ok((Sample::of_latencies(&times), cpu_us))
}

/// Returns this side's processor time for each message.
async fn answer(link: &mut Link) -> Result<f64> {
    let (cpu, mut count) = (cpu_time(), 0);
    while let Some(message) = link.recv().await? {
        link.send(&message).await?;
        count += 1;
    }
    Ok(micros_each(cpu, count))
}

fn micros_each(cpu_before: Duration, count: usize) -> f64 {
    (cpu_time() - cpu_before).as_secs_f64() * 1e6 / count as f64
}

enum Link {
    Ferrow(Connection),
    Unix(UnixStream),
}

impl Link {
    /// A listener says when it listens.
    async fn open(Settings { way, socket, duration }: &Settings) -> Result<Self> {
        if *way == Way::UnixStream {
            if duration.is_some() {
                return Ok(Self::Unix(UnixStream::connect(socket).await?));
            }
            let listener = UnixListener::bind(socket)?;
            tell(&())?;
            return Ok(Self::Unix(listener.accept().await?.0));
        }
        let endpoint = Transports::new().endpoint()?;
        if *way == Way::Driven {
            #[expect(deprecated, reason = "its successor is unsafe, for borrowed descriptors")]
            tokio::spawn(endpoint.drive(AsyncFd::new, |descriptor, context| {
                descriptor.poll_read_ready(context).map_ok(|mut ready| ready.clear_ready())
            }));
        }
        let address = format!("shm://{}", socket.display()).parse()?;
        if duration.is_some() {
            let options = ConnectOptions::default();
            return Ok(Self::Ferrow(endpoint.connect_async(&address, &options).await?));
        }
        endpoint.listen(&address)?;
        tell(&())?;
        Ok(Self::Ferrow(endpoint.request_async().await?.accept()?))
    }

    async fn send(&mut self, message: &[u8]) -> Result<()> {
        match self {
            Self::Ferrow(connection) => connection.send_async(message).await?,
            Self::Unix(stream) => stream.write_all(message).await?,
        }
        Ok(())
    }

    /// `None` once the other side has closed.
    async fn recv(&mut self) -> Result<Option<[u8; SIZE]>> {
        match self {
            Self::Ferrow(connection) => match connection.recv_async().await {
                Err(end) if end.is_closed() => Ok(None),
                message => Ok(Some(message?.payload()[..].try_into()?)),
            },
            Self::Unix(stream) => {
                // A read that does not fill its buffer saves tokio another, which would find nothing.
                let mut buffer = [0; 2 * SIZE];
                match stream.read(&mut buffer).await? {
                    0 => Ok(None),
                    bytes => Ok(Some(buffer[..bytes].try_into()?)),
                }
            }
        }
    }
}
