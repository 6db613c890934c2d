use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Instant;

use nix::errno::Errno;
use nix::libc;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::time::TimeSpec;

/// An eventfd that wakes a sleeping thread. A notification is kept until a wait takes it.
#[derive(Debug)]
pub struct Notifier(EventFd);

impl Notifier {
    /// One with no notification pending.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new() -> io::Result<Self> {
        Ok(Self(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?))
    }

    /// Ends the current wait, or else the next one.
    /// Old name.
    pub fn ring(&self) {
        self.notify()
    }

    /// Ends the current wait, or else the next one.
    pub fn notify(&self) {
        // This fails only when the counter is full, and then a notification is already pending.
        _ = self.0.write(1);
    }

    /// Sleeps until notified, or until `descriptor` is readable, `deadline` passes or a signal is
    /// handled. Returns whether it was notified.
    ///
    /// # Errors
    /// When the kernel is out of memory.
    pub fn wait(&self, descriptor: Option<RawFd>, deadline: Option<Instant>) -> io::Result<bool> {
        // poll(2) skips a negative descriptor.
        let [notified, _] =
            wait_readable([self.0.as_raw_fd(), descriptor.unwrap_or(-1)], deadline)?;
        Ok(notified && self.0.read().is_ok())
    }
}

impl AsFd for Notifier {
    /// Readable from a notification until the wait that takes it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until one of `descriptors` is readable, `deadline` passes or a signal is handled.
/// Returns whether each is readable.
///
/// # Errors
/// When the kernel is out of memory.
pub fn wait_readable<const N: usize>(
    descriptors: [RawFd; N],
    deadline: Option<Instant>,
) -> io::Result<[bool; N]> {
    let mut entries = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let timeout = deadline.map(|at| TimeSpec::from(at.saturating_duration_since(Instant::now())));
    let timeout = timeout.as_ref().map_or(std::ptr::null(), |timeout| timeout.as_ref());
    // SAFETY: `entries` holds `N` records, and `timeout` is null or outlives the call. A stale
    // descriptor is only reported in `revents`.
    let result = unsafe { libc::ppoll(entries.as_mut_ptr(), N as _, timeout, std::ptr::null()) };
    match Errno::result(result) {
        Ok(_) | Err(Errno::EINTR) => Ok(entries.map(|entry| entry.revents != 0)),
        Err(error) => Err(error.into()),
    }
}
