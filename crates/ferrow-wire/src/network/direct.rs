use bytes::Bytes;
use ferrow_core::Region;

use super::StreamId;

/// How a peer's network reaches a region: whatever the two networks take these numbers to mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The registration's key.
    pub key: u64,
    /// The address of the region's first byte.
    pub address: u64,
}

/// The transport's name for one thing that it asked of [`DirectAccess`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// The RMA of a [`Network`](crate::Network) that has its own. The transport checks handles, bounds
/// and permissions, and sees to notices and fences.
///
/// The network holds on to every region and buffer for as long as anything may touch it.
pub trait DirectAccess {
    /// Lets the peer of `stream` reach `region`, as far as its access allows. With `None` that
    /// peer's transfers are emulated. A window is used on its own stream only: for one that resumes
    /// it, this is called again with the same ticket.
    fn expose(&mut self, stream: StreamId, region: &Region, ticket: Ticket) -> Option<Window>;

    /// Ends what [`expose`](Self::expose) began under `ticket`. Once nothing can touch the region
    /// through it, drop the region and report [`Withdrawn`](crate::StreamEvent::Withdrawn).
    ///
    /// A transfer may still have been under way on a stream that has been closed.
    fn withdraw(&mut self, ticket: Ticket);

    /// Writes `parts`, some of which may be empty, end to end from `offset` in `window`. It
    /// queues what cannot start now. [`Transferred`](crate::StreamEvent::Transferred) follows once
    /// the data is in the peer's memory, unless the stream is closed first.
    fn write(
        &mut self,
        stream: StreamId,
        window: Window,
        offset: u64,
        parts: Vec<Bytes>,
        ticket: Ticket,
    );

    /// Reads `bytes`, at least one, at `offset` in `window`. It ends as a [`write`](Self::write)
    /// does, with the data.
    fn read(&mut self, stream: StreamId, window: Window, offset: u64, bytes: usize, ticket: Ticket);
}
