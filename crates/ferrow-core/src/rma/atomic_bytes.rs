//! Any run of bytes as atomics, so that threads and a provider may reach it at once.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use zerocopy::FromBytes;

const WORD: usize = size_of::<AtomicU64>();

/// Aligned words, and single bytes at the two ends. No byte is ever accessed at two sizes.
pub(super) struct AtomicBytes<'a> {
    head: &'a [AtomicU8],
    words: &'a [AtomicU64],
    tail: &'a [AtomicU8],
}

impl<'a> AtomicBytes<'a> {
    pub(super) fn new(bytes: &'a mut [u8]) -> Self {
        let head_bytes = bytes.len().min(bytes.as_ptr().addr().wrapping_neg() % WORD);
        let (head, rest) = bytes.split_at_mut(head_bytes);
        let (words, tail) = rest.split_at_mut(rest.len() / WORD * WORD);
        // Only an empty part can be misaligned, and that is the one way for a cast to fail.
        Self {
            head: FromBytes::mut_from_bytes(head).unwrap_or(&mut [][..]),
            words: FromBytes::mut_from_bytes(words).unwrap_or(&mut [][..]),
            tail: FromBytes::mut_from_bytes(tail).unwrap_or(&mut [][..]),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.head.len() + size_of_val(self.words) + self.tail.len()
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        match self.head.is_empty() && !self.words.is_empty() {
            true => self.words.as_ptr().cast_mut().cast(),
            false => self.head.as_ptr().cast_mut().cast(),
        }
    }

    /// The range must lie within the bytes.
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) {
        let (inner, words) = self.locate(offset, into.len());
        for (bytes, word) in into[inner.clone()].as_chunks_mut::<WORD>().0.iter_mut().zip(words) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        for at in (0..inner.start).chain(inner.end..into.len()) {
            into[at] = match self.place(offset + at) {
                Place::End(byte) => byte.load(Relaxed),
                Place::InWord(word, index) => word.load(Relaxed).to_ne_bytes()[index],
            };
        }
    }

    /// The range must lie within the bytes.
    pub(super) fn write(&self, offset: usize, from: &[u8]) {
        let (inner, words) = self.locate(offset, from.len());
        for (bytes, word) in from[inner.clone()].as_chunks::<WORD>().0.iter().zip(words) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        for Range { start: mut at, end } in [0..inner.start, inner.end..from.len()] {
            while at < end {
                at += self.place(offset + at).write(&from[at..end]);
            }
        }
    }

    /// Which of the `bytes` at `offset` make up whole words, and those words.
    fn locate(&self, offset: usize, bytes: usize) -> (Range<usize>, &[AtomicU64]) {
        let first = offset.saturating_sub(self.head.len()).div_ceil(WORD);
        let end = (offset + bytes).saturating_sub(self.head.len()) / WORD;
        let words = self.words.get(first..end).unwrap_or_default();
        let start = if words.is_empty() { 0 } else { self.head.len() + first * WORD - offset };
        (start..start + size_of_val(words), words)
    }

    fn place(&self, offset: usize) -> Place<'_> {
        let Some(at) = offset.checked_sub(self.head.len()) else {
            return Place::End(&self.head[offset]);
        };
        match self.words.get(at / WORD) {
            Some(word) => Place::InWord(word, at % WORD),
            None => Place::End(&self.tail[at % WORD]),
        }
    }
}

/// Where one byte lies.
enum Place<'a> {
    End(&'a AtomicU8),
    InWord(&'a AtomicU64, usize),
}

impl Place<'_> {
    /// Writes as many of `bytes` as one access can, and returns their number.
    fn write(self, bytes: &[u8]) -> usize {
        match self {
            Self::End(byte) => {
                byte.store(bytes[0], Relaxed);
                1
            }
            Self::InWord(word, index) => {
                let count = bytes.len().min(WORD - index);
                // Somebody else may be writing the rest of the word.
                _ = word.fetch_update(Relaxed, Relaxed, |old| {
                    let mut new = old.to_ne_bytes();
                    new[index..][..count].copy_from_slice(&bytes[..count]);
                    Some(u64::from_ne_bytes(new))
                });
                count
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn every_range_is_copied_exactly_at_every_alignment_and_leaves_its_neighbours_alone() {
        let pattern: Vec<u8> = (1..=29).collect();
        for (shift, size) in (0..WORD).flat_map(|shift| (0..=29).map(move |size| (shift, size))) {
            for (offset, end) in (0..=size).flat_map(|at| (at..=size).map(move |end| (at, end))) {
                let (mut memory, mut expected) = ([u64::MAX; 5], [0xff; 5 * WORD]);
                let lent = &mut memory.as_mut_bytes()[shift..][..size];
                let (place, mut read) = (lent.as_mut_ptr(), vec![0; end - offset]);
                let bytes = AtomicBytes::new(lent);
                assert_eq!(bytes.len(), size);
                assert!(size == 0 || bytes.as_ptr() == place);
                bytes.write(offset, &pattern[offset..end]);
                bytes.read(offset, &mut read);
                assert_eq!(read, pattern[offset..end]);
                expected[shift..][offset..end].copy_from_slice(&read);
                assert_eq!(memory.as_bytes(), expected);
            }
        }
    }
}
