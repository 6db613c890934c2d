//! The medium: a pair of channels, and a notifier that tells the other side to look.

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
pub(crate) struct Notifier(Arc<(UnixDatagram, UnixDatagram)>);

impl Notifier {
    pub(crate) fn new() -> io::Result<Self> {
        let (sender, listener) = UnixDatagram::pair()?;
        sender.set_nonblocking(true)?;
        listener.set_nonblocking(true)?;
        Ok(Self(Arc::new((sender, listener))))
    }

    pub(crate) fn notify(&self) {
        // A full socket is ringing already.
        _ = self.0.0.send(&[0]);
    }

    pub(crate) fn clear(&self) {
        while self.0.1.recv(&mut [0]).is_ok() {}
    }

    /// It also tells one transport from another.
    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.1.as_raw_fd()
    }
}

/// One end of a connection.
pub(crate) struct Duplex {
    output: Sender<Packet>,
    input: Receiver<Packet>,
    far_notifier: Notifier,
}

impl Duplex {
    /// The caller's end, and the listener's.
    pub(crate) fn pair(caller: &Notifier, listener: &Notifier) -> (Self, Self) {
        let (there, back) = (channel(), channel());
        let near = Self { output: there.0, input: back.1, far_notifier: listener.clone() };
        (near, Self { output: back.0, input: there.1, far_notifier: caller.clone() })
    }

    /// A duplex that leads back to itself.
    pub(crate) fn looped(notifier: &Notifier) -> Self {
        let (output, input) = channel();
        Self { output, input, far_notifier: notifier.clone() }
    }

    pub(crate) fn leads_to(&self, notifier: &Notifier) -> bool {
        self.far_notifier.descriptor() == notifier.descriptor()
    }

    pub(crate) fn send(&self, packet: Packet) {
        // If the other end has been dropped, its `Gone` is on the way.
        _ = self.output.send(packet);
        self.far_notifier.notify();
    }

    pub(crate) fn receive(&self) -> Option<Packet> {
        self.input.try_recv().ok()
    }
}

impl Drop for Duplex {
    fn drop(&mut self) {
        self.send(Packet::Gone);
    }
}
