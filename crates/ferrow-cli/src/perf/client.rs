//! The connector's half of a test.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrow::{Error, Message, Transport};
use serde::Serialize;

use super::channel::{self, Blocking, Channel, Polled, Watchdog};
use super::protocol::{self, Api, CHECKED, Plan, TIMED, TOTALS, Test, Totals};
use crate::peers::{CLOSE_TIMEOUT, Connect};

/// Past this many round trips, the percentiles come from a uniform sample.
const MAX_SAMPLES: usize = 1 << 20;
/// A stream reads the clock once for about this many bytes.
const BYTES_PER_CLOCK_READ: usize = 64 << 10;

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) plan: Plan,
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
    let message = Message::new(protocol::payload(plan.size));
    let report = match plan.api {
        Api::Polled => {
            let id = transport.connect(address, &options)?;
            let mut channel = Polled::new(&mut *transport, id, watchdog);
            channel.wait_until_open().map_err(connect_error)?;
            let report = Sender::new(&mut channel, plan, message).measure(duration);
            channel.close();
            report
        }
        Api::Blocking => {
            let connection = channel::endpoint(transport, &plan)?.connect(address, &options);
            let connection = connection.map_err(|error| connect_error(error.into()))?;
            let mut channel = Blocking { connection, watchdog };
            let report = Sender::new(&mut channel, plan, message).measure(duration);
            _ = channel.connection.close(CLOSE_TIMEOUT);
            report
        }
    };
    report.with_context(|| format!("the test against {address} failed"))
}

struct Sender<'a, C> {
    channel: &'a mut C,
    plan: Plan,
    message: Message,
    sent: u64,
    round_trips: Vec<Duration>,
}

impl<'a, C: Channel> Sender<'a, C> {
    fn new(channel: &'a mut C, plan: Plan, message: Message) -> Self {
        Self { channel, plan, message, sent: 0, round_trips: Vec::new() }
    }

    /// The listener checks every byte before the timed part and after it, and counts throughout.
    fn measure(mut self, duration: Duration) -> Result<Report> {
        self.send_for(CHECKED, duration / 10)?;
        let (cpu, start) = (self.synchronize()?, Instant::now());
        let messages = self.send_for(TIMED, duration)?;
        let cpu = self.synchronize()?.saturating_sub(cpu);
        let seconds = start.elapsed().as_secs_f64();
        let mut times = std::mem::take(&mut self.round_trips);
        self.send_for(CHECKED, Duration::ZERO)?;
        self.synchronize()?;

        times.sort_unstable();
        let micros = |time: &Duration| time.as_nanos() as f64 / 1e3;
        let rate = messages as f64 / seconds;
        Ok(Report {
            plan: self.plan,
            messages,
            seconds,
            round_trip_us: times.get(times.len() / 2).map(micros),
            round_trip_p99_us: times.get(times.len() * 99 / 100).map(micros),
            messages_per_second: rate,
            bytes_per_second: rate * self.plan.size as f64,
            cpu_us_per_message: micros(&cpu) / messages as f64,
        })
    }

    /// Sends at least one message, and goes on for `duration`. Returns how many it sent.
    fn send_for(&mut self, tag: u64, duration: Duration) -> Result<u64> {
        let message = self.message.clone().with_tag(tag);
        let batch = BYTES_PER_CLOCK_READ.div_ceil(self.plan.size.max(64));
        let (end, mut count) = (Instant::now() + duration, 0);
        self.round_trips.clear();
        loop {
            let start = Instant::now();
            if count > 0 && start >= end {
                self.sent += count as u64;
                return Ok(count as u64);
            }
            if self.plan.test == Test::Stream {
                (0..batch).try_for_each(|_| self.channel.send(&message))?;
                count += batch;
                continue;
            }
            self.channel.send(&message)?;
            let echo = self.channel.recv()?;
            self.record(count, start.elapsed());
            ensure!(echo.payload() == message.payload(), "a message came back changed");
            count += 1;
        }
    }

    fn record(&mut self, index: usize, time: Duration) {
        if index < MAX_SAMPLES {
            self.round_trips.push(time);
        } else if let Some(sample) = self.round_trips.get_mut(fastrand::usize(..=index)) {
            *sample = time;
        }
    }

    /// Waits until the listener has all that was sent, and returns both sides' processor time.
    fn synchronize(&mut self) -> Result<Duration> {
        self.channel.send(&Message::default().with_tag(TOTALS))?;
        let theirs = Totals::decode(&self.channel.recv()?)?;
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
