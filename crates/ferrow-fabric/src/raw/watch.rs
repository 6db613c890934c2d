//! A descriptor's place in an epoll set.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::{io, ptr};

use ferrow_os::Process;
use nix::libc;
use nix::sys::epoll::{Epoll, EpollEvent};

/// Dropping it takes the descriptor out. Closing that would not: a child may have inherited it.
pub(crate) struct Watch {
    epoll: Arc<Epoll>,
    descriptor: RawFd,
    process: Process,
}

impl Watch {
    pub(crate) fn new(
        epoll: &Arc<Epoll>,
        descriptor: BorrowedFd<'_>,
        event: EpollEvent,
    ) -> io::Result<Self> {
        epoll.add(descriptor, event)?;
        Ok(Self {
            epoll: epoll.clone(),
            descriptor: descriptor.as_raw_fd(),
            process: Process::current(),
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child has its parent's set.
        if self.process.is_current() {
            let epoll = self.epoll.0.as_raw_fd();
            // SAFETY: the call touches no memory, and changes nothing but that set.
            unsafe {
                libc::epoll_ctl(epoll, libc::EPOLL_CTL_DEL, self.descriptor, ptr::null_mut())
            };
        }
    }
}
