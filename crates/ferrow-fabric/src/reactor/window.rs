//! Flow control for a reactor that has no link on top. Its receipts count messages.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ferrow_os::Notifier;
use ferrow_wire::Receipt;

use crate::channel::Channel;

/// The most messages that a peer may have sent, and that have not been let go.
const MESSAGES: u64 = 16;

#[derive(Default)]
pub(super) struct Window {
    sent: u64,
    /// How many of them the peer has let go.
    credit: u64,
    is_full: bool,
    /// How many messages have been handed out here, and how many the peer knows to be let go.
    delivered: u64,
    shown: u64,
    /// How many of them are kept.
    kept: Arc<AtomicU64>,
}

/// A message that counts against its channel's window until it is dropped.
pub(super) struct Kept {
    message: Vec<u8>,
    count: Arc<AtomicU64>,
    notifier: Arc<Notifier>,
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        &self.message
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Relaxed);
        self.notifier.notify();
    }
}

impl Window {
    pub(super) fn send(
        &mut self,
        channel: &mut Channel,
        send: impl FnOnce(&mut Channel) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.sent.saturating_sub(self.credit) >= MESSAGES && channel.is_usable() {
            self.is_full = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        send(channel).inspect(|()| self.sent += 1)
    }

    pub(super) fn count_delivery(&mut self) {
        self.delivered += 1;
    }

    pub(super) fn keep(&self, message: &[u8], notifier: &Arc<Notifier>) -> Kept {
        self.kept.fetch_add(1, Relaxed);
        Kept { message: message.into(), count: self.kept.clone(), notifier: notifier.clone() }
    }

    pub(super) fn has_unshown(&self) -> bool {
        self.delivered > self.shown
    }

    /// Swaps receipts with the peer. Returns whether a send that found the window full may be
    /// tried again.
    pub(super) fn settle(&mut self, channel: &mut Channel) -> bool {
        let released = self.delivered - self.kept.load(Relaxed);
        let is_due = released >= self.shown + MESSAGES / 2
            || released > self.shown && self.delivered >= self.shown + MESSAGES;
        channel.acknowledge(Receipt { acknowledged: self.delivered, credit: released }, is_due);
        if is_due {
            self.shown = released;
        }
        self.credit = channel.receipt().credit;
        self.sent.saturating_sub(self.credit) < MESSAGES && std::mem::take(&mut self.is_full)
    }
}
