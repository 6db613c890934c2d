//! Work on another thread, which the process finishes before it exits.

use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Duration;
use std::{io, process, thread};

/// A process's id, above the number of its threads that `exit` waits for. A forked child has none.
static PENDING: AtomicU64 = AtomicU64::new(0);

/// Runs `work` on a new thread, for which `exit` and the end of `main` wait. So it must not be long.
///
/// # Errors
/// When no thread can be started.
pub fn finish_before_exit(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    static REGISTER: Once = Once::new();
    // SAFETY: the function takes nothing, and does not unwind.
    REGISTER.call_once(|| _ = unsafe { nix::libc::atexit(wait_for_pending) });
    let pending = Pending::new();
    let work = move || {
        let _pending = pending;
        work();
    };
    thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

struct Pending;

impl Pending {
    fn new() -> Self {
        let own = u64::from(process::id()) << 32;
        _ = PENDING.fetch_update(AcqRel, Acquire, |it| Some(own + own_count(it) + 1));
        Self
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        PENDING.fetch_sub(1, AcqRel);
    }
}

fn own_count(pending: u64) -> u64 {
    if pending >> 32 == u64::from(process::id()) { pending & u64::from(u32::MAX) } else { 0 }
}

extern "C" fn wait_for_pending() {
    while own_count(PENDING.load(Acquire)) > 0 {
        thread::sleep(Duration::from_millis(1));
    }
}
