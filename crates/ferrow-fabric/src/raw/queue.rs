//! A completion queue with all that its connections share: opening it, making progress, and
//! closing it.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::{io, ptr};

use bytes::BytesMut;
use libfabric_sys::*;
use slotmap::SlotMap;

use super::buffers::Buffers;
use super::completions::CompletionError;
use super::domain::Domain;
use super::object::Object;
use super::operations::{Operation, Operations, Outgoing};
use super::peers::Peer;
use super::registrations::Registrations;
use super::transfers::{Exposed, Loan};
use super::{Exposure, Info, Kind, Packet, Seat};
use crate::quirks::Quirks;

/// Where buffers are pinned, and where a utility provider sends no more at once.
pub(crate) const SMALLEST_PACKET_BYTES: usize = 16 << 10;
/// A link writes once it has a little over 64 KiB.
const LARGEST_PACKET_BYTES: usize = 80 << 10;
/// The most sends and transfers that one peer has under way.
pub(super) const PEER_OPERATIONS: usize = 48;
pub(super) const MAX_TRANSFERS: usize = 16;
/// The most receives that are posted: one for each seat of the largest queue, and its spares.
pub(super) const MAX_RECEIVES: usize = 1024 + 64;
/// What a completion queue in software starts with.
const SOFTWARE_ENTRIES: usize = 512;

/// What a queue has to tell. Whatever is asked of it has a tag `T`, which comes back once.
pub(crate) enum Completion<T> {
    /// Only the packet itself says whose it is.
    Arrived(Packet),
    /// With what was read, if anything.
    Finished(Seat, T, Option<BytesMut>),
    Failed(Seat, Fault),
}

pub(crate) struct Fault {
    /// `None` when an operation was only cancelled, as all are once a connection is down.
    pub(crate) cause: Option<io::Error>,
    /// Whether nothing more will be received.
    pub(crate) is_final: bool,
}

/// The memory that a provider may touch.
pub(super) struct Lent<T> {
    pub(super) buffers: Buffers,
    pub(super) operations: Operations<T>,
    pub(super) exposed: SlotMap<Exposure, Exposed<T>>,
    /// What peers that have left may still reach.
    pub(super) abandoned: Vec<Loan<T>>,
}

/// The fields are in the order in which they close.
pub(crate) struct Queue<T: Copy> {
    pub(super) peers: Vec<Option<Peer<T>>>,
    /// The receive context of all connected endpoints, or the one connectionless endpoint of all
    /// peers. Without it there is one seat.
    pub(super) shared: Option<Object<fid_ep>>,
    pub(super) lent: ManuallyDrop<Lent<T>>,
    pub(super) registrations: Registrations,
    pub(super) domain: Domain,
    /// The sockets provider goes on using it.
    pub(super) info: Info,
    pub(super) quirks: Quirks,
    pub(crate) completed: VecDeque<Completion<T>>,
    pub(super) seats: usize,
    /// The seats that are in use, and those whose share of the queue may never come back.
    pub(super) taken: usize,
    pub(super) joins: usize,
    pub(super) max_sends: usize,
    pub(super) inject_bytes: usize,
    /// How many receives are posted, and how many should be besides one for each seat taken.
    pub(super) posted: usize,
    pub(super) spare_receives: usize,
    /// How many packets wait in buffers, and whether one was given back since the last progress.
    pub(super) held: usize,
    pub(super) is_draining: bool,
    /// Whether an endpoint has refused to close.
    pub(super) is_stuck: bool,
    /// Whether a peer on this machine would be reached through shared memory, unguarded.
    pub(crate) has_hidden_shm: bool,
}

impl<T: Copy> Queue<T> {
    /// `info` must have been found for a queue that `is_shared` or not. `sleeps` asks for a
    /// completion queue with a descriptor.
    pub(crate) fn open(
        info: Info,
        quirks: Quirks,
        is_shared: bool,
        sleeps: bool,
    ) -> io::Result<Self> {
        let _span = tracing::trace_span!("queue", is_shared).entered();
        let is_one_endpoint = is_shared && info.kind() == Kind::Connectionless;
        let seats = match is_shared {
            // What a dead peer holds of the endpoint must leave the others their share.
            true if is_one_endpoint => (info.transmit().size / PEER_OPERATIONS).clamp(1, 64),
            true => quirks.max_seats,
            false => 1,
        };
        let is_small = is_one_endpoint || is_shared && quirks.card_class.is_some();
        let (packet_bytes, max_sends, spare_receives) = match is_small {
            true => (SMALLEST_PACKET_BYTES, PEER_OPERATIONS - MAX_TRANSFERS, 64),
            false => (LARGEST_PACKET_BYTES, 8, 16),
        };
        // A card's queue must hold every completion. One in software grows.
        let most = seats * PEER_OPERATIONS + MAX_RECEIVES;
        let entries = if quirks.card_class.is_some() { most } else { SOFTWARE_ENTRIES };
        // No completion would show how much of a shared endpoint a peer's injected sends hold.
        let injects = !(quirks.must_be_polled || is_one_endpoint);
        let mut queue = Self {
            peers: Vec::new(),
            shared: None,
            lent: ManuallyDrop::new(Lent {
                buffers: Buffers::new(packet_bytes),
                operations: Operations::new(2 * most)?,
                exposed: SlotMap::with_key(),
                abandoned: Vec::new(),
            }),
            registrations: Registrations::default(),
            domain: Domain::open(&info, &quirks, entries, sleeps)?,
            inject_bytes: if injects { info.transmit().inject_size } else { 0 },
            info,
            quirks,
            completed: VecDeque::new(),
            seats,
            taken: 0,
            joins: 0,
            max_sends,
            posted: 0,
            spare_receives,
            held: 0,
            is_draining: false,
            is_stuck: false,
            has_hidden_shm: false,
        };
        if is_one_endpoint {
            queue.shared = Some(queue.open_connectionless()?);
        } else if is_shared {
            let (domain, attributes) = (queue.domain.object.get(), queue.info.get().rx_attr);
            let open = |context| {
                // SAFETY: the domain is open, and the attributes are as fi_getinfo returned them.
                unsafe { call!(domain, ops.srx_ctx(attributes, context, ptr::null_mut())) }
            };
            // SAFETY: the context is dropped before its domain.
            queue.shared = Some(unsafe { Object::open("fi_srx_context", open) }?);
        }
        Ok(queue)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// Whether a peer's leaving ends the operations that are under way with it.
    pub(crate) fn has_endpoint_each(&self) -> bool {
        self.info.kind() == Kind::Connected || !self.is_shared()
    }

    /// The size of each buffer.
    pub(crate) fn packet_bytes(&self) -> usize {
        self.lent.buffers.bytes
    }

    /// Says why no memory may be lent to a peer, if that is so.
    #[inline]
    pub(crate) fn lending_refusal(&self) -> Option<&str> {
        self.domain.lending_refusal.as_deref()
    }

    pub(crate) fn event_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.domain.events.as_ref()?.object.descriptor()
    }

    pub(crate) fn completion_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.domain.completions.object.descriptor()
    }

    /// Whether the completion descriptor will signal whatever comes next.
    pub(crate) fn may_wait(&mut self) -> io::Result<bool> {
        // SAFETY: the queue is of that fabric.
        unsafe { self.domain.completions.may_wait(&self.domain.fabric) }
    }

    /// Makes the provider work, and adds a batch to `completed`. Returns whether there may be more.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        match self.domain.completions.read() {
            Ok(0) => {
                self.lent.operations.reuse_discarded();
                return false;
            }
            Ok(count) => {
                let _span = tracing::trace_span!("completions", count).entered();
                for position in 0..count {
                    let (context, length) = self.domain.completions.entry(position);
                    if let Some(index) = self.lent.operations.find(context) {
                        self.complete(index, length);
                    }
                }
            }
            Err(error) => self.handle_error(error),
        }
        true
    }

    #[inline]
    fn complete(&mut self, index: usize, length: usize) {
        match self.lent.operations.finish(index) {
            Operation::Receive(buffer) => {
                let packet = self.take_packet(buffer, length);
                self.completed.push_back(Completion::Arrived(packet));
            }
            Operation::Outgoing(Outgoing { seat, buffer, loans, .. }) => {
                if let Some(seat) = seat {
                    let peer = self.peer(seat);
                    *(if buffer.is_some() { &mut peer.sends } else { &mut peer.transfers }) -= 1;
                    let finished = loans.into_iter().map(Loan::end);
                    self.completed
                        .extend(finished.map(|(tag, data)| Completion::Finished(seat, tag, data)));
                }
                buffer.into_iter().for_each(|buffer| self.lent.buffers.give_back(buffer));
            }
            Operation::None => {}
        }
    }

    /// A send or a transfer that has failed keeps its memory until its peer leaves.
    #[cold]
    fn handle_error(&mut self, error: CompletionError) {
        let (context, cause) = match error {
            CompletionError::Operation { context, cause } => (context, cause),
            CompletionError::Queue(cause) => return self.fail_all(&cause),
        };
        // On a shared queue, a failed receive is nobody's. Its peer's end is reported otherwise.
        let (mut seat, mut is_final) = ((!self.is_shared()).then_some(0), false);
        if let Some(index) = self.lent.operations.find(context) {
            match &mut self.lent.operations.all[index] {
                Operation::Outgoing(Outgoing { seat: None, .. }) => self.complete(index, 0),
                Operation::Outgoing(outgoing) => {
                    (seat, outgoing.has_failed) = (outgoing.seat, true)
                }
                _ if seat.is_some() => is_final = true,
                _ => {
                    if let Operation::Receive(buffer) = self.lent.operations.finish(index) {
                        self.lent.buffers.give_back(buffer);
                        self.posted -= 1;
                    }
                }
            }
        }
        self.completed.extend(seat.map(|seat| Completion::Failed(seat, Fault { cause, is_final })));
    }

    /// Ends every connection, and takes no more.
    #[cold]
    pub(super) fn fail_all(&mut self, cause: &io::Error) {
        self.seats = 0;
        for seat in (0..self.peers.len()).filter(|seat| self.peers[*seat].is_some()) {
            let cause = Some(io::Error::new(cause.kind(), cause.to_string()));
            self.completed.push_back(Completion::Failed(seat, Fault { cause, is_final: true }));
        }
    }

    /// Closes an endpoint, and returns whether that worked. fi_endpoint(3): that discards every
    /// operation, and so ends the provider's use of their memory.
    pub(super) fn close_endpoint(&mut self, mut endpoint: Object<fid_ep>) -> bool {
        // SAFETY: nothing is used after this, but to close it.
        let mut close = || unsafe { endpoint.close() };
        let is_closed = close()
            || self.domain.binds_registrations() && {
                // They are all bound to the queue's only endpoint, and may have to close first.
                self.unregister_all();
                close()
            };
        self.is_stuck |= !is_closed;
        is_closed
    }

    fn unregister_all(&mut self) {
        let Lent { buffers, operations, exposed, abandoned } = &mut *self.lent;
        let under_way = operations.all.iter_mut().flat_map(|operation| match operation {
            Operation::Outgoing(outgoing) => outgoing.loans.as_mut_slice(),
            _ => &mut [],
        });
        let exposed = exposed.values_mut().map(|exposed| &mut exposed.loan);
        under_way.chain(exposed).chain(abandoned).for_each(|loan| loan.registration = None);
        buffers.unregister();
        self.registrations = Registrations::default();
        self.peers.iter_mut().flatten().for_each(|peer| peer.pool = Default::default());
    }
}

impl<T: Copy> Drop for Queue<T> {
    fn drop(&mut self) {
        (0..self.peers.len()).for_each(|seat| drop(self.leave(seat, true)));
        self.shared.take().map(|shared| self.close_endpoint(shared));
        if !self.is_stuck {
            // SAFETY: nothing follows, and every endpoint has closed.
            unsafe { ManuallyDrop::drop(&mut self.lent) }
        }
    }
}
