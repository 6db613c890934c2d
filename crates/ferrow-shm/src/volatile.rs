//! Bytes that another process may be writing.

use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};

use bytes::BytesMut;

use crate::mapping::copy;

/// Borrowed bytes that may change at any moment, and so can only be copied out. Check what matters
/// in the copy. An ordinary slice converts to one, so that the same code serves both.
#[derive(Clone, Copy, Debug)]
pub struct VolatileSlice<'a> {
    start: *const u8,
    bytes: usize,
    memory: PhantomData<&'a [u8]>,
}

impl VolatileSlice<'_> {
    /// # Safety
    /// The range must stay readable for the lifetime, and no mutable reference may cover it.
    #[inline]
    pub(crate) unsafe fn new(start: *const u8, bytes: usize) -> Self {
        Self { start, bytes, memory: PhantomData }
    }

    /// Its length.
    #[inline]
    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// The `bytes` bytes at `offset`.
    ///
    /// # Panics
    /// When they would pass the end.
    #[inline]
    pub fn slice(self, offset: usize, bytes: usize) -> Self {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "the slice is too short");
        Self { start: self.start.wrapping_add(offset), bytes, ..self }
    }

    /// Removes the first `bytes` bytes and returns them. It panics as [`slice`](Self::slice) does.
    #[inline]
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let first = self.slice(0, bytes);
        *self = self.slice(bytes, self.bytes - bytes);
        first
    }

    /// Copies the bytes to the start of `out`.
    ///
    /// # Panics
    /// When `out` is shorter.
    #[inline]
    pub fn copy_to(self, out: &mut [u8]) {
        // SAFETY: the source is readable and is not `out`, as `new` demands. It is read through a
        // pointer, so a write from another process can only tear the copy.
        unsafe { copy(out[..self.bytes].as_mut_ptr(), self.start, self.bytes) };
        // Or else the compiler may serve a later read of `out` from the source, which can differ.
        compiler_fence(Ordering::SeqCst);
    }

    /// Copies the bytes to the end of `out`.
    #[inline]
    pub fn append_to(self, out: &mut BytesMut) {
        out.reserve(self.bytes);
        // SAFETY: as in `copy_to`. The copy initialises the spare capacity that was just reserved.
        unsafe {
            copy(out.spare_capacity_mut().as_mut_ptr().cast(), self.start, self.bytes);
            out.set_len(out.len() + self.bytes);
        }
        compiler_fence(Ordering::SeqCst);
    }
}

impl<'a> From<&'a [u8]> for VolatileSlice<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: a shared slice is readable, and excludes mutable references, while it lives.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
    }
}
