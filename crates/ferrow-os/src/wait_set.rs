use std::io;
use std::os::fd::{AsRawFd, RawFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::epoll::{Epoll, EpollCreateFlags};

/// One descriptor that is readable whenever any of several is.
#[derive(Debug)]
pub struct WaitSet(Epoll);

impl WaitSet {
    /// An empty set.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    /// Adds `descriptor`, until it is closed.
    ///
    /// # Errors
    /// As epoll_ctl(2).
    pub fn add(&self, descriptor: RawFd) -> io::Result<()> {
        let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
        // SAFETY: `event` outlives the call, and a stale descriptor is only an error.
        Errno::result(unsafe {
            libc::epoll_ctl(self.as_raw_fd(), libc::EPOLL_CTL_ADD, descriptor, &mut event)
        })?;
        Ok(())
    }
}

impl AsRawFd for WaitSet {
    fn as_raw_fd(&self) -> RawFd {
        self.0.0.as_raw_fd()
    }
}
