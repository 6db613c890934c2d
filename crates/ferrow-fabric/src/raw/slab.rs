//! An endpoint's buffers, and the contexts of its operations.

use std::ffi::c_void;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use ferrow_os::Notifier;
use libfabric_sys::{fi_context2, iovec};
use memmap2::{MmapMut, MmapRaw};

/// Operations are numbered: first the receives, then the sends, then the RMA transfers. The first
/// two kinds have a buffer of their number.
pub(crate) const RECEIVES: usize = 17;
pub(super) const SENDS: usize = 8;
pub(super) const OPERATIONS: usize = RECEIVES + SENDS + 16;

/// A link writes once it has a little over 64 KiB.
pub(crate) const BUFFER_BYTES: usize = 80 << 10;
/// Buffers start in different sets of the processor's cache.
const STRIDE: usize = BUFFER_BYTES + 192;
const CONTEXT_BYTES: usize = size_of::<fi_context2>();
const FIRST_BUFFER: usize = OPERATIONS * CONTEXT_BYTES;

/// Memory that the provider reads and writes, and so is reached only through raw pointers. A page
/// costs nothing until it is touched or pinned.
pub(super) struct Slab {
    memory: MmapRaw,
    /// A bit for each kept receive buffer that has been released since the last look.
    pub(super) released: AtomicU32,
    pub(super) notifier: Arc<Notifier>,
}

impl Slab {
    pub(super) fn new(notifier: Arc<Notifier>) -> io::Result<Arc<Self>> {
        let memory = MmapMut::map_anon(FIRST_BUFFER + (RECEIVES + SENDS) * STRIDE)?.into();
        Ok(Arc::new(Self { memory, released: AtomicU32::new(0), notifier }))
    }

    pub(super) fn whole(&self) -> iovec {
        iovec { iov_base: self.memory.as_mut_ptr().cast(), iov_len: self.memory.len() }
    }

    /// The start of [`BUFFER_BYTES`] that belong to `operation`.
    #[inline]
    pub(super) fn buffer(&self, operation: usize) -> *mut u8 {
        assert!(operation < RECEIVES + SENDS);
        self.memory.as_mut_ptr().wrapping_add(FIRST_BUFFER + operation * STRIDE)
    }

    /// The room that `FI_CONTEXT2` lets the provider use until `operation` completes.
    #[inline]
    pub(super) fn context(&self, operation: usize) -> *mut c_void {
        assert!(operation < OPERATIONS);
        self.memory.as_mut_ptr().wrapping_add(operation * CONTEXT_BYTES).cast()
    }

    /// The operation that has `context`. For any other pointer the number is out of range.
    #[inline]
    pub(super) fn operation(&self, context: *mut c_void) -> usize {
        context.addr().wrapping_sub(self.memory.as_ptr().addr()) / CONTEXT_BYTES
    }
}
