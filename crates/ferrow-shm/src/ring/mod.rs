//! A one-way stream of bytes between two processes that do not trust each other.
//!
//! Both can write the whole file at any time. So each keeps its own position privately, checks
//! the other's on every use, and reaches the bytes only by copying them. The worst that a peer can
//! do is to send wrong bytes, or none.

mod cursor;
#[cfg(any(test, fuzzing))]
pub mod fuzz;

use std::io::{self, IoSlice};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use bytes::BytesMut;

use self::cursor::Cursor;
use crate::mapping::{Format, Mapping, Writers, copy, invalid};
use crate::prefetch;

const FORMAT: Format =
    Format { name: c"ferrow-ring", signature: *b"\x01\x00FRWRNG", writers: Writers::Both };
/// The four control words lie 128 bytes apart, since processors fetch cache lines in pairs.
const WRITTEN_WORD: usize = 16;
const READ_WORD: usize = 48;
const SLEEPER_AFTER_WORDS: usize = 16;
const DATA_OFFSET: usize = 1024;
const MAX_CAPACITY: usize = 64 << 20;
/// A long copy is announced in pieces of this size, so that both sides work at once.
const PIECE_BYTES: usize = 32 << 10;

#[derive(Debug)]
struct Ring {
    mapping: Mapping,
    /// A power of two.
    capacity: usize,
}

impl Ring {
    fn new(mapping: Mapping) -> io::Result<Self> {
        let capacity = mapping.bytes().saturating_sub(DATA_OFFSET);
        if !capacity.is_power_of_two() || capacity > MAX_CAPACITY {
            return Err(invalid("a ring's capacity must be a power of two, up to 64 MiB"));
        }
        Ok(Self { mapping, capacity })
    }

    #[inline]
    fn cursor(&self, word: usize) -> Cursor<'_, AtomicU64> {
        let words = self.mapping.words();
        Cursor { position: &words[word], watcher_sleeps: &words[word + SLEEPER_AFTER_WORDS] }
    }

    /// The bytes between two positions, one of which is the peer's word.
    #[inline]
    fn held(&self, read: u64, written: u64) -> io::Result<usize> {
        let held =
            usize::try_from(written.wrapping_sub(read)).ok().filter(|held| *held <= self.capacity);
        held.ok_or_else(|| invalid("the peer put an impossible position into the shared ring"))
    }

    /// Where `position` is, and how many of `bytes` lie there in one piece, inside the mapping.
    #[inline]
    fn piece(&self, position: u64, bytes: usize) -> (*mut u8, usize) {
        let offset = position as usize & (self.capacity - 1);
        (
            self.mapping.base().wrapping_add(DATA_OFFSET + offset),
            bytes.min(self.capacity - offset).min(PIECE_BYTES),
        )
    }
}

/// The writing end of a ring. It makes no system call; its owner wakes the reader when asked to.
#[derive(Debug)]
pub struct RingWriter {
    ring: Ring,
    written: u64,
    /// The reader's position when it was last looked at, which costs a cache miss.
    read: u64,
}

impl RingWriter {
    /// An empty ring of `capacity` bytes, and the descriptor for [`RingReader::open`].
    ///
    /// # Errors
    /// When `capacity` is not a power of two up to 64 MiB, or descriptors or memory have run out.
    pub fn create(capacity: usize) -> io::Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create(&FORMAT, DATA_OFFSET.saturating_add(capacity))?;
        Ok((Self { ring: Ring::new(mapping)?, written: 0, read: 0 }, file))
    }

    /// Copies in as much of `parts` as there is room for, and returns how much that was.
    ///
    /// # Errors
    /// `InvalidData` when the reader has corrupted the ring.
    #[inline]
    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let start = self.written;
        let mut announced = start;
        'parts: for part in parts {
            let mut left = &part[..];
            while !left.is_empty() {
                let room = self.room()?;
                let (place, bytes) = self.ring.piece(self.written, left.len().min(room));
                if bytes == 0 {
                    break 'parts;
                }
                // SAFETY: `piece` is inside the writable mapping, which no reference covers. A
                // peer that writes there too only garbles what it will read.
                unsafe { copy(place, left.as_ptr(), bytes) };
                left = &left[bytes..];
                self.written = self.written.wrapping_add(bytes as u64);
                if self.written.wrapping_sub(announced) >= PIECE_BYTES as u64 {
                    announced = self.written;
                    self.ring.cursor(WRITTEN_WORD).advance(announced);
                }
            }
        }
        self.ring.cursor(WRITTEN_WORD).advance(self.written);
        Ok(self.written.wrapping_sub(start) as usize)
    }

    #[inline]
    fn room(&mut self) -> io::Result<usize> {
        if self.ring.held(self.read, self.written)? == self.ring.capacity {
            self.read = self.ring.cursor(READ_WORD).get();
        }
        Ok(self.ring.capacity - self.ring.held(self.read, self.written)?)
    }

    /// After a write: whether the reader sleeps and has to be woken.
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        self.ring.cursor(WRITTEN_WORD).take_sleeper()
    }

    /// After a write that found no room: whether another would get further.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.ring.cursor(READ_WORD).get() != self.read
    }

    /// After a write that found no room: asks the reader for a wake-up, and says whether it is
    /// safe to sleep until then.
    pub fn may_sleep(&self) -> bool {
        self.ring.cursor(READ_WORD).may_sleep(self.read)
    }

    /// Withdraws the request of [`may_sleep`](Self::may_sleep).
    pub fn stay_awake(&self) {
        self.ring.cursor(READ_WORD).stay_awake();
    }
}

/// The reading end of a ring. It makes no system call; its owner wakes the writer when asked to.
#[derive(Debug)]
pub struct RingReader {
    ring: Ring,
    read: u64,
}

impl RingReader {
    /// Maps the ring behind a descriptor from [`RingWriter::create`], which may then be closed.
    ///
    /// # Errors
    /// When it is not a sealed ring of this version, or address space has run out.
    pub fn open(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self { ring: Ring::new(Mapping::open(&FORMAT, descriptor)?)?, read: 0 })
    }

    /// Appends up to `most` bytes to `buffer`, within its capacity, and returns how many.
    ///
    /// # Errors
    /// `InvalidData` when the writer has corrupted the ring.
    #[inline]
    pub fn read(&mut self, buffer: &mut BytesMut, most: usize) -> io::Result<usize> {
        let held = self.ring.held(self.read, self.ring.cursor(WRITTEN_WORD).get())?;
        let total = held.min(most).min(buffer.capacity() - buffer.len());
        let mut left = total;
        while left > 0 {
            let (place, bytes) = self.ring.piece(self.read, left);
            // SAFETY: `piece` is inside the mapping, and `total` fits the spare capacity, which
            // the copy initialises. If the peer changes the bytes meanwhile, the copy is garbled,
            // but it is ours and does not change again.
            unsafe {
                copy(buffer.spare_capacity_mut().as_mut_ptr().cast(), place, bytes);
                buffer.set_len(buffer.len() + bytes);
            }
            left -= bytes;
            self.read = self.read.wrapping_add(bytes as u64);
            self.ring.cursor(READ_WORD).advance(self.read);
        }
        Ok(total)
    }

    /// After a read: whether the writer sleeps and has to be woken.
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        self.ring.cursor(READ_WORD).take_sleeper()
    }

    /// Whether a read would get something.
    #[inline]
    pub fn is_ready(&self) -> bool {
        // The next bytes then travel between the cores beside the position, and not after it.
        let (next, _) = self.ring.piece(self.read, 0);
        prefetch(next);
        prefetch(next.wrapping_add(crate::CACHE_LINE_BYTES));
        self.ring.cursor(WRITTEN_WORD).get() != self.read
    }

    /// Asks the writer for a wake-up, and says whether it is safe to sleep until then.
    pub fn may_sleep(&self) -> bool {
        self.ring.cursor(WRITTEN_WORD).may_sleep(self.read)
    }

    /// Withdraws the request of [`may_sleep`](Self::may_sleep).
    pub fn stay_awake(&self) {
        self.ring.cursor(WRITTEN_WORD).stay_awake();
    }
}
