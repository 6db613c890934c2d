use std::ops::Range;
use std::time::Duration;

/// What a [`Simulator`](crate::Simulator) does to new streams. By default they are perfect.
#[derive(Clone, Debug)]
pub struct Faults {
    pub(super) longest_delay: Duration,
    pub(super) partial_io: bool,
    pub(super) buffer_bytes: usize,
    pub(super) cut_every: Option<Range<u64>>,
    pub(super) stall_every: Option<(Range<u64>, Duration)>,
    pub(super) alter_every: Option<Range<u64>>,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            longest_delay: Duration::ZERO,
            partial_io: false,
            buffer_bytes: 256 << 10,
            cut_every: None,
            stall_every: None,
            alter_every: None,
        }
    }
}

impl Faults {
    /// Delays each write, dial and hang-up by up to `longest`. Bytes keep their order.
    pub fn delay(self, longest: Duration) -> Self {
        Self { longest_delay: longest, ..self }
    }

    /// Makes writes take, and reads give, only a random part of what they could.
    pub fn partial_io(self) -> Self {
        Self { partial_io: true, ..self }
    }

    /// How many unread bytes a stream holds each way: 256 KiB by default.
    pub fn buffer_bytes(self, bytes: usize) -> Self {
        Self { buffer_bytes: bytes.max(1), ..self }
    }

    /// Cuts each stream once it has carried a random number of `bytes` in one direction. Bytes
    /// on their way back may be lost, and sometimes one side is not told.
    pub fn cut_every(self, bytes: Range<u64>) -> Self {
        Self { cut_every: Some(bytes), ..self }
    }

    /// Alters one direction each time it has carried a random number of `bytes`: it flips a bit,
    /// loses some bytes, or repeats some. Only an encrypted connection survives that.
    pub fn alter_every(self, bytes: Range<u64>) -> Self {
        Self { alter_every: Some(bytes), ..self }
    }

    /// Holds up one direction for up to `longest`, each time it has carried a random number of
    /// `bytes`.
    pub fn stall_every(self, bytes: Range<u64>, longest: Duration) -> Self {
        Self { stall_every: Some((bytes, longest)), ..self }
    }
}
