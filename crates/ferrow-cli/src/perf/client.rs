//! The connector's half of a test.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrow::{Error, Loan, Message, Transport};
use quanta::Clock;
use serde::Serialize;

use super::channel::{Channel, Watchdog};
use super::handles::{self, Handles};
use super::histogram::Histogram;
use super::payload;
use super::polled::Polled;
use super::protocol::{Api, CHECKED, Plan, TIMED, TOTALS, Test, Totals};
use crate::peers::Connect;

/// A stream reads the clock once for about this many bytes.
const BYTES_PER_CLOCK_READ: usize = 64 << 10;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) plan: Plan,
    pub(super) encrypted: bool,
    pub(super) messages: u64,
    pub(super) seconds: f64,
    /// The median. A stream has none.
    pub(super) round_trip_us: Option<f64>,
    pub(super) round_trip_p99_us: Option<f64>,
    pub(super) messages_per_second: f64,
    pub(super) bytes_per_second: f64,
    /// The processor time of both sides together.
    pub(super) cpu_us_per_message: f64,
}

/// Connects, and runs `plan` for about `duration`.
pub(super) fn run(
    mut transport: Box<dyn Transport>,
    flags: &Connect,
    plan: Plan,
    duration: Duration,
    watchdog: Watchdog<'_>,
) -> Result<Report> {
    let (address, options) = (&flags.address, flags.options().with_payload(plan.encode()?));
    let connect_error = |error: anyhow::Error| match error.downcast_ref() {
        Some(Error::Ended { reason, .. }) => flags.failure(reason),
        _ => error,
    };
    let sender = Sender::new(plan)?;
    let report = match plan.api {
        Api::Polled => {
            let id = transport.connect(address, &options)?;
            let mut channel = Polled::new(&mut *transport, id, plan.loan, watchdog)?;
            channel.wait_until_open().map_err(connect_error)?;
            let report = sender.measure(&mut channel, duration);
            channel.close();
            report
        }
        Api::Blocking | Api::Async => {
            let endpoint = handles::endpoint(transport, &plan)?;
            let connection = endpoint.connect(address, &options);
            let connection = connection.map_err(|error| connect_error(error.into()))?;
            let mut channel = Handles::new(&endpoint, connection, &plan, watchdog)?;
            let report = sender.measure(&mut channel, duration);
            channel.close();
            report
        }
    };
    report.with_context(|| format!("the test against {address} failed"))
}

struct Sender {
    plan: Plan,
    /// What is sent again and again, unless each message is a loan.
    message: Message,
    sent: u64,
    /// The processor's cycle counter where that is steady, since it is the quickest to read.
    clock: Clock,
}

impl Sender {
    fn new(plan: Plan) -> Result<Self> {
        let mut bytes = Loan::private(if plan.loan { 0 } else { plan.size })?;
        payload::write_pattern(&mut bytes);
        Ok(Self { plan, message: Message::new(bytes), sent: 0, clock: Clock::new() })
    }

    /// Every byte is checked before the timed part and after it. The listener counts throughout.
    fn measure(mut self, channel: &mut impl Channel, duration: Duration) -> Result<Report> {
        let encrypted = channel.peer_info().is_some_and(|peer| peer.encrypted);
        let (mut times, mut untimed) = (Histogram::new(), Histogram::new());
        self.send_for(channel, CHECKED, duration / 10, &mut untimed)?;
        let (cpu, start) = (self.synchronize(channel)?, Instant::now());
        let messages = self.send_for(channel, TIMED, duration, &mut times)?;
        let cpu = self.synchronize(channel)?.saturating_sub(cpu);
        let seconds = start.elapsed().as_secs_f64();
        self.send_for(channel, CHECKED, Duration::ZERO, &mut untimed)?;
        self.synchronize(channel)?;

        let rate = messages as f64 / seconds;
        Ok(Report {
            plan: self.plan,
            encrypted,
            messages,
            seconds,
            round_trip_us: times.percentile_us(50),
            round_trip_p99_us: times.percentile_us(99),
            messages_per_second: rate,
            bytes_per_second: rate * self.plan.size as f64,
            cpu_us_per_message: cpu.as_secs_f64() * 1e6 / messages as f64,
        })
    }

    /// Sends at least one message, and goes on for `duration`. Returns how many it sent.
    ///
    /// The clock is read once between two round trips, so their times leave nothing out.
    fn send_for(
        &mut self,
        channel: &mut impl Channel,
        tag: u64,
        duration: Duration,
        times: &mut Histogram,
    ) -> Result<u64> {
        let Plan { test, size, loan, .. } = self.plan;
        let message = self.message.clone().with_tag(tag);
        let batch = match test {
            Test::Latency => 1,
            Test::Stream => BYTES_PER_CLOCK_READ.div_ceil(size.max(64)) as u64,
        };
        let mut nanos_left = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        let (first, mut before) = (self.sent, self.clock.raw());
        loop {
            let number = self.sent;
            self.sent += batch;
            for number in number..self.sent {
                if loan {
                    payload::send_loan(channel, size, tag, number)?;
                } else {
                    channel.send(&message)?;
                }
            }
            if test == Test::Latency {
                let echo = channel.recv()?;
                let is_whole = echo.tag() == tag && echo.payload().len() == size;
                ensure!(
                    is_whole && payload::is_intact(echo, loan.then_some(number)),
                    "a message came back changed"
                );
                if loan {
                    channel.release();
                }
            }
            let now = self.clock.raw();
            let nanos = self.clock.delta_as_nanos(before, now);
            if test == Test::Latency {
                times.record(nanos);
            }
            if nanos >= nanos_left {
                return Ok(self.sent - first);
            }
            (before, nanos_left) = (now, nanos_left - nanos);
        }
    }

    /// Waits until the listener has all that was sent, and returns both sides' processor time.
    fn synchronize(&self, channel: &mut impl Channel) -> Result<Duration> {
        channel.send(&Message::default().with_tag(TOTALS))?;
        let theirs = Totals::decode(channel.recv()?)?;
        let ours = Totals::of_this_process(self.sent)?;
        ensure!(
            theirs.messages == ours.messages,
            "the listener counted {} messages of {}",
            theirs.messages,
            ours.messages
        );
        Ok(ours.cpu.saturating_add(theirs.cpu))
    }
}
