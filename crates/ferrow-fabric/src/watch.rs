//! The one descriptor behind which all of a reactor's wait.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slotmap::{Key, KeyData};

use crate::raw::Watch;

slotmap::new_key_type! {
    /// Names a listener, a dial or a channel.
    pub(crate) struct EntryId;
    pub(crate) struct GroupId;
}

/// What a descriptor signals.
#[derive(Clone, Copy)]
pub(crate) enum Signal {
    Notifier,
    /// Only each change is signalled, since a socket that has ended stays readable.
    Socket(EntryId),
    Completions(GroupId),
    /// One of the group's event queues.
    Events(GroupId),
}

/// No index of a slot reaches these bits, and no id is zero.
const COMPLETIONS: u64 = 1 << 31;
const EVENTS: u64 = 1 << 30;

#[derive(Clone)]
pub(crate) struct Watcher(Arc<Epoll>);

impl Watcher {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.into()))
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.0.as_raw_fd()
    }

    /// The result must be dropped before `descriptor` is closed.
    pub(crate) fn watch(&self, descriptor: BorrowedFd<'_>, signal: Signal) -> io::Result<Watch> {
        let (flags, token) = match signal {
            Signal::Notifier => (EpollFlags::empty(), 0),
            Signal::Socket(id) => (EpollFlags::EPOLLOUT | EpollFlags::EPOLLET, id.data().as_ffi()),
            Signal::Completions(id) => (EpollFlags::empty(), id.data().as_ffi() | COMPLETIONS),
            Signal::Events(id) => (EpollFlags::empty(), id.data().as_ffi() | EVENTS),
        };
        Watch::new(&self.0, descriptor, EpollEvent::new(EpollFlags::EPOLLIN | flags, token))
    }

    /// Appends some of what is signalled. Returns whether that was all.
    pub(crate) fn collect(&self, signals: &mut Vec<Signal>) -> io::Result<bool> {
        let mut events = [EpollEvent::empty(); 64];
        let count = match self.0.wait(&mut events, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => return Ok(false),
            count => count?,
        };
        signals.extend(events[..count].iter().map(|event| {
            let id = KeyData::from_ffi(event.data() & !(COMPLETIONS | EVENTS));
            match event.data() {
                0 => Signal::Notifier,
                token if token & COMPLETIONS != 0 => Signal::Completions(id.into()),
                token if token & EVENTS != 0 => Signal::Events(id.into()),
                _ => Signal::Socket(id.into()),
            }
        }));
        Ok(count < events.len())
    }
}
