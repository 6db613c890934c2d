//! One end of a connection that carries numbered messages both ways, for the tests of outages.
//!
//! It prints its address. Then it takes a line at a time: `connect ADDRESS`, `accept`,
//! `send COUNT` or nothing. It answers each with what has become of its latest connection.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ferrow::runtime::{Connection, Error};
use ferrow::socket::Settings;
use ferrow::{Address, ConnectOptions, MessageRef};
use ferrow_testkit::pattern;

use crate::role;

#[derive(clap::Args)]
pub(crate) struct Streamer {
    address: Address,
    keepalive_ms: u64,
    reconnect_timeout_ms: u64,
}

impl Streamer {
    pub(crate) fn run(self) -> Result<()> {
        let settings = Settings::default()
            .keepalive(Some(Duration::from_millis(self.keepalive_ms)))
            .reconnect_timeout(Duration::from_millis(self.reconnect_timeout_ms));
        let endpoint = role::transports().settings(settings).endpoint()?;
        println!("{}", endpoint.listen(&self.address)?);
        let mut stream = None;
        for line in io::stdin().lines() {
            let begin = |connection| Some(Stream { connection, sent: 0, received: 0 });
            match line?.split_whitespace().collect::<Vec<_>>()[..] {
                ["connect", address] => {
                    stream = begin(endpoint.connect(&address.parse()?, &ConnectOptions::default())?)
                }
                ["accept"] => stream = begin(endpoint.accept()?),
                ["send", count] => {
                    stream.as_mut().context("not connected")?.send(count.parse()?)?
                }
                [] => {}
                ref words => bail!("{words:?} is no command"),
            }
            println!("{}", stream.as_mut().context("not connected")?.describe()?);
        }
        Ok(())
    }
}

struct Stream {
    connection: Connection,
    sent: u64,
    received: u64,
}

impl Stream {
    fn send(&mut self, count: u64) -> Result<()> {
        for _ in 0..count {
            match self.connection.send(MessageRef::new(&payload(self.sent)).with_tag(self.sent)) {
                Err(Error::Ended { .. }) => break,
                sent => sent?,
            }
            self.sent += 1;
        }
        Ok(())
    }

    /// Takes what has arrived, and gives names and numbers.
    fn describe(&mut self) -> Result<String> {
        let counters = self.connection.counters().unwrap_or_default();
        let state = loop {
            match self.connection.recv_timeout(Duration::from_millis(1)) {
                Ok(message) => {
                    let is_next = message.tag() == self.received
                        && *message.payload() == payload(self.received);
                    ensure!(
                        is_next,
                        "message {} came in place of {}",
                        message.tag(),
                        self.received
                    );
                    self.received += 1;
                }
                Err(Error::TimedOut) => {
                    break format!(
                        "acknowledged={} reconnects={}",
                        counters.messages_acknowledged, counters.reconnects
                    );
                }
                Err(Error::Ended { outcomes: it, .. }) => {
                    break format!(
                        "ended=1 acknowledged={} unknown={} not_sent={}",
                        it.acknowledged, it.unknown, it.not_sent
                    );
                }
                Err(error) => return Err(error.into()),
            }
        };
        Ok(format!("sent={} received={} {state}", self.sent, self.received))
    }
}

fn payload(number: u64) -> Vec<u8> {
    pattern(number, number as usize * 977 % 20_000)
}
