//! A sealed memfd, mapped so that huge pages can back it.

use std::ffi::{CStr, c_void};
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ferrow_core::support::copy_step;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use nix::sys::stat::fstat;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::unistd::{SysconfVar, ftruncate, sysconf};

/// The size of the huge pages that this crate asks for.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Every file starts with a header of this size, whose first word is its format's signature.
pub(crate) const HEADER_BYTES: usize = 64;

/// From `asm-generic/mman-common.h`. The libc crate has it for glibc only.
const MADV_COLLAPSE: libc::c_int = 25;

/// The size of an ordinary page.
pub fn page_bytes() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |bytes| bytes as usize)
}

/// What a file holds.
pub(crate) struct Format {
    /// Shown in `/proc/PID/maps`.
    pub(crate) name: &'static CStr,
    /// A version of two bytes, then six letters.
    pub(crate) signature: [u8; 8],
    pub(crate) writers: Writers,
}

/// Who can write a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writers {
    Creator,
    Both,
}

impl Format {
    fn seals(&self) -> SealFlag {
        let mut seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        seals.set(SealFlag::F_SEAL_FUTURE_WRITE, self.writers == Writers::Creator);
        seals
    }
}

/// The whole of a file that cannot shrink, and so stays valid until this is dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    /// The address space that is held, with room to align `base`.
    reservation: NonNull<c_void>,
    base: *mut u8,
    bytes: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread. It is reached through atomics, or
// through raw pointers whose users give their own reasons.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Makes a file of zeros, maps it for writing, and seals it as its format says.
    pub(crate) fn create(format: &Format, bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create(format.name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        ftruncate(&file, bytes.try_into().map_err(|_| Errno::EFBIG)?)?;
        let mapping = Self::map(file.as_fd(), bytes, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(format.seals()))?;
        mapping.commit(0..HEADER_BYTES)?;
        mapping.words()[0].store(u64::from_le_bytes(format.signature), Relaxed);
        Ok((mapping, file))
    }

    /// Maps a file that `create` made.
    pub(crate) fn open(format: &Format, file: BorrowedFd<'_>) -> io::Result<Self> {
        let seals = fcntl(file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
        if !seals.is_ok_and(|seals| seals.contains(format.seals())) {
            return Err(invalid("the descriptor is not of sealed shared memory"));
        }
        // Reading a hugetlbfs file raises SIGBUS when its pool of pages is empty.
        if fstatfs(file)?.filesystem_type() != TMPFS_MAGIC {
            return Err(invalid("the shared memory is not of ordinary pages"));
        }
        let mut access = ProtFlags::PROT_READ;
        access.set(ProtFlags::PROT_WRITE, format.writers == Writers::Both);
        let mapping = Self::map(file, fstat(file)?.st_size as usize, access)?;
        if mapping.words()[0].load(Relaxed) != u64::from_le_bytes(format.signature) {
            return Err(invalid("the shared memory has another format, or another version of it"));
        }
        Ok(mapping)
    }

    fn map(file: BorrowedFd<'_>, bytes: usize, access: ProtFlags) -> io::Result<Self> {
        let length = NonZeroUsize::new(bytes)
            .filter(|_| bytes >= HEADER_BYTES)
            .ok_or_else(|| invalid("the shared memory is shorter than its header"))?;
        // A huge page is mapped whole only at an address that is aligned like its offset.
        let padded = length.saturating_add(HUGE_PAGE_BYTES);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let reservation =
            unsafe { mmap_anonymous(None, padded, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) }?;
        let base = reservation.as_ptr().map_addr(|at| at.next_multiple_of(HUGE_PAGE_BYTES)).cast();
        let mapping = Self { reservation, base, bytes };
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: this replaces a part of the reservation above, which nothing else knows.
        unsafe { mmap(NonZeroUsize::new(base.addr()), length, access, flags, file, 0) }?;
        Ok(mapping)
    }

    #[inline]
    pub(crate) fn base(&self) -> *mut u8 {
        self.base
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The file as words. On read-only pages the only sound access is a relaxed load.
    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the range is mapped and aligned, and any bits are a valid atomic.
        unsafe { std::slice::from_raw_parts(self.base.cast(), self.bytes / size_of::<u64>()) }
    }

    /// Backs `range` of a writable mapping with memory, so that a shortage is an error now and
    /// not a signal later. Each huge page that it completes is asked for as one.
    pub(crate) fn commit(&self, range: Range<usize>) -> io::Result<()> {
        let (start, end) = (range.start - range.start % page_bytes(), range.end.min(self.bytes));
        let mut huge = start - start % HUGE_PAGE_BYTES;
        while huge + HUGE_PAGE_BYTES <= end {
            // Distributions turn huge pages off for shared memory, but a collapse overrides that.
            // It needs one page to start from. If it fails, ordinary pages serve as well.
            self.populate(huge..huge + 1)?;
            _ = self.advise(huge..huge + HUGE_PAGE_BYTES, MADV_COLLAPSE);
            huge += HUGE_PAGE_BYTES;
        }
        self.populate(start..end.max(start))
    }

    fn populate(&self, range: Range<usize>) -> io::Result<()> {
        match self.advise(range, libc::MADV_POPULATE_WRITE) {
            // Before Linux 5.14 the advice is unknown, and pages come as they are written.
            Ok(()) | Err(Errno::EINVAL) => Ok(()),
            // This stands for the SIGBUS that a write would have got.
            Err(Errno::EFAULT) => Err(Errno::ENOMEM.into()),
            Err(error) => Err(error.into()),
        }
    }

    fn advise(&self, range: Range<usize>, advice: libc::c_int) -> nix::Result<()> {
        let start = self.base.wrapping_add(range.start).cast();
        // SAFETY: neither advice that is given here changes what the memory holds.
        Errno::result(unsafe { libc::madvise(start, range.len(), advice) }).map(drop)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` reserved, and every view of it borrowed `self`.
        _ = unsafe { munmap(self.reservation, self.bytes + HUGE_PAGE_BYTES) };
    }
}

/// Copies to or from a mapping, which no reference may cover while a peer can write it.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
    #[cold]
    unsafe fn in_steps(to: *mut u8, from: *const u8, bytes: usize, step: usize) {
        for done in (0..bytes).step_by(step) {
            let step = step.min(bytes - done);
            // SAFETY: the step lies within the `bytes` that the caller vouches for.
            unsafe { to.add(done).copy_from_nonoverlapping(from.add(done), step) };
        }
    }
    // SAFETY: as the caller vouches.
    unsafe {
        match copy_step(to, from, bytes) {
            None => to.copy_from_nonoverlapping(from, bytes),
            Some(step) => in_steps(to, from, bytes, step),
        }
    }
}

#[cold]
pub(crate) fn invalid(problem: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
