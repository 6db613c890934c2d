//! The side that sends and measures.

use std::hint::black_box;
use std::process;
use std::time::{Duration, Instant};

use quanta::Clock;

use crate::{CHECKED, COUNT, CPU, Job, LOAN, Link, Result, TALLY, TIMED, Test, cpu_nanos, repeats};

/// A stream reads the clock once for about this many bytes.
const BYTES_PER_CLOCK_READ: usize = 64 << 10;

/// Each ends with a tally, which says that the listener has all of it.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    WarmUp,
    Timed,
    LastCheck,
}

pub(crate) struct Connector<L: Link> {
    job: Job,
    duration: Duration,
    timed: L::Payload,
    checked: L::Payload,
    expected: Vec<u8>,
    phase: Phase,
    sent: u64,
    clock: Clock,
    /// The clock's last reading, and what was then left of the phase.
    read_at: u64,
    nanos_left: u64,
    round_trips: Vec<u64>,
    /// At each tally: the time, the messages sent, and both sides' processor time.
    tallies: Vec<(Instant, u64, u64)>,
}

impl<L: Link> Connector<L> {
    pub(crate) fn start(job: Job, duration: Duration, link: &L) -> Result<Self> {
        let mut connector = Self {
            job,
            duration,
            timed: link.payload(job.message(TIMED)),
            checked: link.payload(job.message(CHECKED)),
            expected: job.message(CHECKED),
            phase: Phase::WarmUp,
            sent: 0,
            clock: Clock::new(),
            read_at: 0,
            nanos_left: 0,
            round_trips: Vec::new(),
            tallies: Vec::new(),
        };
        connector.begin(link, Phase::WarmUp, duration / 10)?;
        Ok(connector)
    }

    #[inline]
    pub(crate) fn handle(&mut self, link: &L, message: L::Received) -> Result<()> {
        match L::first_byte(&message) {
            TALLY => return self.end_phase(link, message),
            // Otherwise the echo's bytes would never leave the other side's core.
            TIMED if L::is_in_place(&message) => _ = black_box(repeats(&L::bytes(&message), 0)),
            TIMED => {}
            _ if L::bytes(&message) == self.expected => {}
            _ => return Err("a message came back changed".into()),
        }
        let nanos = self.lap();
        if self.nanos_left > 0 { self.send(link) } else { Self::ask_for_tally(link) }?;
        if self.phase == Phase::Timed {
            self.round_trips.push(nanos);
        }
        Ok(())
    }

    fn begin(&mut self, link: &L, phase: Phase, duration: Duration) -> Result<()> {
        (self.phase, self.nanos_left) = (phase, duration.as_nanos() as u64);
        self.read_at = self.clock.raw();
        if self.job.test == Test::Latency {
            return self.send(link);
        }
        loop {
            (0..BYTES_PER_CLOCK_READ.div_ceil(self.job.size)).try_for_each(|_| self.send(link))?;
            self.lap();
            if self.nanos_left == 0 {
                return Self::ask_for_tally(link);
            }
        }
    }

    #[inline]
    fn send(&mut self, link: &L) -> Result<()> {
        let number = self.sent;
        self.sent += 1;
        match self.phase {
            Phase::Timed if self.job.test == Test::Loans => link.send_loan(number as u8 | LOAN),
            Phase::Timed => link.send(&self.timed),
            _ => link.send(&self.checked),
        }
    }

    /// Reads the clock, and returns the nanoseconds since it was last read.
    #[inline]
    fn lap(&mut self) -> u64 {
        let now = self.clock.raw();
        let nanos = self.clock.delta_as_nanos(self.read_at, now);
        (self.read_at, self.nanos_left) = (now, self.nanos_left.saturating_sub(nanos));
        nanos
    }

    fn ask_for_tally(link: &L) -> Result<()> {
        link.send(&link.payload(vec![TALLY]))
    }

    #[cold]
    fn end_phase(&mut self, link: &L, tally: L::Received) -> Result<()> {
        let [count, cpu] = [COUNT, CPU].map(|at| L::bytes(&tally)[at].try_into());
        drop(tally);
        if u64::from_ne_bytes(count?) != self.sent {
            return Err("the listener counted another number of messages".into());
        }
        self.tallies.push((Instant::now(), self.sent, u64::from_ne_bytes(cpu?) + cpu_nanos()?));
        match self.phase {
            Phase::WarmUp => self.begin(link, Phase::Timed, self.duration),
            Phase::Timed => self.begin(link, Phase::LastCheck, Duration::ZERO),
            Phase::LastCheck => self.report(),
        }
    }

    fn report(&mut self) -> ! {
        let (before, after) = (self.tallies[0], self.tallies[1]);
        let messages = (after.1 - before.1) as f64;
        let rate = messages / (after.0 - before.0).as_secs_f64();
        let cpu = (after.2 - before.2) as f64 / 1e3 / messages;
        self.round_trips.sort_unstable();
        print!("{{");
        for (key, percent) in [("round_trip_us", 50), ("round_trip_p99_us", 99)] {
            if let Some(&nanos) = self.round_trips.get(self.round_trips.len() * percent / 100) {
                print!("\"{key}\":{},", nanos as f64 / 1e3);
            }
        }
        println!("\"messages_per_second\":{rate},\"cpu_us_per_message\":{cpu}}}");
        process::exit(0)
    }
}
