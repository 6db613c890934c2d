use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use ferrow_wire::Settings;

use super::ScriptError;
use super::words::{Words, write_flags};

const DEFAULT_BYTES: usize = 8 << 20;

/// The limits and timeouts that a scenario asks of its transports. As text it can be a worker's
/// argument: `queue=4096 window=512 short-timeouts`.
///
/// A transport may ignore the sizes, and then meets fewer full queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tuning {
    /// The queued bytes at which a connection is full.
    pub queue_bytes: usize,
    /// The bytes that may arrive on a paused connection.
    pub window_bytes: usize,
    /// Whether a silence of some milliseconds may end a connection. Otherwise none may, for as
    /// long as a busy machine can keep a process waiting.
    pub short_timeouts: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { queue_bytes: DEFAULT_BYTES, window_bytes: DEFAULT_BYTES, short_timeouts: false }
    }
}

impl Tuning {
    /// The same as settings of Ferrow's own protocol.
    pub fn settings(&self) -> Settings {
        let sized = Settings::default()
            .send_queue_bytes(self.queue_bytes)
            .receive_window_bytes(self.window_bytes);
        // The long one outlasts the driver's deadline, so that no timer hides a lost wake-up.
        let timeout = Duration::from_millis(if self.short_timeouts { 30 } else { 600_000 });
        sized
            .keepalive(Some(timeout))
            .local_keepalive(self.short_timeouts.then_some(timeout))
            .reconnect_timeout(timeout)
            .handshake_timeout(timeout)
    }

    pub(super) fn read(text: &str) -> Result<Self, String> {
        let mut words = Words::new(text);
        let tuning = Self {
            queue_bytes: words.count("queue", DEFAULT_BYTES, 1 << 30)?,
            window_bytes: words.count("window", DEFAULT_BYTES, 1 << 30)?,
            short_timeouts: words.flag("short-timeouts"),
        };
        words.finish(tuning)
    }
}

impl FromStr for Tuning {
    type Err = ScriptError;

    fn from_str(text: &str) -> Result<Self, ScriptError> {
        Self::read(text).map_err(|problem| ScriptError { line: 1, problem })
    }
}

impl Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue={} window={}", self.queue_bytes, self.window_bytes)?;
        write_flags(f, &[("short-timeouts", self.short_timeouts)])
    }
}
