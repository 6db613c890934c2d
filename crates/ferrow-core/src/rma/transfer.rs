use std::ops::Range;

use bytes::Bytes;

use super::{Region, RegionHandle, RmaError};
use crate::message::Message;

/// One read or write of a peer's [`Region`]. Cloning copies no data.
///
/// ```
/// use ferrow_core::{Access, Message, Region, Transfer};
///
/// # let handle = Region::new(1024, Access::Write)?.handle();
/// let transfer = Transfer::write(handle, 512, vec![1; 100]).with_notice(Message::new("ready"));
/// assert_eq!(transfer.bytes(), 100);
/// # Ok::<(), ferrow_core::RmaError>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// The peer's region.
    pub region: RegionHandle,
    /// Where in the region the range starts.
    pub offset: u64,
    /// What happens to the range.
    pub direction: Direction,
    /// See [`with_notice`](Self::with_notice).
    pub notice: Option<Message>,
    /// See [`fenced`](Self::fenced).
    pub fenced: bool,
}

/// Which way a [`Transfer`] goes.
#[derive(Clone, Debug)]
pub enum Direction {
    /// This many bytes come back with the completion.
    Read(usize),
    /// These parts land end to end. They are held, not copied.
    Write(Vec<Bytes>),
    /// The bytes land in this range of a region of this process.
    ReadInto(Region, Range<usize>),
    /// The bytes come from this range of a region of this process.
    WriteFrom(Region, Range<usize>),
}

impl Direction {
    /// For a transport: whether the region of this process allows it, if there is one.
    ///
    /// # Errors
    /// [`RmaError::OutOfBounds`], [`RmaError::ReadOnly`].
    pub fn check(&self) -> Result<(), RmaError> {
        match self {
            Self::ReadInto(local, _) if local.read_only_bytes().is_some() => {
                Err(RmaError::ReadOnly)
            }
            Self::ReadInto(local, range) | Self::WriteFrom(local, range)
                if range.start > range.end || range.end > local.size() =>
            {
                Err(RmaError::OutOfBounds)
            }
            _ => Ok(()),
        }
    }
}

impl Transfer {
    /// The most bytes in one transfer.
    pub const MAX_BYTES: usize = 2 << 30;
    /// The most parts in one [`gather`](Self::gather).
    pub const MAX_PARTS: usize = 1 << 16;

    fn new(region: RegionHandle, offset: u64, direction: Direction) -> Self {
        Self { region, offset, direction, notice: None, fenced: false }
    }

    /// Reads `bytes` at `offset`.
    pub fn read(region: RegionHandle, offset: u64, bytes: usize) -> Self {
        Self::new(region, offset, Direction::Read(bytes))
    }

    /// Reads from `offset` into `range` of `local`, which need not be registered and may have any
    /// access. The completion brings no bytes. A long read is pipelined, and needs no memory of
    /// its own length.
    ///
    /// The transport holds a clone of `local` until nothing can write to it any more.
    pub fn read_into(
        region: RegionHandle,
        offset: u64,
        local: &Region,
        range: Range<usize>,
    ) -> Self {
        Self::new(region, offset, Direction::ReadInto(local.clone(), range))
    }

    /// Writes `range` of `local` at `offset`: the reverse of [`read_into`](Self::read_into). The
    /// range is read as the transfer goes, so leave it unchanged until the completion.
    pub fn write_from(
        region: RegionHandle,
        offset: u64,
        local: &Region,
        range: Range<usize>,
    ) -> Self {
        Self::new(region, offset, Direction::WriteFrom(local.clone(), range))
    }

    /// Writes `data` at `offset`. It completes once the data has landed.
    pub fn write(region: RegionHandle, offset: u64, data: impl Into<Bytes>) -> Self {
        Self::gather(region, offset, [data.into()])
    }

    /// Writes `parts` end to end from `offset`.
    pub fn gather(
        region: RegionHandle,
        offset: u64,
        parts: impl IntoIterator<Item = Bytes>,
    ) -> Self {
        Self::new(region, offset, Direction::Write(parts.into_iter().collect()))
    }

    /// Adds a message that the peer receives once the data has landed or has been read, and never
    /// if the transfer is refused. It follows the messages sent before the transfer; later ones
    /// may overtake it. It is no send: its outcome is the transfer's.
    pub fn with_notice(self, notice: Message) -> Self {
        Self { notice: Some(notice), ..self }
    }

    /// Holds this transfer, and those behind it, until every earlier one on the connection has
    /// completed, with whatever result.
    pub fn fenced(self) -> Self {
        Self { fenced: true, ..self }
    }

    /// The length of the range.
    pub fn bytes(&self) -> usize {
        match &self.direction {
            Direction::Read(bytes) => *bytes,
            Direction::ReadInto(_, range) | Direction::WriteFrom(_, range) => range.len(),
            Direction::Write(parts) => parts.iter().map(Bytes::len).fold(0, usize::saturating_add),
        }
    }
}
