//! Sending from the slab, and receiving into it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, mem, ptr, slice};

use bytes::Bytes;
use libfabric_sys::*;

use super::Endpoint;
use super::domain::Registration;
use super::object::taken;
use super::slab::{BUFFER_BYTES, RECEIVES, Slab};
use super::transfers::{Loan, Memory};

/// A receive buffer that holds a packet. It is posted again once this is given back.
#[derive(Debug)]
pub(crate) struct Slot(usize);

#[derive(Debug)]
pub(crate) struct Packet {
    pub(crate) slot: Slot,
    pub(crate) immediate: Option<u32>,
}

#[derive(Clone, Copy)]
enum State {
    /// Posted, about to be, or kept.
    Away,
    Filled {
        length: usize,
        immediate: Option<u32>,
    },
}

pub(super) struct Receives {
    states: [State; RECEIVES],
    /// Packets take buffers in this order, though a large one may complete after a later one.
    posted: VecDeque<usize>,
    unposted: Vec<usize>,
}

impl Default for Receives {
    fn default() -> Self {
        let (posted, unposted) = (VecDeque::new(), (0..RECEIVES).collect());
        Self { states: [State::Away; RECEIVES], posted, unposted }
    }
}

impl Receives {
    #[inline]
    pub(super) fn complete(&mut self, operation: usize, entry: &fi_cq_data_entry) {
        let has_data = entry.flags & u64::from(FI_REMOTE_CQ_DATA) != 0;
        let immediate = has_data.then_some(entry.data as u32);
        self.states[operation] = State::Filled { length: entry.len.min(BUFFER_BYTES), immediate };
    }

    /// Ends this endpoint's view of a buffer, and returns the length of its packet.
    #[inline]
    fn vacate(&mut self, slot: &Slot) -> usize {
        match mem::replace(&mut self.states[slot.0], State::Away) {
            State::Filled { length, .. } => length,
            State::Away => unreachable!("a slot is of another endpoint"),
        }
    }
}

/// A packet that stays in its buffer.
struct RetainedPacket {
    slab: Arc<Slab>,
    operation: usize,
    length: usize,
}

impl AsRef<[u8]> for RetainedPacket {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the buffer is not posted again before this is dropped.
        unsafe { slice::from_raw_parts(self.slab.buffer(self.operation), self.length) }
    }
}

impl Drop for RetainedPacket {
    fn drop(&mut self) {
        self.slab.released.fetch_or(1 << self.operation, Release);
        self.slab.notifier.notify();
    }
}

impl<T> Endpoint<T> {
    #[inline]
    fn slab_descriptor(&self) -> *mut std::ffi::c_void {
        self.slab_registration.as_ref().map_or(ptr::null_mut(), Registration::descriptor)
    }

    /// Posts the buffers that have been given back, and returns how many those were.
    #[inline]
    pub(crate) fn post_receives(&mut self) -> io::Result<usize> {
        if self.slab.released.load(Relaxed) != 0 {
            let released = self.slab.released.swap(0, Acquire);
            self.receives.unposted.extend((0..RECEIVES).filter(|bit| released >> bit & 1 == 1));
        }
        let before = self.receives.posted.len();
        while let Some(&operation) = self.receives.unposted.last() {
            let (buffer, context) = (self.slab.buffer(operation), self.slab.context(operation));
            let (endpoint, descriptor) = (self.object.get(), self.slab_descriptor());
            let from = FI_ADDR_UNSPEC;
            // SAFETY: no view of an unposted buffer is left, and none is made before it completes.
            let code = unsafe {
                call!(endpoint, msg.recv(buffer.cast(), BUFFER_BYTES, descriptor, from, context))
            };
            if !taken("fi_recv", code)? {
                break;
            }
            self.receives.posted.extend(self.receives.unposted.pop());
        }
        Ok(self.receives.posted.len() - before)
    }

    /// Whether the provider has turned down a receive for now.
    pub(crate) fn has_unposted(&self) -> bool {
        !self.receives.unposted.is_empty()
    }

    /// The next packet, in the order in which they were sent.
    #[inline]
    pub(crate) fn next_packet(&mut self) -> Option<Packet> {
        let operation = *self.receives.posted.front()?;
        let State::Filled { immediate, .. } = self.receives.states[operation] else { return None };
        self.receives.posted.pop_front();
        Some(Packet { slot: Slot(operation), immediate })
    }

    #[inline]
    pub(crate) fn bytes(&self, slot: &Slot) -> &[u8] {
        let State::Filled { length, .. } = self.receives.states[slot.0] else { return &[] };
        // SAFETY: the provider is done with a filled buffer, and only `&mut self` can post it.
        unsafe { slice::from_raw_parts(self.slab.buffer(slot.0), length) }
    }

    #[inline]
    pub(crate) fn give_back(&mut self, slot: Slot) {
        self.receives.vacate(&slot);
        self.receives.unposted.push(slot.0);
    }

    /// The packet, whose buffer is given back when the last view of it is dropped.
    pub(crate) fn keep(&mut self, slot: Slot) -> Bytes {
        let length = self.receives.vacate(&slot);
        Bytes::from_owner(RetainedPacket { slab: self.slab.clone(), operation: slot.0, length })
    }

    #[inline]
    pub(crate) fn has_send_buffer(&self) -> bool {
        !self.free_sends.is_empty()
    }

    /// Whether memory waits for a send before it can be given back.
    #[inline]
    pub(crate) fn needs_send(&self) -> bool {
        !self.retiring.is_empty()
    }

    /// Sends what `fill` puts at the start of a buffer; it returns how much that is. Returns false
    /// if the send has to be tried again later, and then `tag` does not come back.
    #[inline]
    pub(crate) fn send(
        &mut self,
        fill: impl FnOnce(&mut [u8]) -> usize,
        immediate: Option<u32>,
        tag: Option<T>,
    ) -> io::Result<bool> {
        let Some(&operation) = self.free_sends.last() else { return Ok(false) };
        if immediate.is_some() && !self.has_immediate_data {
            let problem = "the provider carries no immediate data";
            return Err(io::Error::new(io::ErrorKind::Unsupported, problem));
        }
        let buffer = self.slab.buffer(operation);
        // SAFETY: the provider is done with a free buffer, and the view ends with the call.
        let length = fill(unsafe { slice::from_raw_parts_mut(buffer, BUFFER_BYTES) });
        assert!(length <= BUFFER_BYTES);
        let _span = tracing::trace_span!("send", length).entered();
        let (endpoint, start, peer) = (self.object.get(), buffer.cast_const().cast(), self.peer);
        if length <= self.inject_bytes && tag.is_none() && immediate.is_none() && !self.needs_send()
        {
            // SAFETY: an injected buffer is free again when the call returns.
            return taken("fi_inject", unsafe { call!(endpoint, msg.inject(start, length, peer)) });
        }
        let (descriptor, context) = (self.slab_descriptor(), self.slab.context(operation));
        // SAFETY: the buffer and the context are not free again before the completion.
        let code = unsafe {
            match immediate.map(u64::from) {
                None => call!(endpoint, msg.send(start, length, descriptor, peer, context)),
                Some(data) => {
                    call!(endpoint, msg.senddata(start, length, descriptor, data, peer, context))
                }
            }
        };
        let is_taken = taken("fi_send", code)?;
        if is_taken {
            let mut loans = mem::take(&mut self.retiring);
            loans.extend(tag.map(|tag| Loan { registration: None, memory: Memory::None, tag }));
            self.under_way[operation] = Some(loans);
            self.free_sends.pop();
        }
        Ok(is_taken)
    }
}
