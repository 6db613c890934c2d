//! Taking messages out of their mailboxes, which makes room for more.

use ferrow_core::{ConnectionId, Message};

use super::state::State;

impl State {
    /// The connection's next message.
    #[inline]
    pub(super) fn take_message(&mut self, id: ConnectionId) -> Option<Message> {
        let mailbox = self.mailboxes.get_mut(&id)?;
        let message = mailbox.pop()?;
        let paused = mailbox.pressure_change();
        self.apply_pressure(id, paused);
        Some(message)
    }

    /// A message from whichever connection's turn it is, and the count of a handle to go with it.
    #[inline]
    pub(super) fn take_any_message(&mut self) -> Option<(ConnectionId, Message)> {
        while let Some(id) = self.readable.pop_front() {
            let Some(mailbox) = self.mailboxes.get_mut(&id) else { continue };
            if mailbox.receivers > 0 || mailbox.is_hidden || mailbox.is_call && self.listens {
                mailbox.is_queued = false;
                continue;
            }
            let message = mailbox.pop();
            mailbox.is_queued = !mailbox.is_empty();
            self.readable.extend(mailbox.is_queued.then_some(id));
            if let Some(message) = message {
                mailbox.handles += 1;
                let paused = mailbox.pressure_change();
                self.apply_pressure(id, paused);
                return Some((id, message));
            }
        }
        None
    }

    /// Makes a message that was taken the connection's next one again.
    pub(super) fn put_back(&mut self, id: ConnectionId, message: Message) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        mailbox.put_back(id, message);
        self.announce(id);
        self.waiters.wakes_leader = true;
    }

    /// Passes on a change in back-pressure that taking a message has made.
    #[inline]
    pub(super) fn apply_pressure(&mut self, id: ConnectionId, paused: Option<bool>) {
        if let Some(paused) = paused {
            _ = self.transport.set_paused(id, paused);
            self.transport.flush();
            self.waiters.unflushed = true;
        }
    }
}
