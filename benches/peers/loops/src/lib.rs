//! The loops of `ferrow perf` over another library, with the command line and the output of
//! `loops.c`.
//!
//! A [`Side`] is handed each message that arrives. So a library can run it wherever that is the
//! quickest: in a loop that spins, or in a callback.

#![forbid(unsafe_code)]

mod certificate;
mod connector;
mod listener;
pub mod topic;

use std::borrow::Cow;
use std::error::Error;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

pub use self::certificate::Certificate;
use self::connector::Connector;
use self::listener::Listener;

pub type Result<T, E = Box<dyn Error + Send + Sync>> = std::result::Result<T, E>;

/// What the loops need of a library. No message may be lost.
pub trait Link {
    /// Bytes in the form that is the quickest to send again and again.
    type Payload;
    /// Dropping it gives its buffer back.
    type Received;

    fn payload(&self, bytes: Vec<u8>) -> Self::Payload;
    fn send(&self, payload: &Self::Payload) -> Result<()>;
    /// Takes a loan, writes `byte` all over it, and sends it.
    fn send_loan(&self, byte: u8) -> Result<()>;
    fn echo(&self, message: &Self::Received) -> Result<()>;

    fn first_byte(message: &Self::Received) -> u8;
    fn bytes(message: &Self::Received) -> Cow<'_, [u8]>;
    /// Whether the bytes still lie where the other side wrote them.
    fn is_in_place(message: &Self::Received) -> bool;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Test {
    Latency,
    Stream,
    /// A stream of loans, whose every byte is written and then read.
    Loans,
}

/// What the command line asks for.
#[derive(Clone, Copy)]
pub struct Job {
    pub test: Test,
    pub size: usize,
    /// The listener's port and the time to measure for, on the side that connects.
    pub connect: Option<(u16, Duration)>,
}

/// A message's first byte. In a timed loan it has the bit of `LOAN`, and so have all the others.
const TIMED: u8 = 0;
const CHECKED: u8 = 1;
const TALLY: u8 = 2;
const LOAN: u8 = 0x80;

/// Where the answer to a tally has the count of messages, and the processor time in nanoseconds.
const COUNT: std::ops::Range<usize> = 8..16;
const CPU: std::ops::Range<usize> = 16..24;

impl Job {
    pub fn from_arguments() -> Result<Self> {
        const USAGE: &str = "usage: PEER latency|stream|loans SIZE spin|sleep [PORT SECONDS]";
        let arguments: Vec<String> = std::env::args().skip(1).collect();
        let (test, size, connect) = match &arguments[..] {
            [test, size, _] => (test, size.parse()?, None),
            [test, size, _, port, seconds] => {
                let duration = Duration::try_from_secs_f64(seconds.parse()?)?;
                (test, size.parse()?, Some((port.parse()?, duration)))
            }
            _ => return Err(USAGE.into()),
        };
        let test = match &**test {
            "latency" => Test::Latency,
            "stream" => Test::Stream,
            "loans" => Test::Loans,
            _ => return Err(USAGE.into()),
        };
        if size < CPU.end {
            return Err(format!("a message needs {} bytes, to hold a tally", CPU.end).into());
        }
        Ok(Self { test, size, connect })
    }

    fn message(&self, kind: u8) -> Vec<u8> {
        (0..self.size).map(|at| if at == 0 { kind } else { (at % 251) as u8 }).collect()
    }
}

/// One end of a test. A connector prints its figures and ends the process; a listener is killed.
pub struct Side<L: Link>(Role<L>);

enum Role<L: Link> {
    Listener(Listener),
    Connector(Connector<L>),
}

impl<L: Link> Side<L> {
    /// A connector sends its first messages here, so the listener must be ready for them.
    pub fn start(job: Job, link: &L) -> Result<Self> {
        Ok(Self(match job.connect {
            None => Role::Listener(Listener::new(job)),
            Some((_, duration)) => Role::Connector(Connector::start(job, duration, link)?),
        }))
    }

    #[inline]
    pub fn handle(&mut self, link: &L, message: L::Received) -> Result<()> {
        match &mut self.0 {
            Role::Listener(listener) => listener.handle(link, message),
            Role::Connector(connector) => connector.handle(link, message),
        }
    }
}

/// Reads every byte as `ferrow perf --loan` does, and says whether all are `expected`.
#[inline]
fn repeats(bytes: &[u8], expected: u8) -> bool {
    bytes.iter().fold(0, |wrong, byte| wrong | (byte ^ expected)) == 0
}

fn cpu_nanos() -> Result<u64> {
    Ok(Duration::from(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)?).as_nanos() as u64)
}
