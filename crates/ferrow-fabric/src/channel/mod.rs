//! A connection over one endpoint.
//!
//! ```text
//! Opening --> Open --> Closing --> Stopped --> dropped, once the peer cannot touch its memory
//! ```
//!
//! Small things travel as packets, from a send buffer into a posted receive buffer. Large ones
//! stay where they are: a packet offers them, and the receiver pulls them with an RMA read.

mod connect;
mod control;
mod credits;
mod header;
mod pool;
mod receiver;
mod revocations;
mod sender;
mod transfers;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrow_core::Address;
use ferrow_wire::DirectRequestId;

pub(crate) use self::control::ControlSocket;
use self::credits::Credits;
use self::pool::ZeroedPool;
use self::receiver::Arrivals;
pub(crate) use self::receiver::Next;
use self::revocations::Revocations;
pub(crate) use self::sender::{MAX_OFFER_BYTES, MAX_PACKET_BYTES};
use self::transfers::Transfers;
use crate::providers::Provider;
use crate::raw::{CompletionError, Endpoint, Exposure, SharedMemory};

/// How long packets may still arrive after word that the peer is gone, which takes another path.
const GRACE: Duration = Duration::from_millis(100);
/// How long a closing channel waits for a peer that takes nothing.
const LINGER: Duration = Duration::from_secs(2);
/// No descriptor says when a provider that has turned something down is ready for it.
const RETRY_AFTER: Duration = Duration::from_micros(100);

/// What an operation was for.
#[derive(Clone, Copy, Debug)]
enum OperationContext {
    /// A packet or an offer, with the user's key if there is one.
    Send(Option<u64>),
    /// The pull with this number.
    Pull(u64),
    /// The chunk with this index.
    Transfer(DirectRequestId, usize),
    RemoteKey(DirectRequestId),
}

/// What a channel tells its reactor's owner.
#[derive(Debug)]
pub(crate) enum ChannelEvent {
    Accepted(Address),
    Connected,
    /// A dial failed. Nothing follows.
    Failed(io::Error),
    Writable,
    Sent {
        key: u64,
        completed: bool,
    },
    Transferred(DirectRequestId, io::Result<Bytes>),
    /// Nothing can touch a region through this channel any more.
    Withdrawn(DirectRequestId),
    /// The channel is over, and all its buffers are back. It had this fault, or none.
    Gone(Option<io::Error>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Opening,
    Open,
    Closing {
        until: Instant,
        sent_goodbye: bool,
    },
    /// The endpoint will never be used again.
    Stopped,
}

/// Whether a channel lets its owner sleep.
pub(crate) enum Readiness {
    Busy,
    /// Its descriptors will signal.
    Waitable,
    /// It has to be looked at from time to time.
    MustPoll,
}

/// The fields are in the order in which they must be dropped.
pub(crate) struct Channel {
    endpoint: Endpoint<OperationContext>,
    shared_memory: Option<SharedMemory>,
    control: Option<ControlSocket>,
    provider: Arc<Provider>,
    phase: Phase,
    /// Where the peer called from, unless this side dialled.
    caller: Option<SocketAddr>,
    /// What packets carry on their way in, and on their way out.
    tokens: [u32; 2],
    credits: Credits,
    arrivals: Arrivals,
    /// What the peer has yet to pull, oldest first.
    offers: VecDeque<Exposure>,
    transfers: Transfers,
    pub(crate) buffers: ZeroedPool,
    revocations: Revocations,
    /// Whether a connectionless peer has had this endpoint's name.
    has_sent_name: bool,
    owes_writable: bool,
    is_stalled: bool,
    retry_at: Option<Instant>,
    /// Why the peer seems to be gone, and until when to listen all the same.
    suspected_loss: Option<(io::Error, Option<Instant>)>,
    /// Set once nothing more will arrive.
    end: Option<io::Result<()>>,
    pub(crate) events: Vec<ChannelEvent>,
}

fn lost() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, "the peer went away without closing")
}

impl Channel {
    /// The descriptor that calls for [`handle_ready`](Self::handle_ready).
    pub(crate) fn control_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.control.as_ref().map(ControlSocket::descriptor).or(self.endpoint.event_descriptor())
    }

    pub(crate) fn completion_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.endpoint.completion_descriptor()
    }

    pub(crate) fn has_control_socket(&self) -> bool {
        self.control.is_some()
    }

    pub(crate) fn is_opening(&self) -> bool {
        self.phase == Phase::Opening
    }

    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        self.phase == Phase::Stopped
    }

    #[inline]
    fn is_working(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Closing { .. }) && self.end.is_none()
    }

    /// Takes no more sends, and ends the channel once the [`GRACE`] is over.
    fn suspect_peer(&mut self, cause: io::Error) {
        self.suspected_loss.get_or_insert((cause, None));
    }

    fn fail(&mut self, cause: io::Error) {
        self.end.get_or_insert(Err(cause));
    }

    #[cold]
    fn handle_fault(&mut self, CompletionError { cause, on_receive }: CompletionError) {
        self.suspect_peer(cause.unwrap_or_else(lost));
        if let Some((cause, _)) = self.suspected_loss.take_if(|_| on_receive) {
            self.fail(cause);
        }
    }

    /// Does a bounded amount of work.
    #[inline]
    pub(crate) fn progress(&mut self, now: Instant) {
        if self.is_working() {
            self.return_credits();
            let progressed = self.endpoint.progress();
            self.take_packets();
            progressed.unwrap_or_else(|fault| self.handle_fault(fault));
            if !self.endpoint.finished.is_empty() {
                self.take_finished(now);
            }
            if self.arrivals.has_pulls() || !self.transfers.is_empty() {
                self.start_reads_and_writes();
            }
        }
        if self.owes_writable
            || self.is_stalled
            || self.suspected_loss.is_some()
            || self.phase != Phase::Open
        {
            self.handle_timers(now);
        }
    }

    fn start_reads_and_writes(&mut self) {
        if self.is_working() {
            let started = self.start_pulls().and_then(|()| self.start_transfers());
            started.unwrap_or_else(|cause| self.fail(cause));
        }
    }

    fn take_finished(&mut self, now: Instant) {
        if let Phase::Closing { until, .. } = &mut self.phase {
            *until = now + LINGER;
        }
        while let Some((tag, data)) = self.endpoint.finished.pop_front() {
            match tag {
                OperationContext::Send(key) => {
                    self.events.extend(key.map(|key| ChannelEvent::Sent { key, completed: true }))
                }
                OperationContext::Pull(number) => self.arrivals.finish_pull(number, data),
                OperationContext::Transfer(ticket, index) => {
                    self.events.extend(self.transfers.finish(ticket, index, data));
                }
                OperationContext::RemoteKey(ticket) => {
                    self.events.push(ChannelEvent::Withdrawn(ticket))
                }
            }
        }
    }

    fn handle_timers(&mut self, now: Instant) {
        if self.is_stalled && *self.retry_at.get_or_insert(now + RETRY_AFTER) <= now {
            (self.is_stalled, self.retry_at) = (false, None);
        }
        let is_over = |(_, until): &mut (_, Option<_>)| *until.get_or_insert(now + GRACE) <= now;
        if let Some((cause, _)) = self.suspected_loss.take_if(is_over) {
            self.fail(cause);
        }
        if self.owes_writable && !self.is_stalled && self.has_room() {
            self.owes_writable = false;
            self.events.push(ChannelEvent::Writable);
        }
        if let Phase::Closing { until, sent_goodbye } = self.phase {
            // The peer hangs up first. If it sent to a closed endpoint, tcp could drop what it had
            // yet to read.
            if until <= now || self.end.is_some() || self.suspected_loss.is_some() {
                self.stop();
            } else if !sent_goodbye && self.offers.is_empty() {
                self.phase = Phase::Closing { until, sent_goodbye: self.send_goodbye() };
            }
        }
    }

    /// Whether it has closed, and all that it sent has left.
    pub(crate) fn is_flushed(&self) -> bool {
        matches!(self.phase, Phase::Closing { sent_goodbye: true, .. })
            && !self.endpoint.is_sending()
    }

    /// When [`progress`](Self::progress) is due even if no descriptor signals.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let closing =
            if let Phase::Closing { until, .. } = self.phase { Some(until) } else { None };
        let grace = self.suspected_loss.as_ref().and_then(|(_, until)| *until);
        let deadlines = [closing, grace, self.retry_at, self.buffers.clear_at];
        deadlines.into_iter().flatten().min().filter(|_| !self.is_stopped())
    }

    /// Does what should not wait for the next wake-up, and says whether the owner may sleep.
    pub(crate) fn prepare_wait(&mut self, now: Instant) -> Readiness {
        self.progress(now);
        if self.is_working() {
            self.return_credits();
            self.handle_timers(now);
        }
        self.buffers.shrink(now);
        if !self.events.is_empty() || self.is_readable() {
            return Readiness::Busy;
        }
        if !self.is_working() {
            return Readiness::Waitable;
        }
        if self.completion_descriptor().is_none() || self.endpoint.has_unposted() {
            return Readiness::MustPoll;
        }
        match self.endpoint.may_wait() {
            Ok(true) => Readiness::Waitable,
            Ok(false) => Readiness::Busy,
            Err(_) => Readiness::MustPoll,
        }
    }

    /// Lets what has been sent arrive, if the peer takes it soon. A channel with RMA does not wait
    /// for that, so that no write lands after this returns.
    pub(crate) fn close(&mut self, now: Instant) {
        match self.phase {
            Phase::Open if self.transfers.is_empty() => {
                self.phase = Phase::Closing { until: now + LINGER, sent_goodbye: false };
                self.owes_writable = false;
                self.discard_arrivals();
                self.handle_timers(now);
                if self
                    .endpoint
                    .unfinished()
                    .any(|tag| matches!(tag, OperationContext::RemoteKey(_)))
                {
                    self.progress(now);
                    self.stop();
                }
            }
            Phase::Opening | Phase::Open => self.stop(),
            Phase::Closing { .. } | Phase::Stopped => {}
        }
    }

    pub(crate) fn stop(&mut self) {
        self.phase = Phase::Stopped;
        self.control.iter().for_each(ControlSocket::hang_up);
    }

    /// Whether dropping the channel ends all use of its memory. On shm that takes the peer's word,
    /// or its death: the peer copies to and from this process itself.
    pub(crate) fn may_be_dropped(&mut self) -> bool {
        self.is_stopped()
            && (!(self.provider.quirks.shares_memory && self.has_sent_name)
                || self.control.as_mut().is_none_or(ControlSocket::has_ended))
    }

    /// Drops the channel, and returns the last of its events: every key and window that it held.
    pub(crate) fn into_events(mut self: Box<Self>) -> Vec<ChannelEvent> {
        self.take_finished(Instant::now());
        let held = self.endpoint.unfinished().filter_map(|tag| match *tag {
            OperationContext::Send(key) => {
                key.map(|key| ChannelEvent::Sent { key, completed: false })
            }
            OperationContext::RemoteKey(ticket) => Some(ChannelEvent::Withdrawn(ticket)),
            OperationContext::Pull(_) | OperationContext::Transfer(..) => None,
        });
        self.events.extend(held);
        std::mem::take(&mut self.events)
    }
}
