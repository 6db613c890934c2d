//! Round trips on one connection, beside others that carry nothing but heartbeats.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ferrow::{ConnectOptions, Event, Transport, TransportFactory, Transports};

use super::MEAN;
use crate::suites::socket::idle::raise_descriptor_limit;
use crate::{Child, Sample, hear, tell};

/// Long enough for a heartbeat on each connection, with the default keepalive.
const WINDOW: Duration = Duration::from_secs(4);
const MESSAGE: [u8; 64] = [7; 64];

pub(super) fn turn(address: &str, idle: usize) -> Result<Sample> {
    let mut echo = Child::role("echo", &address)?;
    Child::role("caller", &(echo.hear::<String>()?, idle))?.result()
}

/// The role of the listener. The contender ends it.
pub(super) fn echo() -> Result<()> {
    raise_descriptor_limit()?;
    let (mut transport, mut events) = (Transports::new().create()?, Vec::new());
    tell(&transport.listen(&hear::<String>()?.parse()?)?.to_string())?;
    loop {
        transport.poll(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Requested { connection, .. } => transport.accept(connection)?,
                Event::Message { connection, message } => {
                    transport.send(connection, message.borrowed(), None)?;
                }
                _ => {}
            }
        }
    }
}

pub(super) fn caller() -> Result<()> {
    raise_descriptor_limit()?;
    let (address, idle): (String, usize) = hear()?;
    let (address, mut transport, mut events) =
        (address.parse()?, Transports::new().create()?, Vec::new());
    let mut round_trip = |transport: &mut dyn Transport, connection| -> Result<()> {
        transport.send(connection, (&MESSAGE).into(), None)?;
        loop {
            transport.poll(&mut events);
            for event in events.drain(..) {
                match event {
                    Event::Message { message, .. } if message.payload()[..] == MESSAGE => {
                        return Ok(());
                    }
                    Event::Connected { .. } => {}
                    other => bail!("{other:?}"),
                }
            }
        }
    };
    let mut connections = Vec::new();
    for _ in 0..=idle {
        connections.push(transport.connect(&address, &ConnectOptions::default())?);
        round_trip(&mut *transport, connections[connections.len() - 1])?;
    }
    let (start, mut count) = (Instant::now(), 0u32);
    while start.elapsed() < WINDOW {
        (0..100).try_for_each(|_| round_trip(&mut *transport, connections[idle / 2]))?;
        count += 100;
    }
    let mean = start.elapsed().as_secs_f64() * 1e6 / f64::from(count);
    for connection in connections {
        round_trip(&mut *transport, connection)?;
        ensure!(
            transport.counters(connection).is_some_and(|it| it.reconnects == 0),
            "a connection broke"
        );
    }
    tell(&Sample::new().with(MEAN, mean))
}
