//! The buffers that a queue sends from and receives into.

use std::ffi::c_void;
use std::{io, ptr};

use libfabric_sys::iovec;
use memmap2::{MmapMut, MmapRaw};

use super::domain::Registration;

const SLAB_BUFFERS: usize = 16;
/// Buffers start in different sets of the processor's cache.
const GAP_BYTES: usize = 192;

/// The right to use one buffer. There is one such value for each.
#[derive(Debug)]
pub(super) struct Buffer(usize);

/// Memory that the provider reads and writes, and so is reached only through raw pointers. A page
/// costs nothing until it is touched or pinned.
struct Slab {
    registration: Option<Registration>,
    memory: MmapRaw,
}

pub(super) struct Buffers {
    /// The size of each.
    pub(super) bytes: usize,
    slabs: Vec<Slab>,
    /// The last is the likeliest to be in the processor's cache.
    free: Vec<Buffer>,
}

impl Buffers {
    pub(super) fn new(bytes: usize) -> Self {
        Self { bytes, slabs: Vec::new(), free: Vec::new() }
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<Buffer> {
        self.free.pop()
    }

    #[inline]
    pub(super) fn give_back(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    /// Adds buffers, and takes one. Their memory lasts as long as `self`.
    pub(super) fn grow(
        &mut self,
        register: impl FnOnce(iovec) -> io::Result<Option<Registration>>,
    ) -> io::Result<Buffer> {
        let memory = MmapRaw::from(MmapMut::map_anon(SLAB_BUFFERS * (self.bytes + GAP_BYTES))?);
        let whole = iovec { iov_base: memory.as_mut_ptr().cast(), iov_len: memory.len() };
        let first = self.slabs.len() * SLAB_BUFFERS;
        self.slabs.push(Slab { registration: register(whole)?, memory });
        self.free.extend((first + 1..first + SLAB_BUFFERS).rev().map(Buffer));
        Ok(Buffer(first))
    }

    #[inline]
    pub(super) fn start(&self, Buffer(index): &Buffer) -> *mut u8 {
        let offset = index % SLAB_BUFFERS * (self.bytes + GAP_BYTES);
        self.slabs[index / SLAB_BUFFERS].memory.as_mut_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(super) fn descriptor(&self, Buffer(index): &Buffer) -> *mut c_void {
        let registration = self.slabs[index / SLAB_BUFFERS].registration.as_ref();
        registration.map_or(ptr::null_mut(), Registration::descriptor)
    }

    pub(super) fn unregister(&mut self) {
        self.slabs.iter_mut().for_each(|slab| slab.registration = None);
    }
}
