use std::io;
use std::os::fd::{AsRawFd, RawFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};

/// One descriptor that is readable whenever any of several is.
#[derive(Debug)]
pub struct WaitSet(Epoll);

/// When a [`WaitSet`] reports a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// For as long as it is readable.
    Readable,
    /// Once each time that it becomes readable or writable.
    Changes,
}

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
        self.watch(descriptor, 0, Interest::Readable)
    }

    /// Adds `descriptor`, which [`ready`](Self::ready) will report as `token`.
    ///
    /// # Errors
    /// As epoll_ctl(2).
    pub fn watch(&self, descriptor: RawFd, token: u64, interest: Interest) -> io::Result<()> {
        let events = match interest {
            Interest::Readable => libc::EPOLLIN,
            Interest::Changes => libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLET,
        };
        self.control(libc::EPOLL_CTL_ADD, descriptor, events, token)
    }

    /// Takes `descriptor` out, if it is in.
    pub fn remove(&self, descriptor: RawFd) {
        _ = self.control(libc::EPOLL_CTL_DEL, descriptor, 0, 0);
    }

    fn control(&self, action: i32, descriptor: RawFd, events: i32, token: u64) -> io::Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: token };
        // SAFETY: `event` outlives the call, and a stale descriptor is only an error.
        Errno::result(unsafe {
            libc::epoll_ctl(self.as_raw_fd(), action, descriptor, &mut event)
        })?;
        Ok(())
    }

    /// Appends the tokens of some descriptors that are ready. Returns whether that was all.
    ///
    /// # Errors
    /// As epoll_wait(2).
    pub fn ready(&self, tokens: &mut Vec<u64>) -> io::Result<bool> {
        let mut events = [EpollEvent::empty(); 64];
        let count = match self.0.wait(&mut events, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => return Ok(false),
            count => count?,
        };
        tokens.extend(events[..count].iter().map(EpollEvent::data));
        Ok(count < events.len())
    }
}

impl AsRawFd for WaitSet {
    fn as_raw_fd(&self) -> RawFd {
        self.0.0.as_raw_fd()
    }
}
