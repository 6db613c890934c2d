//! Ferrow's RMA: a stream of reads or writes of one region, with both sides spinning.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ferrow::{
    Access, Bytes, ConnectOptions, ConnectionId, Event, Region, RegionHandle, Token, Transfer,
    Transport, TransportFactory, Transports,
};

use super::Provider;
use crate::suites::messaging::job::Job;
use crate::{Child, Metric, Sample, hear, tell};

/// As in `c/rma.c`.
const UNDER_WAY: usize = 4;

pub(super) fn turn(provider: Provider, writes: bool, job: Job) -> Result<Sample> {
    let mut target = Child::role("target", &(provider.address(), job.size))?;
    let (address, handle): (String, Vec<u8>) = target.hear()?;
    let settings = (address, handle, job.size, writes, job.duration);
    Child::role("initiator", &settings)?.result()
}

/// The role of the side with the region. The contender ends it.
pub(super) fn target() -> Result<()> {
    let (address, size): (String, usize) = hear()?;
    let (mut transport, region) =
        (Transports::new().create()?, Region::new(size, Access::ReadWrite)?);
    transport.rma().context("there is no RMA")?.register(&region)?;
    tell(&(transport.listen(&address.parse()?)?.to_string(), region.handle().to_bytes().to_vec()))?;
    let mut events = Vec::new();
    loop {
        transport.poll(&mut events);
        for event in events.drain(..) {
            if let Event::Requested { connection, .. } = event {
                transport.accept(connection)?;
            }
        }
    }
}

pub(super) fn initiator() -> Result<()> {
    let (address, handle, size, writes, duration): (String, Vec<u8>, usize, bool, Duration) =
        hear()?;
    let (mut transport, mut events) = (Transports::new().create()?, Vec::new());
    let connection = transport.connect(&address.parse()?, &ConnectOptions::default())?;
    while events.is_empty() {
        transport.poll(&mut events);
    }
    let info = transport.peer_info(connection).with_context(|| format!("{events:?}"))?;
    ensure!(info.direct_rma, "RMA would be emulated");

    let handle = RegionHandle::from_bytes(&handle)?;
    let sent: Bytes = (0..size).map(|at| (at % 251) as u8).collect();
    let (write, read) = (Transfer::write(handle, 0, sent.clone()), Transfer::read(handle, 0, size));
    let mut run = |transfer, duration| repeat(&mut *transport, connection, transfer, duration);
    run(&write, duration / 10)?;
    let (rate, _) = run(if writes { &write } else { &read }, duration)?;
    ensure!(run(&read, Duration::ZERO)?.1 == sent, "the bytes were changed");
    tell(&Sample::new().with(Metric::BYTES, rate * size as f64))
}

/// Transfers for `duration`, and at least once. Returns how many there were in a second, and what
/// the last one read.
fn repeat(
    transport: &mut dyn Transport,
    connection: ConnectionId,
    transfer: &Transfer,
    duration: Duration,
) -> Result<(f64, Bytes)> {
    let (start, mut events, mut started, mut finished) = (Instant::now(), Vec::new(), 0, 0);
    loop {
        let goes_on = started == 0 || start.elapsed() < duration;
        if goes_on && started < finished + UNDER_WAY {
            transport.rma().context("there is no RMA")?.transfer(connection, transfer, Token(0))?;
            started += 1;
        }
        transport.poll(&mut events);
        for event in events.drain(..) {
            let Event::Transferred { result, .. } = event else { bail!("unexpected {event:?}") };
            let data = result?;
            finished += 1;
            if finished == started && start.elapsed() >= duration {
                return Ok((finished as f64 / start.elapsed().as_secs_f64(), data));
            }
        }
    }
}
