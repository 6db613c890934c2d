//! Bytes of a segment, mapped again so that writing them changes only a private copy.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::stat::fstat;

use crate::mapping::page_bytes;

/// A quarter of the mappings that the kernel allows a process by default.
static MAPPINGS: AtomicUsize = AtomicUsize::new(16 << 10);
/// How many more segments may keep their descriptor for the next mapping.
static DESCRIPTORS: AtomicUsize = AtomicUsize::new(64);

/// One of a process's limited number of something.
#[derive(Debug)]
struct Permit(&'static AtomicUsize);

impl Permit {
    fn take(left: &'static AtomicUsize) -> Option<Self> {
        left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).ok().map(|_| Self(left))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// The file behind a segment, whose descriptor a reader has only if it needs it.
#[derive(Debug)]
pub(crate) struct SegmentFile {
    identity: Option<(u64, u64)>,
    kept: OnceLock<(OwnedFd, Permit)>,
}

impl SegmentFile {
    pub(crate) fn of(descriptor: BorrowedFd<'_>) -> Self {
        Self { identity: identity(descriptor), kept: OnceLock::new() }
    }

    /// The caller vouches that the range is published, so that nobody else changes it.
    pub(crate) fn map(
        &self,
        offset: usize,
        bytes: usize,
        descriptor: impl FnOnce() -> Option<OwnedFd>,
    ) -> Option<PrivateBytes> {
        let permit = Permit::take(&MAPPINGS)?;
        if let Some((file, _)) = self.kept.get() {
            return PrivateBytes::map(file, offset, bytes, permit);
        }
        let is_this_file = |file: &OwnedFd| identity(file.as_fd()) == self.identity;
        let file = descriptor().filter(|it| self.identity.is_some() && is_this_file(it))?;
        let mapped = PrivateBytes::map(&file, offset, bytes, permit);
        Permit::take(&DESCRIPTORS).map(|permit| self.kept.set((file, permit)));
        mapped
    }
}

fn identity(file: BorrowedFd<'_>) -> Option<(u64, u64)> {
    fstat(file).ok().map(|file| (file.st_dev, file.st_ino))
}

/// Bytes of a [`Segment`](crate::Segment) that share its pages until they are written.
#[derive(Debug)]
pub struct PrivateBytes {
    pages: NonNull<c_void>,
    start: usize,
    end: usize,
    _permit: Permit,
}

// SAFETY: it owns its pages, as a `Box` does.
unsafe impl Send for PrivateBytes {}
// SAFETY: as above.
unsafe impl Sync for PrivateBytes {}

impl PrivateBytes {
    fn map(file: &OwnedFd, offset: usize, bytes: usize, _permit: Permit) -> Option<Self> {
        let start = offset % page_bytes();
        let length = NonZeroUsize::new(start + bytes)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let pages = unsafe { mmap(None, length, access, flags, file, (offset - start) as i64) };
        Some(Self { pages: pages.ok()?, start, end: length.get(), _permit })
    }
}

impl AsRef<[u8]> for PrivateBytes {
    fn as_ref(&self) -> &[u8] {
        let first = self.pages.as_ptr().cast::<u8>().wrapping_add(self.start);
        // SAFETY: the range is mapped from a file that cannot shrink, and it is published there.
        unsafe { std::slice::from_raw_parts(first, self.end - self.start) }
    }
}

impl Drop for PrivateBytes {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` made, and every view of it borrowed `self`.
        _ = unsafe { munmap(self.pages, self.end) };
    }
}
