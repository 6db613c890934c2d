//! What each thread is to the recorders.
//!
//! Hooks ask from inside allocators and signal handlers. A `thread_local!` in a library that was
//! loaded with `dlopen` calls `malloc` when it is first read, so the role is under a POSIX key.

use std::io;
use std::ptr;
use std::sync::OnceLock;

use nix::libc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It does nothing for a row.
    Unrelated,
    Computing,
    /// It was started by a thread that computed.
    Helper,
    /// It is inside a hook, forks, or imports a library.
    Paused,
}

static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

impl Role {
    /// Until this has succeeded, every thread stays unrelated.
    pub(super) fn prepare() -> io::Result<()> {
        let mut key = 0;
        // SAFETY: `key` is there to be written.
        match unsafe { libc::pthread_key_create(&raw mut key, None) } {
            0 => _ = KEY.set(key),
            error => return Err(io::Error::from_raw_os_error(error)),
        }
        Ok(())
    }

    pub(super) fn current() -> Self {
        // SAFETY: the key is never deleted.
        let index = KEY.get().map_or(0, |&key| unsafe { libc::pthread_getspecific(key) }.addr());
        [Self::Unrelated, Self::Computing, Self::Helper, Self::Paused][index]
    }

    /// Gives this thread the role, and returns the one that it had.
    pub(super) fn enter(self) -> Self {
        let former = Self::current();
        if let Some(&key) = KEY.get() {
            // SAFETY: the key is never deleted, and nothing follows the pointer.
            unsafe { libc::pthread_setspecific(key, ptr::without_provenance(self as usize)) };
        }
        former
    }
}
