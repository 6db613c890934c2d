use std::time::Instant;

use ferrow_core::{Address, ConnectOptions, ConnectionId, EndReason, PeerInfo};

use super::backoff::Backoff;
use super::rma::RmaState;
use super::stream_io::WRITE_AT_BYTES;
use crate::handshake::{Incarnation, LinkKey};
use crate::link::{Context, Link};
use crate::network::{Network, StreamId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// This side has asked, and has no verdict yet.
    Connecting,
    /// The peer has asked, and the owner has not answered.
    Requested,
    /// Open, and waiting for a stream to carry it.
    Detached,
    /// Open, on this stream.
    Attached(StreamId),
    /// Open, with this very transport as its peer.
    Loopback,
}

/// What the side that dials needs in order to do so again.
#[derive(Debug)]
pub(super) struct Dialer {
    pub(super) options: ConnectOptions,
    pub(super) backoff: Backoff,
    pub(super) retry_at: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) link: Link,
    pub(super) phase: Phase,
    /// The stream, if it is attached and a channel has taken over from it.
    pub(super) channel: Option<StreamId>,
    pub(super) info: PeerInfo,
    pub(super) key: LinkKey,
    pub(super) peer: Option<Incarnation>,
    /// `None` on the side that listened.
    pub(super) dialler: Option<Dialer>,
    /// The stream that is being dialled or is shaking hands for this connection.
    pub(super) candidate: Option<StreamId>,
    /// The number of the peer's latest request.
    pub(super) attempt: u64,
    pub(super) resumes: bool,
    /// Whether the peer runs on this machine, and when to look next whether it still does.
    pub(super) is_neighbour: bool,
    pub(super) look_at: Option<Instant>,
    pub(super) streams_attached: u64,
    /// When to give up, unless a stream carries the connection by then.
    pub(super) deadline: Instant,
    /// What to report if it does give up.
    pub(super) last_error: EndReason,
    /// Set once the owner has closed it.
    pub(super) close_by: Option<Instant>,
    /// Whether it is on the list of those to flush.
    pub(super) dirty: bool,
    /// Whether its stream takes no bytes for now.
    pub(super) blocked: bool,
    /// The offset at which so much has been queued that a send writes without waiting for a flush.
    pub(super) write_at: u64,
    /// Whether it has queued or read bytes since memory was last given back.
    pub(super) busy: bool,
    /// `Some` for a shared connection.
    pub(super) aliases: Option<Aliases>,
    pub(super) rma: Option<Box<RmaState>>,
}

/// The ways in which a shared connection can be asked for.
#[derive(Debug, Default)]
pub(super) struct Aliases {
    pub(super) addresses: Vec<Address>,
    pub(super) merged: Vec<ConnectionId>,
}

impl Connection {
    pub(super) fn new(
        link: Link,
        phase: Phase,
        info: PeerInfo,
        key: LinkKey,
        deadline: Instant,
    ) -> Self {
        Self {
            link,
            phase,
            channel: None,
            info,
            key,
            peer: None,
            dialler: None,
            candidate: None,
            attempt: 0,
            resumes: false,
            is_neighbour: false,
            look_at: None,
            streams_attached: 0,
            deadline,
            last_error: EndReason::TimedOut,
            close_by: None,
            dirty: false,
            blocked: false,
            write_at: WRITE_AT_BYTES,
            busy: false,
            aliases: None,
            rma: None,
        }
    }

    pub(super) fn has_stream(&self) -> bool {
        matches!(self.phase, Phase::Attached(_) | Phase::Loopback)
    }

    /// Whether writing needs the time. On a local channel it does not.
    #[inline]
    pub(super) fn needs_clock(&self) -> bool {
        self.channel.is_none() || self.link.is_on_remote_channel()
    }

    /// Has its stream read again, if that was put off for a buffer that is no longer expected.
    pub(super) fn resume_reading(&mut self, network: &mut impl Network, now: Instant) {
        if let (true, Phase::Attached(stream)) = (self.link.slack.take_reading(now), self.phase) {
            network.put_off(stream, false);
        }
    }

    pub(super) fn next_timeout(&self, context: &Context) -> Option<Instant> {
        let retry_at = self.dialler.as_ref().and_then(|dialler| dialler.retry_at);
        let own =
            if self.has_stream() { self.link.poll_timeout(context) } else { Some(self.deadline) };
        [own, retry_at, self.look_at, self.close_by, self.release_by()].into_iter().flatten().min()
    }

    /// When the peer will have kept a deregistered region for too long. The owner's own deadline
    /// for closing stands in for that.
    pub(super) fn release_by(&self) -> Option<Instant> {
        self.rma.as_ref().filter(|_| self.close_by.is_none())?.target.release_by()
    }

    /// The reason to give for an end in good order.
    pub(super) fn orderly_end(&self) -> EndReason {
        if self.close_by.is_some() { EndReason::Closed } else { EndReason::PeerClosed }
    }
}
