//! The buffers that one process lends, and when each may be written again.

use std::cmp::Reverse;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use ferrow_core::Loan;
use ferrow_os::{ForkWatch, Process};

use super::{FORMAT, MAX_BUFFERS};
use crate::mapping::{HEADER_BYTES, Mapping};

/// A smaller payload is copied faster than it is lent.
const MIN_LOAN_BYTES: usize = 16 << 10;
/// The most that all the buffers of a pool can hold.
const MAX_POOL_BYTES: usize = 4 << 30;

#[derive(Debug)]
pub(super) struct Buffer {
    pub(super) mapping: Mapping,
    pub(super) file: OwnedFd,
    /// Its place in the pool, which another takes when it is gone.
    pub(super) number: u8,
    /// No other buffer of the pool ever has this.
    pub(super) id: u64,
    /// Whether its `Loan` has become a `Bytes`, through which nothing can write.
    is_filled: AtomicBool,
    is_retired: AtomicBool,
}

impl Buffer {
    /// Keeps it from being written again. The caller's reference orders this before any reuse.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    fn capacity(&self) -> usize {
        self.mapping.bytes() - HEADER_BYTES
    }
}

#[derive(Debug)]
struct Entry {
    buffer: Arc<Buffer>,
    /// How many of its bytes are backed by memory.
    committed: usize,
    /// The pool's count of loans when this was last lent.
    lent_at: u64,
    forks: ForkWatch,
}

impl Entry {
    fn is_free(&mut self) -> bool {
        Arc::get_mut(&mut self.buffer).is_some()
    }

    /// Whether it must never be written again. Ask once it [is free](Self::is_free).
    fn is_spent(&self) -> bool {
        self.buffer.is_retired.load(Relaxed) || self.forks.has_forked()
    }
}

#[derive(Debug, Default)]
struct State {
    entries: Vec<Entry>,
    loans: u64,
    loans_at_last_shrink: u64,
}

/// Up to 64 buffers of shared memory, of 4 GiB together. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct LoanPool(Arc<Mutex<State>>);

impl LoanPool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A loan of `bytes`, unless that is under 16 KiB, or a limit of the pool or the system is
    /// reached. [`Lender::reclaim`](super::Lender::reclaim) first, so that buffers are reused.
    pub fn take(&self, bytes: usize) -> Option<Loan> {
        if !(MIN_LOAN_BYTES..=MAX_POOL_BYTES).contains(&bytes) {
            return None;
        }
        let state = &mut *self.state();
        state.loans += 1;
        let capacity = bytes.next_power_of_two();
        let index = state.find_free(capacity).or_else(|| state.add(capacity))?;
        let entry = &mut state.entries[index];
        if bytes > entry.committed {
            let fresh = HEADER_BYTES + entry.committed..HEADER_BYTES + bytes;
            entry.buffer.mapping.commit(fresh).ok()?;
            entry.committed = bytes;
        }
        entry.lent_at = state.loans;
        entry.buffer.is_filled.store(false, Relaxed);
        let (buffer, process) = (entry.buffer.clone(), Process::current());
        Some(Loan::new(Writable { buffer, bytes, process }))
    }

    /// Frees the buffers that have not been lent since the last call. Returns whether any are left.
    pub fn shrink(&self) -> bool {
        let state = &mut *self.state();
        let since = std::mem::replace(&mut state.loans_at_last_shrink, state.loans);
        state.entries.retain_mut(|entry| entry.lent_at > since || !entry.is_free());
        !state.entries.is_empty()
    }

    /// The filled buffer in which `payload` lies.
    pub(super) fn find(&self, payload: &[u8]) -> Option<Arc<Buffer>> {
        let holds = |entry: &&Entry| {
            let mapping = &entry.buffer.mapping;
            payload.as_ptr().addr().wrapping_sub(mapping.base().addr()) < mapping.bytes()
                && entry.buffer.is_filled.load(Acquire)
        };
        self.state().entries.iter().find(holds).map(|entry| entry.buffer.clone())
    }

    pub(super) fn contains(&self, id: u64) -> bool {
        self.state().entries.iter().any(|entry| entry.buffer.id == id)
    }
}

impl State {
    /// The free buffer of `capacity` that was lent last, and so is likeliest to be in the cache.
    fn find_free(&mut self, capacity: usize) -> Option<usize> {
        self.entries.sort_by_key(|entry| Reverse(entry.lent_at));
        let mut index = 0;
        while let Some(entry) = self.entries.get_mut(index) {
            match entry.is_free() {
                true if entry.is_spent() => drop(self.entries.remove(index)),
                true if entry.buffer.capacity() == capacity => return Some(index),
                _ => index += 1,
            }
        }
        None
    }

    /// Makes a buffer. If it has to, it frees those of other sizes that have been unused longest.
    fn add(&mut self, capacity: usize) -> Option<usize> {
        let held = |entries: &[Entry]| entries.iter().map(|it| it.buffer.capacity()).sum::<usize>();
        while self.entries.len() == MAX_BUFFERS || held(&self.entries) + capacity > MAX_POOL_BYTES {
            let oldest = self.entries.iter_mut().rposition(Entry::is_free)?;
            self.entries.remove(oldest);
        }
        let is_taken = |number: &u8| self.entries.iter().any(|it| it.buffer.number == *number);
        let number = (0..).find(|number| !is_taken(number))?;
        let forks = ForkWatch::start();
        let (mapping, file) = Mapping::create(&FORMAT, HEADER_BYTES + capacity).ok()?;
        let (is_filled, is_retired) = Default::default();
        let buffer = Buffer { mapping, file, number, id: self.loans, is_filled, is_retired };
        self.entries.push(Entry { buffer: buffer.into(), committed: 0, lent_at: 0, forks });
        Some(self.entries.len() - 1)
    }
}

/// The one reference through which a buffer is written.
struct Writable {
    buffer: Arc<Buffer>,
    bytes: usize,
    process: Process,
}

impl Writable {
    /// In a forked child it is empty, since the pages are still the parent's to write.
    fn memory(&self) -> *mut [u8] {
        let bytes = if self.process.is_current() { self.bytes } else { 0 };
        std::ptr::slice_from_raw_parts_mut(
            self.buffer.mapping.base().wrapping_add(HEADER_BYTES),
            bytes,
        )
    }
}

impl AsRef<[u8]> for Writable {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are inside the mapping, and only `as_mut` writes them.
        unsafe { &*self.memory() }
    }
}

impl AsMut<[u8]> for Writable {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the buffer was free when this was made, so no view of it lives in any process.
        // None is lent before this has become a `Bytes`, which never calls `as_mut`.
        unsafe { &mut *self.memory() }
    }
}

impl From<Writable> for Bytes {
    fn from(writable: Writable) -> Self {
        writable.buffer.is_filled.store(true, Release);
        Self::from_owner(writable)
    }
}
