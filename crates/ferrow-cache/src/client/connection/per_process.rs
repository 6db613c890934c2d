//! State that a forked child starts afresh.

use std::sync::OnceLock;

use ferrow_os::Process;

/// A forked child adds its own value behind its parent's, since a lock that another thread held at
/// the fork would never open.
pub(crate) struct PerProcess<T> {
    process: Process,
    value: T,
    child: OnceLock<Box<Self>>,
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self { process: Process::current(), value: T::default(), child: OnceLock::new() }
    }
}

impl<T: Default> PerProcess<T> {
    pub(crate) fn get(&self) -> &T {
        let mut link = self;
        while !link.process.is_current() {
            link = link.child.get_or_init(Box::default);
        }
        &link.value
    }
}
