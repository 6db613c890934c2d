//! What the connector asks of the listener, and the messages that follow.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferrow::Message;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::output;

/// How a request for a test starts. The number is the version of this file's formats.
const HELLO: &[u8] = b"ferrow perf 1\n";

pub(super) const MAX_SIZE_BYTES: usize = 1 << 30;
pub(super) const MAX_SPIN_US: u64 = 100_000;

/// The tag of a message that is only counted, unless it is a loan.
pub(super) const TIMED: u64 = 0;
/// The tag of a message whose every byte is checked against a pattern.
pub(super) const CHECKED: u64 = 1;
/// The tag of a request for the listener's [`Totals`], and of the answer.
pub(super) const TOTALS: u64 = 2;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Test {
    /// One message at a time, there and back
    Latency,
    /// Messages in one direction, as fast as they go
    Stream,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Api {
    /// Spin on the transport, which takes a whole core on each side
    Polled,
    /// Blocking calls, with a network thread
    Blocking,
    /// Async calls, on an executor that sleeps whenever it waits
    Async,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) test: Test,
    #[serde(rename = "size_bytes")]
    pub(super) size: usize,
    pub(super) api: Api,
    /// How long a blocking call spins, if not for the runtime's default.
    pub(super) spin_us: Option<u64>,
    /// Whether each message is a new loan, which is written and then read in place.
    #[serde(default)]
    pub(super) loan: bool,
}

impl Plan {
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        Ok([HELLO, &serde_json::to_vec(self)?].concat())
    }

    /// The error is the reason to give the caller.
    pub(super) fn decode(payload: &[u8]) -> Result<Self> {
        let text = payload.strip_prefix(HELLO).context("this is a `ferrow perf` listener")?;
        let plan: Self = serde_json::from_slice(text).ok().context("the test is not known here")?;
        ensure!(plan.size <= MAX_SIZE_BYTES, "the largest size is 1 GiB");
        ensure!(plan.spin_us <= Some(MAX_SPIN_US), "the longest spin is {MAX_SPIN_US} µs");
        Ok(plan)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let test = if self.test == Test::Latency { "latency" } else { "stream" };
        let api = match self.api {
            Api::Polled => "polled",
            Api::Blocking => "blocking",
            Api::Async => "async",
        };
        let loans = if self.loan { " in loans" } else { "" };
        write!(f, "{test}, {}{loans}, {api}", output::count(self.size as u64, "byte"))
    }
}

/// What one side has done so far.
#[derive(Serialize, Deserialize)]
pub(super) struct Totals {
    pub(super) messages: u64,
    pub(super) cpu: Duration,
}

impl Totals {
    pub(super) fn of_this_process(messages: u64) -> Result<Self> {
        Ok(Self { messages, cpu: clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)?.into() })
    }

    pub(super) fn encode(&self) -> Result<Message> {
        Ok(Message::new(serde_json::to_vec(self)?).with_tag(TOTALS))
    }

    pub(super) fn decode(message: &Message) -> Result<Self> {
        serde_json::from_slice(message.payload()).ok().context("the listener's count is garbled")
    }
}
