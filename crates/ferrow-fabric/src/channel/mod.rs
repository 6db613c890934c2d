//! A connection at one seat of a queue.
//!
//! ```text
//! Opening --> Open --> Closing --> Stopped --> gone, once the peer cannot touch its memory
//! ```
//!
//! Small things travel as packets, from a send buffer into a posted receive buffer. Large ones
//! stay where they are: a packet offers them, and the receiver pulls them with an RMA read.
//!
//! A channel has no flow control of its own. Each packet carries its owner's latest receipt.

mod control;
mod header;
mod opening;
mod pulls;
mod receiver;
mod revocations;
mod sender;
mod transfers;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use ferrow_core::Address;
use ferrow_wire::{DirectRequestId, Receipt};

pub(crate) use self::control::ControlSocket;
use self::opening::Opening;
pub(crate) use self::opening::{Call, OPEN_WITHIN, Reservation, new_token, seat_of};
use self::receiver::Arrivals;
pub(crate) use self::receiver::{Next, token_of};
use self::revocations::Revocations;
pub(crate) use self::sender::{MAX_OFFER_BYTES, Piece};
use self::sender::{Outgoing, Stall};
use self::transfers::Transfers;
use crate::providers::Provider;
use crate::raw::{self, Exposure, Fault, Seat, SharedMemory};
use crate::watch::EntryId;

/// How long packets may still arrive after word that the peer is gone, which takes another path.
const GRACE: Duration = Duration::from_millis(100);
/// How long a closing channel waits for a peer that takes nothing.
const LINGER: Duration = Duration::from_secs(2);

pub(crate) type Queue = raw::Queue<Purpose>;

/// What an operation was for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    /// A packet or an offer, with the user's key if there is one.
    Send(Option<u64>),
    /// The pull with this number.
    Pull(u64),
    /// The chunk with this index.
    Transfer(DirectRequestId, usize),
    Window(DirectRequestId),
}

/// What a channel tells its reactor's owner.
#[derive(Debug)]
pub(crate) enum ChannelEvent {
    Accepted(Address),
    Connected,
    /// It did not open. Nothing follows.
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
    /// It will never send or receive again.
    Stopped {
        /// Whether either side said goodbye.
        orderly: bool,
        /// Whether it had failed before its owner closed it.
        had_failed: bool,
    },
}

/// It must [leave](Self::leave) its queue, or be dropped after that.
pub(crate) struct Channel {
    pub(crate) id: EntryId,
    seat: Seat,
    /// Whether its group looks at it on each poll.
    pub(crate) is_listed: bool,
    /// Whether the owner knows of it, and waits to hear that it is gone.
    is_known: bool,
    phase: Phase,
    opening: Option<Box<Opening>>,
    shared_memory: Option<SharedMemory>,
    control: Option<ControlSocket>,
    provider: Arc<Provider>,
    /// What packets carry on their way in, and on their way out.
    tokens: [u64; 2],
    /// What fits the buffers of both sides.
    packet_bytes: usize,
    /// Whether both sides can offer and pull.
    lends: bool,
    outgoing: Outgoing,
    /// What the peer has yet to pull, oldest first.
    offers: VecDeque<Exposure>,
    arrivals: Arrivals,
    peers_receipt: Receipt,
    has_new_receipt: bool,
    /// Whether its owner takes packets and receipts, and not just a stream of bytes.
    pub(crate) is_attached: bool,
    transfers: Transfers,
    revocations: Revocations,
    owes_writable: bool,
    stall: Stall,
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
    #[inline]
    pub(crate) fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped { .. })
    }

    #[inline]
    pub(crate) fn is_working(&self) -> bool {
        !self.is_stopped() && self.end.is_none()
    }

    /// Takes no more sends, and ends the channel once the [`GRACE`] is over.
    fn suspect_peer(&mut self, cause: io::Error) {
        self.suspected_loss.get_or_insert((cause, None));
    }

    pub(crate) fn fail(&mut self, cause: io::Error) {
        self.end.get_or_insert(Err(cause));
    }

    #[cold]
    pub(crate) fn handle_fault(&mut self, Fault { cause, is_final }: Fault) {
        self.suspect_peer(cause.unwrap_or_else(lost));
        if let Some((cause, _)) = self.suspected_loss.take_if(|_| is_final) {
            self.fail(cause);
        }
    }

    pub(crate) fn handle_finished(
        &mut self,
        purpose: Purpose,
        data: Option<BytesMut>,
        now: Instant,
    ) {
        if let Phase::Closing { until, .. } = &mut self.phase {
            *until = now + LINGER;
        }
        match purpose {
            Purpose::Send(key) => {
                self.events.extend(key.map(|key| ChannelEvent::Sent { key, completed: true }))
            }
            Purpose::Pull(number) => self.arrivals.pulls.finish(number, data),
            Purpose::Transfer(ticket, index) => {
                self.events.extend(self.transfers.finish(ticket, index, data));
            }
            Purpose::Window(ticket) => self.events.push(ChannelEvent::Withdrawn(ticket)),
        }
    }

    /// Does what the queue's progress, or the time, has made due. Returns whether there may be more
    /// on the next poll, with no further cause.
    #[inline]
    pub(crate) fn tend(&mut self, queue: &mut Queue, now: Instant) -> bool {
        let has_rma = !(self.arrivals.pulls.is_empty() && self.transfers.is_empty());
        if has_rma {
            self.start_reads_and_writes(queue);
        }
        let is_timed = self.owes_writable
            || self.stall.is_on()
            || self.suspected_loss.is_some()
            || self.phase != Phase::Open;
        if is_timed {
            self.handle_timers(queue, now);
        }
        has_rma || is_timed || self.owes_packet(queue) || self.revocations.is_busy()
    }

    fn start_reads_and_writes(&mut self, queue: &mut Queue) {
        if self.is_working() && self.opening.is_none() {
            let started = self.start_pulls(queue).and_then(|()| self.start_transfers(queue));
            started.unwrap_or_else(|cause| self.fail(cause));
        }
    }

    fn handle_timers(&mut self, queue: &mut Queue, now: Instant) {
        self.stall.tick(now);
        let is_over = |(_, until): &mut (_, Option<_>)| *until.get_or_insert(now + GRACE) <= now;
        if let Some((cause, _)) = self.suspected_loss.take_if(is_over) {
            self.fail(cause);
        }
        if self.owes_writable && !self.stall.is_on() && self.has_room(queue) {
            self.owes_writable = false;
            self.events.push(ChannelEvent::Writable);
        }
        match self.phase {
            Phase::Opening => self.check_opening(now),
            // The peer hangs up first. If it sent to a closed endpoint, tcp could drop what it had
            // yet to read.
            Phase::Closing { until, .. }
                if until <= now || self.end.is_some() || self.suspected_loss.is_some() =>
            {
                self.stop()
            }
            Phase::Closing { until, sent_goodbye: false } if self.offers.is_empty() => {
                self.phase = Phase::Closing { until, sent_goodbye: self.send_goodbye(queue) };
            }
            _ => {}
        }
    }

    /// Whether it has closed, and all that it sent has left.
    pub(crate) fn is_flushed(&self, queue: &Queue) -> bool {
        matches!(self.phase, Phase::Closing { sent_goodbye: true, .. })
            && !queue.is_sending(self.seat)
    }

    /// When [`tend`](Self::tend) is due even if no descriptor signals.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let phase = match self.phase {
            Phase::Closing { until, .. } => Some(until),
            _ => self.opening.as_ref().map(|opening| opening.until),
        };
        let grace = self.suspected_loss.as_ref().and_then(|(_, until)| *until);
        [phase, grace, self.stall.until].into_iter().flatten().min().filter(|_| !self.is_stopped())
    }

    /// Lets what has been sent arrive, if the peer takes it soon. A channel with RMA does not wait
    /// for that, so that no write lands after it has left.
    pub(crate) fn close(&mut self, queue: &mut Queue, now: Instant) {
        match self.phase {
            Phase::Open if self.transfers.is_empty() && self.end.is_none() => {
                self.phase = Phase::Closing { until: now + LINGER, sent_goodbye: false };
                self.owes_writable = false;
                self.arrivals.discard(queue);
                self.handle_timers(queue, now);
                if self.transfers.has_exposed && self.is_working() {
                    queue.progress();
                    self.stop();
                }
            }
            Phase::Opening | Phase::Open => self.stop(),
            Phase::Closing { .. } | Phase::Stopped { .. } => {}
        }
    }

    pub(crate) fn stop(&mut self) {
        if !self.is_stopped() {
            let said_goodbye = matches!(self.phase, Phase::Closing { sent_goodbye: true, .. });
            let orderly = said_goodbye || matches!(self.end, Some(Ok(())));
            let had_failed = self.phase == Phase::Open && matches!(self.end, Some(Err(_)));
            (self.phase, self.opening) = (Phase::Stopped { orderly, had_failed }, None);
            self.control.iter().for_each(ControlSocket::hang_up);
        }
    }

    /// Whether leaving ends all use of its memory. On shm that takes the peer's word, or its death:
    /// the peer copies to and from this process itself.
    #[inline]
    pub(crate) fn may_leave(&mut self) -> bool {
        self.is_stopped()
            && (!self.provider.quirks.shares_memory
                || self.control.as_mut().is_none_or(ControlSocket::has_ended))
    }

    /// Frees its seat, and returns the last of its events: every key and window that it held.
    pub(crate) fn leave(mut self: Box<Self>, queue: &mut Queue) -> Vec<ChannelEvent> {
        self.arrivals.discard(queue);
        self.arrivals.discard_early(queue);
        self.outgoing.discard(queue);
        let orderly = matches!(self.phase, Phase::Stopped { orderly: true, .. });
        let held =
            queue.leave(self.seat, orderly).into_iter().filter_map(|(purpose, completed)| {
                match purpose {
                    Purpose::Send(key) => key.map(|key| ChannelEvent::Sent { key, completed }),
                    Purpose::Window(ticket) => Some(ChannelEvent::Withdrawn(ticket)),
                    Purpose::Pull(_) | Purpose::Transfer(..) => None,
                }
            });
        let had_failed = matches!(self.phase, Phase::Stopped { had_failed: true, .. });
        let gone = self.is_known.then(|| ChannelEvent::Gone(self.fault().filter(|_| had_failed)));
        self.events.drain(..).chain(held).chain(gone).collect()
    }
}
