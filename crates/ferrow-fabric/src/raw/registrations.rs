//! Registering memory as seldom as is safe.
//!
//! On a card, a registration pins pages and costs more than a message. So one serves every use of
//! the same memory, and may stay after the last. It then keeps that memory alive, which is why no
//! watch on the process's mappings is needed.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use ferrow_core::Loan;
use libfabric_sys::*;

use super::domain::Registration;
use super::pool::Pool;
use super::{Queue, Seat};

const MAX_KNOWN: usize = 4096;
const MAX_LINGERING: usize = 256;
const MAX_LINGERING_BYTES: usize = 512 << 20;
/// What is known of memory that is not in use is forgotten after this many calls of `age`.
const FORGET_EVERY: u8 = 100;

/// Where memory starts, its length, and the access to it.
type Key = (usize, usize, u32);

#[derive(Default)]
struct Known {
    registration: Weak<Registration>,
    /// Whether it lingered and was not used again, as when its owner waits to write to it.
    lingered_in_vain: bool,
}

struct Lingering {
    _registration: Arc<Registration>,
    _memory: Bytes,
    was_reused: bool,
    is_recent: bool,
}

#[derive(Default)]
pub(super) struct Registrations {
    known: BTreeMap<Key, Known>,
    lingering: BTreeMap<Key, Lingering>,
    /// For what is read from peers, on a card, and for what the owner fills to send.
    sinks: Pool,
    loans: Pool,
    age: u8,
    /// Whether there may be something to let go of.
    is_untidy: bool,
}

impl Registrations {
    fn forget_unused(&mut self) {
        self.known.retain(|_, known| known.registration.strong_count() > 0);
    }

    /// Memory that is registered for a second time lingers, if its `keeper` is given.
    fn share(
        &mut self,
        key: Key,
        keeper: Option<&Bytes>,
        register: impl FnOnce() -> io::Result<Registration>,
    ) -> io::Result<Arc<Registration>> {
        let known = self.known.get(&key);
        if let Some(registration) = known.and_then(|known| known.registration.upgrade()) {
            if let Some(lingering) = self.lingering.get_mut(&key) {
                (lingering.was_reused, lingering.is_recent) = (true, true);
            }
            return Ok(registration);
        }
        let registration = Arc::new(register()?);
        if let Some(keeper) = keeper.filter(|_| known.is_some_and(|it| !it.lingered_in_vain))
            && self.lingering.len() < MAX_LINGERING
            && self.lingering.keys().map(|key| key.1).sum::<usize>() + key.1 <= MAX_LINGERING_BYTES
        {
            let (_registration, _memory) = (registration.clone(), keeper.clone());
            self.lingering.insert(
                key,
                Lingering { _registration, _memory, was_reused: false, is_recent: true },
            );
        }
        if self.known.len() >= MAX_KNOWN && self.known.len().is_power_of_two() {
            self.forget_unused();
        }
        self.known.entry(key).or_default().registration = Arc::downgrade(&registration);
        self.is_untidy = true;
        Ok(registration)
    }

    /// Returns whether anything is left to let go of.
    fn age(&mut self) -> bool {
        self.lingering.retain(|key, lingering| {
            let stays = std::mem::take(&mut lingering.is_recent);
            if let Some(known) = self.known.get_mut(key).filter(|_| !stays) {
                known.lingered_in_vain = !lingering.was_reused;
            }
            stays
        });
        self.age = (self.age + 1) % FORGET_EVERY;
        if self.age == 0 {
            self.forget_unused();
        }
        self.sinks.age() | self.loans.age() | !self.lingering.is_empty()
    }
}

impl<T: Copy> Queue<T> {
    /// An empty buffer for what is read from the peer at `seat`, with a capacity of `bytes`.
    ///
    /// A software provider takes the peer's word for how much a read brought. So there, a buffer
    /// only ever holds zeroes, or what has passed between these two before.
    pub(crate) fn sink(&mut self, seat: Seat, bytes: usize) -> io::Result<BytesMut> {
        self.registrations.is_untidy = true;
        match self.quirks.close_ends_access {
            true => self.registrations.sinks.take(bytes),
            false => self.peer(seat).pool.take(bytes),
        }
    }

    /// A buffer that stays registered from one use to the next, if that is worth anything here.
    pub(crate) fn loan(&mut self, bytes: usize) -> Option<Loan> {
        if !self.quirks.close_ends_access || self.lending_refusal().is_some() {
            return None;
        }
        self.registrations.is_untidy = true;
        let mut buffer = self.registrations.loans.take(bytes).ok()?;
        // SAFETY: all of a pool's memory is initialized.
        unsafe { buffer.set_len(bytes) };
        Some(Loan::new(buffer))
    }

    /// Whether [`tidy`](Self::tidy) has work to do, sooner or later.
    #[inline]
    pub(crate) fn is_untidy(&self) -> bool {
        self.registrations.is_untidy
    }

    /// Lets go of registrations that have not been used since the call before the last, and of
    /// buffers that have not been for much longer.
    pub(crate) fn tidy(&mut self) {
        let pools = self.peers.iter_mut().flatten().map(|peer| &mut peer.pool);
        self.registrations.is_untidy =
            pools.fold(self.registrations.age(), |any, it| it.age() | any);
    }

    /// A registration that covers `span`, which `keeper` is if that is given.
    ///
    /// # Safety
    /// As for [`Domain::register`](super::domain::Domain::register). The caller must drop the result
    /// before the memory.
    pub(super) unsafe fn register(
        &mut self,
        seat: Seat,
        span: iovec,
        access: u32,
        keeper: Option<&Bytes>,
    ) -> io::Result<Arc<Registration>> {
        // SAFETY: as the caller says.
        let attempt = |queue: &mut Self| unsafe { queue.try_register(seat, span, access, keeper) };
        attempt(self).or_else(|_| {
            // What only lingers may be all that stands between this and the limit of pinned memory.
            let Registrations { lingering, sinks, loans, .. } = &mut self.registrations;
            (*lingering, *sinks, *loans) = Default::default();
            attempt(self)
        })
    }

    unsafe fn try_register(
        &mut self,
        seat: Seat,
        span: iovec,
        access: u32,
        keeper: Option<&Bytes>,
    ) -> io::Result<Arc<Registration>> {
        let (endpoint, domain) = (self.receiver().map(|it| it.fid()), &self.domain);
        // SAFETY: as the caller says. A part of a pool's block keeps all of it alive, and the
        // peers of a card may read what any loan held.
        let register = |span, access| unsafe { domain.register(endpoint, span, access) };
        let (is_card, has_endpoint_each) =
            (self.quirks.close_ends_access, self.has_endpoint_each());
        let Registrations { sinks, loans, .. } = &mut self.registrations;
        let sinks = self.peers[seat].as_mut().filter(|_| !is_card).map_or(sinks, |it| &mut it.pool);
        for (pool, allowed) in [(sinks, FI_READ | FI_WRITE), (loans, FI_REMOTE_READ | FI_WRITE)] {
            if let Some(block) = pool.find(span).filter(|_| access & !allowed == 0) {
                if block.registration.is_none() {
                    block.registration = Some(register(block.span(), allowed)?.into());
                }
                return block.registration.clone().ok_or(io::ErrorKind::Other.into());
            }
        }
        // Where its key is all that shuts a writer out, each peer needs its own.
        if is_card && (has_endpoint_each || access & FI_REMOTE_WRITE == 0) {
            let key = (span.iov_base.addr(), span.iov_len, access);
            return self.registrations.share(key, keeper, || register(span, access));
        }
        register(span, access).map(Arc::new)
    }
}
