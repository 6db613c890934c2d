use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::task::Wake;
use std::time::Instant;

use nix::errno::Errno;
use nix::libc;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::time::TimeSpec;

/// An eventfd that wakes a sleeping thread. A notification is kept until a wait takes it.
#[derive(Debug)]
pub struct Notifier {
    event: EventFd,
    /// Notifications that have begun and were not read yet, so that `clear` seldom needs the
    /// kernel.
    pending: AtomicIsize,
}

impl Notifier {
    /// One with no notification pending.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn new() -> io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { event, pending: AtomicIsize::new(0) })
    }

    /// Ends the current wait, or else the next one.
    pub fn notify(&self) {
        self.pending.fetch_add(1, SeqCst);
        // This fails only when the counter is full, and then a notification is already pending.
        _ = self.event.write(1);
    }

    /// Takes any pending notification without waiting. Returns whether there was one.
    pub fn clear(&self) -> bool {
        self.pending.load(SeqCst) != 0 && self.read()
    }

    fn read(&self) -> bool {
        self.event.read().map(|count| self.pending.fetch_sub(count as isize, SeqCst)).is_ok()
    }

    /// Sleeps until notified, or until `descriptor` is readable, `deadline` passes or a signal is
    /// handled. Returns whether it was notified.
    ///
    /// # Errors
    /// When the kernel is out of memory.
    pub fn wait(&self, descriptor: Option<RawFd>, deadline: Option<Instant>) -> io::Result<bool> {
        // poll(2) skips a negative descriptor.
        let [notified, _] =
            wait_readable([self.event.as_raw_fd(), descriptor.unwrap_or(-1)], deadline)?;
        Ok(notified && self.read())
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

impl AsFd for Notifier {
    /// Readable from a notification until the wait that takes it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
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
