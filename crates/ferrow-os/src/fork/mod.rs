//! Noticing a fork, and keeping the child's hands off the parent's sockets.

mod delay;

use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use nix::libc;

pub use self::delay::ForkDelay;
use self::delay::{before_fork, forget_other_threads, resume_parent};

/// Linux's default ceiling on descriptors. One above it stays open in a child.
const TRACKED_DESCRIPTORS: usize = 1 << 20;

static FORKS: AtomicU64 = AtomicU64::new(0);
/// How many forks this process and its ancestors have begun.
static FORKS_BEGUN: AtomicU64 = AtomicU64::new(0);
/// One bit for each descriptor in a [`CloseOnFork`]. A fork handler may take no lock.
static MARKED: [AtomicU64; TRACKED_DESCRIPTORS / 64] =
    [const { AtomicU64::new(0) }; TRACKED_DESCRIPTORS / 64];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// The process that something was made in. Checking it costs one load and no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        watch_forks();
        Self(FORKS.load(Relaxed))
    }

    /// False in a child that was forked after this value was made.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A moment in a process's life. A child that is forked later has a copy of all that existed then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForkWatch(u64);

impl ForkWatch {
    /// The present moment.
    pub fn start() -> Self {
        watch_forks();
        Self(FORKS_BEGUN.load(SeqCst))
    }

    /// Whether a fork has begun since. That holds in the parent and in the child.
    pub fn has_forked(self) -> bool {
        self.0 != FORKS_BEGUN.load(SeqCst)
    }
}

/// A descriptor that a forked child does not keep open.
///
/// Otherwise a worker that outlives its parent would hide the parent's death from its peers. In
/// the child the number stays valid, but refers to a file on which every operation fails.
#[derive(Debug)]
pub struct CloseOnFork<T: AsRawFd + Into<OwnedFd>>(T);

impl<T: AsRawFd + Into<OwnedFd>> CloseOnFork<T> {
    /// Wraps `owner`.
    pub fn new(owner: T) -> Self {
        watch_forks();
        let descriptor = owner.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(descriptor / 64) {
            WORDS_IN_USE.fetch_max(descriptor / 64 + 1, Relaxed);
            word.fetch_or(1 << (descriptor % 64), Relaxed);
        }
        Self(owner)
    }
}

impl<T: AsRawFd + Into<OwnedFd>> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        let descriptor = self.0.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(descriptor / 64) {
            word.fetch_and(!(1 << (descriptor % 64)), Relaxed);
        }
    }
}

impl<T: AsRawFd + Into<OwnedFd>> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

pub(crate) fn watch_forks() {
    // Not a `Once`: a fork during its first call would leave it locked in the child. Threads that
    // race here register the handlers twice, which does no harm.
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Relaxed) {
        // SAFETY: the handlers use only atomics, a plain thread-local and async-signal-safe calls.
        let failed =
            unsafe { libc::pthread_atfork(Some(begin_fork), Some(end_fork), Some(enter_child)) };
        WATCHING.store(failed == 0, Relaxed);
    }
}

extern "C" fn begin_fork() {
    FORKS_BEGUN.fetch_add(1, SeqCst);
    before_fork();
}

/// Counts again, for a watch that another thread started while the fork was under way.
extern "C" fn end_fork() {
    FORKS_BEGUN.fetch_add(1, SeqCst);
    resume_parent();
}

extern "C" fn enter_child() {
    FORKS.fetch_add(1, Relaxed);
    forget_other_threads();
    let mut inert = None;
    for (index, word) in MARKED.iter().take(WORDS_IN_USE.load(Relaxed)).enumerate() {
        let marks = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| marks >> bit & 1 == 1) {
            let descriptor = (index * 64 + bit) as libc::c_int;
            // SAFETY: the owner of a marked descriptor agreed to this, and the child has no other
            // thread. The number ends up open again, so it cannot come to name another's file.
            unsafe { make_inert(descriptor, &mut inert) };
        }
    }
}

/// Closes `descriptor` first, so that this works in a process that has none to spare.
unsafe fn make_inert(descriptor: libc::c_int, inert: &mut Option<libc::c_int>) {
    // SAFETY: as the caller says. `opened` is new, and nothing else knows it.
    unsafe {
        if let Some(inert) = *inert {
            libc::dup3(inert, descriptor, libc::O_CLOEXEC);
            return;
        }
        libc::close(descriptor);
        let opened = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
        if opened != descriptor {
            libc::dup3(opened, descriptor, libc::O_CLOEXEC);
            libc::close(opened);
        }
        *inert = Some(descriptor);
    }
}
