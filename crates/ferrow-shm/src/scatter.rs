//! Reading many small pieces of a file without a system call for each.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::libc::{iovec, writev};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use nix::unistd::{pipe2, read};

/// Linux's `IOV_MAX`.
const MAX_PIECES: usize = 1024;

/// A file whose mapping only the kernel ever reads. So a failing disk, or a file that is cut short,
/// makes a short read and no signal.
#[derive(Debug)]
pub struct ScatterReader {
    pages: NonNull<c_void>,
    bytes: usize,
}

// SAFETY: the address is only ever given to the kernel.
unsafe impl Send for ScatterReader {}
// SAFETY: as above.
unsafe impl Sync for ScatterReader {}

impl ScatterReader {
    /// For `file` as long as it is now. It may then be closed.
    ///
    /// # Errors
    /// When it is empty or cannot be mapped.
    pub fn new(file: &File) -> io::Result<Self> {
        let bytes = file.metadata()?.len() as usize;
        let length = NonZeroUsize::new(bytes).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let pages =
            unsafe { mmap(None, length, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, file, 0) }?;
        // SAFETY: the advice changes nothing that the memory holds.
        _ = unsafe { madvise(pages, bytes, MmapAdvise::MADV_RANDOM) };
        Ok(Self { pages, bytes })
    }

    /// Puts the `piece_bytes` at each offset into `out`, end to end, and returns how many pieces it
    /// has read. They pass through a pipe, which is worth it from a dozen on.
    ///
    /// # Errors
    /// When the first cannot be read, or descriptors have run out.
    pub fn read(
        &self,
        offsets: impl Iterator<Item = usize>,
        piece_bytes: usize,
        out: &mut [u8],
    ) -> io::Result<usize> {
        let inside = offsets.take_while(|at| at.saturating_add(piece_bytes) <= self.bytes);
        let piece = |at| iovec {
            iov_base: self.pages.as_ptr().wrapping_byte_add(at),
            iov_len: piece_bytes,
        };
        let pieces = Vec::from_iter(inside.take(MAX_PIECES).map(piece));
        let (reader, writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // SAFETY: the kernel only reads the pieces, and reports one that it cannot.
        Errno::result(unsafe { writev(writer.as_raw_fd(), pieces.as_ptr(), pieces.len() as i32) })?;
        Ok(read(reader, out)?.checked_div(piece_bytes).unwrap_or(0))
    }
}

impl Drop for ScatterReader {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped.
        _ = unsafe { munmap(self.pages, self.bytes) };
    }
}
