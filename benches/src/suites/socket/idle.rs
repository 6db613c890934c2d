//! What connections cost while they carry nothing but heartbeats.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ferrow::runtime::Connection;
use ferrow::{Address, ConnectOptions, Transports};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::{Child, Metric, Sample, Target, Work, cpu_time, hear, tell};

pub(crate) const CONNECTIONS: usize = 1000;
/// Three heartbeats on each connection, with the default keepalive.
const WINDOW: Duration = Duration::from_secs(10);
const MESSAGE: [u8; 64] = [7; 64];

/// The listener's metric, and the connector's.
pub(crate) const CPU: [Metric; 2] =
    [Metric::new("% CPU, listener"), Metric::new("% CPU, connector")];
pub(crate) const MEMORY: [Metric; 2] =
    [Metric::new("B each, listener"), Metric::new("B each, connector")];
pub(crate) const DESCRIPTORS: [Metric; 2] =
    [Metric::new("descriptors each, listener"), Metric::new("descriptors each, connector")];

/// The work, with a listener at `address`.
pub(crate) fn work(address: &str) -> Work {
    let address = address.to_owned();
    let work = Work::new("1,000 idle connections")
        .contender("Ferrow", move || turn(&address, CONNECTIONS))
        .note("each has carried a message both ways, and then 10 s of default heartbeats")
        .note("CPU is a share of one core; memory is the growth of the resident set");
    let cpu = CPU.map(|metric| Target::at_most(metric, "Ferrow", 1.0));
    let memory = MEMORY.map(|metric| Target::at_most(metric, "Ferrow", 32.0 * 1024.0));
    cpu.into_iter().chain(memory).fold(work, Work::target)
}

pub(crate) fn turn(address: &str, connections: usize) -> Result<Sample> {
    let mut listener = Child::role("idle", &(0, address, connections))?;
    let connector = Child::role("idle", &(1, listener.hear::<String>()?, connections))?;
    let (mut sides, mut sample) = ([listener, connector], Sample::new());
    for (side, child) in sides.iter_mut().enumerate() {
        let (cpu, memory, descriptors) = child.hear()?;
        sample = sample.with(CPU[side].clone(), cpu).with(MEMORY[side].clone(), memory);
        sample = sample.with(DESCRIPTORS[side].clone(), descriptors);
    }
    Ok(sample)
}

/// The role of either side.
pub(crate) fn side() -> Result<()> {
    let (side, address, count): (usize, String, usize) = hear()?;
    let address: Address = address.parse()?;
    raise_descriptor_limit()?;
    let endpoint = Transports::new().endpoint()?;
    let empty = resident_bytes()?;
    if side == 0 {
        tell(&endpoint.listen(&address)?.to_string())?;
    }
    let open = |_| {
        let options = ConnectOptions::default();
        let connection =
            if side == 0 { endpoint.accept()? } else { endpoint.connect(&address, &options)? };
        exchange(&connection).map(|()| connection)
    };
    let connections: Vec<_> = (0..count).map(open).collect::<Result<_>>()?;

    let (start, cpu) = (Instant::now(), cpu_time());
    thread::sleep(WINDOW);
    let share = 100.0 * (cpu_time() - cpu).div_duration_f64(start.elapsed());
    let each = (resident_bytes()? - empty) / count as f64;
    let descriptors = fs::read_dir("/proc/self/fd")?.count() as f64 / count as f64;

    for connection in &connections {
        exchange(connection)?;
        ensure!(connection.counters()?.reconnects == 0, "an idle connection broke");
    }
    tell(&(share, each, descriptors))?;
    // The other side may still be checking. The contender ends both.
    hear()
}

pub(crate) fn raise_descriptor_limit() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

fn exchange(connection: &Connection) -> Result<()> {
    connection.send(&MESSAGE)?;
    ensure!(connection.recv()?.payload()[..] == MESSAGE, "a message was changed");
    Ok(())
}

fn resident_bytes() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(line.context("/proc/self/status has no VmRSS")?.trim().parse::<f64>()? * 1024.0)
}
