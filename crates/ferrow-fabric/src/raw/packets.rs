//! Sending from a queue's buffers, and receiving into them.

use std::{io, mem, slice};

use libfabric_sys::*;

use super::buffers::Buffer;
use super::object::taken;
use super::operations::{Operation, Outgoing};
use super::queue::MAX_RECEIVES;
use super::transfers::{Loan, Memory};
use super::{Queue, Seat};

/// While this many packets wait and are being taken, no more are asked for.
const ENOUGH_HELD: usize = 16;
/// Past this many, a packet is copied out of its buffer, and so costs only its own length.
const MAX_HELD: usize = 64;
/// A provider may queue injected sends without limit, so one in this many has a completion.
const MAX_INJECTED: usize = 64;

/// What has arrived. It must be [given back](Queue::give_back).
pub(crate) struct Packet(Place);

enum Place {
    Buffer(Buffer, usize),
    Copied(Box<[u8]>),
}

/// A packet that is being filled. It must be sent or [discarded](Queue::discard).
pub(crate) struct Draft {
    buffer: Buffer,
    pub(crate) length: usize,
}

impl<T: Copy> Queue<T> {
    #[inline]
    fn take_buffer(&mut self) -> io::Result<Buffer> {
        self.lent.buffers.take().map_or_else(|| self.add_buffers(), Ok)
    }

    #[cold]
    fn add_buffers(&mut self) -> io::Result<Buffer> {
        let (endpoint, domain) = (self.receiver().map(|it| it.fid()), &self.domain);
        self.lent.buffers.grow(|slab| {
            // SAFETY: the slab is writable, and is kept until every endpoint has closed.
            let register = || unsafe { domain.register(endpoint, slab, FI_SEND | FI_RECV) };
            domain.registers_local_memory().then(register).transpose()
        })
    }

    /// Whether more receives should be posted. Each peer may hold one with half a packet.
    #[inline]
    fn lacks_receives(&self) -> bool {
        self.posted < MAX_RECEIVES.min(self.spare_receives + self.taken)
    }

    /// Whether the provider has turned down a receive for now.
    pub(crate) fn has_unposted(&self) -> bool {
        self.lacks_receives() && self.receiver().is_some()
    }

    pub(super) fn try_post_receives(&mut self) -> io::Result<()> {
        while self.lacks_receives()
            && let Some(endpoint) = self.receiver().map(|it| it.get())
            && let Some(context) = self.lent.operations.next_context()
        {
            let (buffer, buffers) = (self.take_buffer()?, &self.lent.buffers);
            let (start, descriptor) = (buffers.start(&buffer).cast(), buffers.descriptor(&buffer));
            // SAFETY: no view of a free buffer is left, and none is made before it completes.
            let code = unsafe {
                call!(endpoint, msg.recv(start, buffers.bytes, descriptor, FI_ADDR_UNSPEC, context))
            };
            if code < 0 {
                self.lent.buffers.give_back(buffer);
                return taken("fi_recv", code).map(drop);
            }
            self.lent.operations.start(Operation::Receive(buffer));
            self.posted += 1;
        }
        Ok(())
    }

    /// Posts receives, and says whether it is time to make [progress](Self::progress).
    #[inline]
    pub(crate) fn prepare_progress(&mut self) -> bool {
        if self.lacks_receives()
            && let Err(cause) = self.try_post_receives()
            && self.posted == 0
        {
            self.fail_all(&cause);
        }
        !(mem::take(&mut self.is_draining) && self.held >= ENOUGH_HELD)
    }

    #[inline]
    pub(super) fn take_packet(&mut self, buffer: Buffer, length: usize) -> Packet {
        (self.posted, self.held) = (self.posted - 1, self.held + 1);
        let packet = Packet(Place::Buffer(buffer, length.min(self.lent.buffers.bytes)));
        if self.held <= MAX_HELD {
            return packet;
        }
        let copy = self.bytes(&packet).into();
        self.give_back(packet);
        self.is_draining = false;
        Packet(Place::Copied(copy))
    }

    #[inline]
    pub(crate) fn bytes<'a>(&'a self, packet: &'a Packet) -> &'a [u8] {
        match &packet.0 {
            // SAFETY: the provider is done with the buffer, which is not posted while it is held.
            Place::Buffer(buffer, length) => unsafe {
                slice::from_raw_parts(self.lent.buffers.start(buffer), *length)
            },
            Place::Copied(bytes) => bytes,
        }
    }

    #[inline]
    pub(crate) fn give_back(&mut self, packet: Packet) {
        self.is_draining = true;
        if let Place::Buffer(buffer, _) = packet.0 {
            self.lent.buffers.give_back(buffer);
            self.held -= 1;
        }
    }

    /// A packet whose first `length` bytes are yet to be filled in.
    #[inline]
    pub(crate) fn draft(&mut self, length: usize) -> io::Result<Draft> {
        Ok(Draft { buffer: self.take_buffer()?, length })
    }

    /// The whole buffer of `draft`.
    #[inline]
    pub(crate) fn room<'a>(&'a self, draft: &'a mut Draft) -> &'a mut [u8] {
        let buffers = &self.lent.buffers;
        // SAFETY: only the draft has that buffer.
        unsafe { slice::from_raw_parts_mut(buffers.start(&draft.buffer), buffers.bytes) }
    }

    pub(crate) fn discard(&mut self, draft: Draft) {
        self.lent.buffers.give_back(draft.buffer);
    }

    #[inline]
    pub(crate) fn may_send(&self, seat: Seat) -> bool {
        self.peers[seat].as_ref().is_some_and(|peer| peer.sends < self.max_sends)
    }

    /// Whether a send or a transfer has yet to complete.
    pub(crate) fn is_sending(&self, seat: Seat) -> bool {
        self.peers[seat].as_ref().is_some_and(|peer| peer.sends + peer.transfers > 0)
    }

    /// Whether memory waits for a send before it can be given back.
    #[inline]
    pub(crate) fn needs_send(&self, seat: Seat) -> bool {
        self.peers[seat].as_ref().is_some_and(|peer| !peer.retiring.is_empty())
    }

    /// Sends the `draft`, and takes it. If it is left, it has to be tried again later, and `tag`
    /// does not come back.
    #[inline]
    pub(crate) fn send(
        &mut self,
        seat: Seat,
        draft: &mut Option<Draft>,
        tag: Option<T>,
    ) -> io::Result<()> {
        let (Some(Draft { buffer, length }), true) = (&*draft, self.may_send(seat)) else {
            return Ok(());
        };
        let (length, (endpoint, address)) = (*length, self.route(seat)?);
        assert!(length <= self.lent.buffers.bytes);
        let _span = tracing::trace_span!("send", length).entered();
        let start = self.lent.buffers.start(buffer).cast_const().cast();
        let (may_inject, peer) = (length <= self.inject_bytes && tag.is_none(), self.peer(seat));
        if may_inject && peer.retiring.is_empty() && peer.injected < MAX_INJECTED {
            // SAFETY: an injected buffer is free again when the call returns.
            if taken("fi_inject", unsafe { call!(endpoint, msg.inject(start, length, address)) })? {
                peer.injected += 1;
                draft.take().into_iter().for_each(|draft| self.discard(draft));
            }
            return Ok(());
        }
        let Some(context) = self.lent.operations.next_context() else { return Ok(()) };
        let descriptor = self.lent.buffers.descriptor(buffer);
        // SAFETY: the buffer and the context are not free again before the completion.
        let code =
            unsafe { call!(endpoint, msg.send(start, length, descriptor, address, context)) };
        if taken("fi_send", code)? {
            let peer = self.peer(seat);
            (peer.sends, peer.injected) = (peer.sends + 1, 0);
            let mut loans = mem::take(&mut peer.retiring);
            loans.extend(tag.map(|tag| Loan { registration: None, memory: Memory::None, tag }));
            let buffer = draft.take().map(|draft| draft.buffer);
            let outgoing = Outgoing { seat: Some(seat), buffer, loans, has_failed: false };
            self.lent.operations.start(Operation::Outgoing(outgoing));
        }
        Ok(())
    }
}
