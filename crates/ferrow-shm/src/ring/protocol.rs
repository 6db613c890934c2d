//! Where a ring's slots lie, and the order in which its two ends touch the shared words.
//!
//! A slot is whole cache lines: a header of one word, and then the packet. The header holds a mark
//! made from the slot's position, so the reader spins on the line that brings the packet, and the
//! writer has no cursor to publish.

use std::io;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{self, AtomicU64};

use crate::mapping::invalid;

/// Words that different sides write lie 128 bytes apart, since processors fetch lines in pairs.
pub(super) const CURSOR_WORD: usize = 16;
const RECEIPT_WORDS: [usize; 2] = [17, 18];
const READER_SLEEPS_WORD: usize = 32;
const WRITER_SLEEPS_WORD: usize = 48;
pub(super) const SLOTS_OFFSET: usize = 1024;

pub(super) const LINE_BYTES: usize = 64;
const HEADER_BYTES: usize = size_of::<u64>();
/// In place of a length: the next slot did not fit here, and lies at the start of the ring.
const SKIP: usize = (1 << 24) - 1;

/// An atomic word: the real one, or the model checker's.
pub(super) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }
    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
    #[inline]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }
}

/// A count of the bytes that have passed through a ring, which names a place in it.
#[derive(Clone, Copy, Debug)]
struct Position {
    count: u64,
    /// A power of two.
    capacity: usize,
}

impl Position {
    #[inline]
    fn plus(self, bytes: usize) -> Self {
        Self { count: self.count.wrapping_add(bytes as u64), ..self }
    }

    #[inline]
    fn bytes_to_end(self) -> usize {
        self.capacity - (self.count as usize & (self.capacity - 1))
    }

    /// The place, from the start of the file.
    #[inline]
    fn offset(self) -> usize {
        SLOTS_OFFSET + (self.count as usize & (self.capacity - 1))
    }

    #[inline]
    fn header<W>(self, words: &[W]) -> &W {
        &words[self.offset() / HEADER_BYTES]
    }

    /// From the low end, a header has the length in three bytes, the kind, and this mark.
    #[inline]
    fn mark(self) -> u64 {
        (self.count / LINE_BYTES as u64 + 1) << 32
    }

    #[inline]
    fn is_marked_in(self, header: u64) -> bool {
        (header ^ self.mark()) >> 32 == 0
    }
}

/// One packet's place in the ring. Its bytes lie within the file, whatever the peer has written.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    start: Position,
    pub(super) kind: u8,
    pub(super) bytes: usize,
}

impl Slot {
    /// Where the packet starts in the file.
    #[inline]
    pub(super) fn offset(self) -> usize {
        self.start.offset() + HEADER_BYTES
    }

    #[inline]
    fn size(self) -> usize {
        (HEADER_BYTES + self.bytes + LINE_BYTES - 1) & !(LINE_BYTES - 1)
    }
}

/// The writer's private state.
#[derive(Debug)]
pub(super) struct Producer {
    next: Position,
    /// The reader's words when they were last looked at, which costs a cache miss.
    cursor: u64,
    receipt: [u64; 2],
}

impl Producer {
    pub(super) fn new(capacity: usize) -> Self {
        Self { next: Position { count: 0, capacity }, cursor: 0, receipt: [0; 2] }
    }

    /// The longest packet. Two fit beside the line that [`publish`](Self::publish) looks at.
    #[inline]
    pub(super) fn max_packet_bytes(&self) -> usize {
        self.next.capacity / 2 - LINE_BYTES - HEADER_BYTES
    }

    /// A slot for a packet of at most the longest size, if there is room.
    #[inline]
    pub(super) fn reserve<W: Word>(
        &mut self,
        words: &[W],
        kind: u8,
        bytes: usize,
    ) -> io::Result<Option<Slot>> {
        let mut slot = Slot { start: self.next, kind, bytes };
        if slot.size() > self.next.bytes_to_end() {
            slot.start = self.next.plus(self.next.bytes_to_end());
        }
        let needed = slot.start.plus(slot.size() + LINE_BYTES);
        let fits = |cursor| needed.count.wrapping_sub(cursor) <= needed.capacity as u64;
        if !fits(self.cursor) {
            self.load_cursor(words)?;
        }
        Ok(fits(self.cursor).then_some(slot))
    }

    /// Shows the reader the slot that was reserved last, and has been filled.
    #[inline(always)]
    pub(super) fn publish<W: Word>(&mut self, words: &[W], slot: Slot) {
        let end = slot.start.plus(slot.size());
        // The reader looks there next, and the bytes of an earlier lap could pass for a header.
        if end.is_marked_in(end.header(words).load(Relaxed)) {
            end.header(words).store(!end.mark(), Relaxed);
        }
        let header = slot.start.mark() | u64::from(slot.kind) << 24 | slot.bytes as u64;
        slot.start.header(words).store(header, Release);
        if slot.start.count != self.next.count {
            self.next.header(words).store(self.next.mark() | SKIP as u64, Release);
        }
        self.next = end;
    }

    /// Where the next header goes in the file.
    #[inline]
    pub(super) fn next_offset(&self) -> usize {
        self.next.offset()
    }

    #[inline(never)]
    fn load_cursor<W: Word>(&mut self, words: &[W]) -> io::Result<()> {
        let cursor = words[CURSOR_WORD].load(Acquire);
        if self.next.count.wrapping_sub(cursor) > self.next.capacity as u64 {
            return Err(invalid("the peer put an impossible position into the shared ring"));
        }
        self.cursor = cursor;
        Ok(())
    }

    pub(super) fn load_receipt<W: Word>(&mut self, words: &[W]) -> io::Result<[u64; 2]> {
        self.load_cursor(words)?;
        self.receipt = RECEIPT_WORDS.map(|word| words[word].load(Acquire));
        Ok(self.receipt)
    }

    #[inline]
    pub(super) fn take_sleeper<W: Word>(&self, words: &[W]) -> bool {
        take_sleeper(&words[READER_SLEEPS_WORD])
    }

    pub(super) fn may_sleep<W: Word>(&self, words: &[W]) -> bool {
        announce_sleep(&words[WRITER_SLEEPS_WORD]);
        words[CURSOR_WORD].load(Relaxed) == self.cursor
            && RECEIPT_WORDS.map(|word| words[word].load(Relaxed)) == self.receipt
    }

    pub(super) fn stay_awake<W: Word>(&self, words: &[W]) {
        withdraw_sleep(&words[WRITER_SLEEPS_WORD]);
    }
}

/// The reader's private state.
#[derive(Debug)]
pub(super) struct Consumer {
    next: Position,
}

impl Consumer {
    pub(super) fn new(capacity: usize) -> Self {
        Self { next: Position { count: 0, capacity } }
    }

    #[inline]
    pub(super) fn is_ready<W: Word>(&self, words: &[W]) -> bool {
        self.next.is_marked_in(self.next.header(words).load(Relaxed))
    }

    /// The next slot, if the writer has published it.
    #[inline(always)]
    pub(super) fn peek<W: Word>(&self, words: &[W]) -> io::Result<Option<Slot>> {
        let slot_at = |start: Position| {
            let header = start.header(words).load(Acquire);
            let slot = Slot { start, kind: (header >> 24) as u8, bytes: header as usize & SKIP };
            start.is_marked_in(header).then_some(slot)
        };
        let slot = match slot_at(self.next) {
            None => return Ok(None),
            Some(Slot { bytes: SKIP, .. }) => slot_at(self.next.plus(self.next.bytes_to_end())),
            slot => slot,
        };
        match slot {
            Some(slot) if slot.size() <= slot.start.bytes_to_end() => Ok(Some(slot)),
            _ => Err(invalid("the peer put an impossible slot into the shared ring")),
        }
    }

    /// Where the next header lies in the file.
    #[inline]
    pub(super) fn next_offset(&self) -> usize {
        self.next.offset()
    }

    /// Moves past the slot that [`peek`](Self::peek) gave.
    #[inline]
    pub(super) fn consume(&mut self, slot: Slot) {
        self.next = slot.start.plus(slot.size());
    }

    /// Gives the slots that were consumed back to the writer, with a receipt.
    #[inline]
    pub(super) fn publish_receipt<W: Word>(&self, words: &[W], receipt: [u64; 2]) {
        words[CURSOR_WORD].store(self.next.count, Release);
        for (word, value) in RECEIPT_WORDS.into_iter().zip(receipt) {
            words[word].store(value, Release);
        }
    }

    #[inline]
    pub(super) fn take_sleeper<W: Word>(&self, words: &[W]) -> bool {
        take_sleeper(&words[WRITER_SLEEPS_WORD])
    }

    pub(super) fn may_sleep<W: Word>(&self, words: &[W]) -> bool {
        announce_sleep(&words[READER_SLEEPS_WORD]);
        !self.is_ready(words)
    }

    pub(super) fn stay_awake<W: Word>(&self, words: &[W]) {
        withdraw_sleep(&words[READER_SLEEPS_WORD]);
    }
}

// Each side writes its own word, fences, and reads the other's. So either the sleeper sees the news
// and stays awake, or the other side sees that it sleeps. A flag is only ever swapped, because loom
// cannot order a plain store against another thread's swap.

fn announce_sleep<W: Word>(flag: &W) {
    flag.swap(1, Relaxed);
    W::fence(SeqCst);
}

#[inline]
fn take_sleeper<W: Word>(flag: &W) -> bool {
    W::fence(SeqCst);
    withdraw_sleep(flag)
}

#[inline]
fn withdraw_sleep<W: Word>(flag: &W) -> bool {
    flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0
}
