use ferrow_core::{Direction, Region};

use super::StreamId;

/// How a peer's network reaches a region: whatever the two networks take these numbers to mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    /// The registration's key.
    pub key: u64,
    /// The address of the region's first byte.
    pub address: u64,
}

/// The transport's name for one thing that it asked of [`DirectAccess`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DirectRequestId(pub u64);

/// The RMA of a [`Network`](crate::Network) that has its own. The transport checks handles, bounds
/// and permissions, and sees to notices and fences.
///
/// The network holds on to every region and buffer for as long as anything may touch it.
pub trait DirectAccess {
    /// Lets the peer of `stream` reach `region`, as far as its access allows. With `None` that
    /// peer's transfers are emulated. A window is used on its own stream only: for one that resumes
    /// it, this is called again with the same ticket.
    fn expose(
        &mut self,
        stream: StreamId,
        region: &Region,
        ticket: DirectRequestId,
    ) -> Option<RemoteKey>;

    /// Ends what [`expose`](Self::expose) began under `ticket`. Once nothing can touch the region
    /// through it, drop the region and report [`Withdrawn`](crate::StreamEvent::Withdrawn).
    ///
    /// A transfer may still have been under way on a stream that has been closed.
    fn withdraw(&mut self, ticket: DirectRequestId);

    /// Starts a transfer at `offset` in `window`, or queues it. A read has at least one byte, and
    /// some parts of a write may be empty. [`Transferred`](crate::StreamEvent::Transferred) follows
    /// once the data has arrived, unless the stream is closed first. Let go of a region in
    /// `direction` before that. A read into one reports no bytes.
    fn transfer(
        &mut self,
        stream: StreamId,
        window: RemoteKey,
        offset: u64,
        direction: Direction,
        ticket: DirectRequestId,
    );
}
