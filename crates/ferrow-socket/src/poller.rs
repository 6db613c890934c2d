//! The one epoll descriptor, with streams as its tokens.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use ferrow_os::Notifier;
use ferrow_wire::StreamId;
use mio::unix::SourceFd;
use mio::{Events, Interest, Token};

/// The id under which the waker and a guest network signal. No stream has it.
pub(crate) const WAKE_UP: StreamId = StreamId(0);

pub(crate) struct Poller(mio::Poll);

impl Poller {
    /// A poller, and the means to wake it from another thread or process.
    pub(crate) fn new() -> io::Result<(Self, Arc<Notifier>)> {
        let (poller, waker) = (Self(mio::Poll::new()?), Notifier::new()?);
        poller.add(waker.as_fd().as_raw_fd(), WAKE_UP, Interest::READABLE)?;
        Ok((poller, waker.into()))
    }

    pub(crate) fn add(&self, socket: RawFd, id: StreamId, interest: Interest) -> io::Result<()> {
        self.0.registry().register(&mut SourceFd(&socket), Token(id.0 as usize), interest)
    }

    pub(crate) fn modify(&self, socket: RawFd, id: StreamId, interest: Interest) -> io::Result<()> {
        self.0.registry().reregister(&mut SourceFd(&socket), Token(id.0 as usize), interest)
    }

    pub(crate) fn remove(&self, socket: RawFd) -> io::Result<()> {
        self.0.registry().deregister(&mut SourceFd(&socket))
    }

    /// Fills `edges` with what is ready now.
    pub(crate) fn poll(&mut self, edges: &mut Events) -> io::Result<()> {
        self.0.poll(edges, Some(Duration::ZERO))
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
