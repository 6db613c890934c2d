//! The medium: a pair of channels, and a bell that tells the other side to look.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use ferrow_core::Message;

pub(crate) enum Packet {
    Accept,
    Reject(String),
    Message(Message),
    /// Answers the oldest message that has no answer yet.
    Acknowledge,
    Pause(bool),
    /// No more messages follow.
    Close,
    /// Nothing at all follows.
    Gone,
}

/// What a transport sleeps on, since a channel has no descriptor.
#[derive(Clone)]
pub(crate) struct Bell(Arc<(UnixDatagram, UnixDatagram)>);

impl Bell {
    pub(crate) fn new() -> io::Result<Self> {
        let (ringer, listener) = UnixDatagram::pair()?;
        ringer.set_nonblocking(true)?;
        listener.set_nonblocking(true)?;
        Ok(Self(Arc::new((ringer, listener))))
    }

    pub(crate) fn ring(&self) {
        // A full socket is ringing already.
        _ = self.0.0.send(&[0]);
    }

    pub(crate) fn silence(&self) {
        while self.0.1.recv(&mut [0]).is_ok() {}
    }

    /// It also tells one transport from another.
    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.1.as_raw_fd()
    }
}

/// One end of a connection.
pub(crate) struct Line {
    output: Sender<Packet>,
    input: Receiver<Packet>,
    far_bell: Bell,
}

impl Line {
    /// The caller's end, and the listener's.
    pub(crate) fn pair(caller: &Bell, listener: &Bell) -> (Self, Self) {
        let (there, back) = (channel(), channel());
        let near = Self { output: there.0, input: back.1, far_bell: listener.clone() };
        (near, Self { output: back.0, input: there.1, far_bell: caller.clone() })
    }

    /// A line that leads back to itself.
    pub(crate) fn looped(bell: &Bell) -> Self {
        let (output, input) = channel();
        Self { output, input, far_bell: bell.clone() }
    }

    pub(crate) fn leads_to(&self, bell: &Bell) -> bool {
        self.far_bell.descriptor() == bell.descriptor()
    }

    pub(crate) fn send(&self, packet: Packet) {
        // If the other end has been dropped, its `Gone` is on the way.
        _ = self.output.send(packet);
        self.far_bell.ring();
    }

    pub(crate) fn receive(&self) -> Option<Packet> {
        self.input.try_recv().ok()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.send(Packet::Gone);
    }
}
