//! When a handle's sends are written, and when a sender looks at what has come back.

use ferrow_core::{ConnectionId, Error, Outgoing, SendError};

use super::state::State;

/// This many sends in a row are written at once. Those that follow them are coalesced.
const EAGER_SENDS: u32 = 2;
/// A sender that never has to wait still polls after this much, to read from its peers.
const POLL_AFTER_BYTES: usize = 256 << 10;
/// What a message counts for besides its payload.
const MESSAGE_WEIGHT_BYTES: usize = 16;

impl State {
    /// Queues `message`, or returns `None` if the connection is full.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        id: ConnectionId,
        message: Outgoing<'_>,
    ) -> Option<Result<(), Error>> {
        self.waiters.unflushed = true;
        let (bytes, sent) = match message {
            Outgoing::Copied(it) => (it.payload.len(), self.transport.send(id, it, None)),
            Outgoing::Owned(it) => (it.payload().len(), self.transport.send_owned(id, it, None)),
        };
        if let Err(error) = sent {
            return self.refusal(id, error).map(Err);
        }
        self.after_send(id, bytes);
        Some(Ok(()))
    }

    /// Writes or polls, if a send of `bytes` makes that due.
    #[inline(always)]
    pub(super) fn after_send(&mut self, id: ConnectionId, bytes: usize) {
        self.waiters.unflushed = true;
        if self.coalescing != (id, self.bursts) && !self.waiters.task_writes {
            self.count_send(id);
        }
        self.bytes_since_poll += bytes + MESSAGE_WEIGHT_BYTES;
        if self.bytes_since_poll >= POLL_AFTER_BYTES {
            self.poll();
            // That may have brought what a sleeping leader waits for.
            self.waiters.unflushed = true;
        }
    }

    #[cold]
    fn refusal(&self, id: ConnectionId, error: SendError) -> Option<Error> {
        match error {
            SendError::Full => None,
            SendError::Closed if self.transport.counters(id).is_none() => self.end(id),
            error => Some(error.into()),
        }
    }

    /// Writes a send that is among its connection's first of this burst.
    fn count_send(&mut self, id: ConnectionId) {
        let Some(mailbox) = self.mailboxes.get_mut(&id) else { return };
        let (burst, earlier) = mailbox.sends;
        let sends = if burst == self.bursts { earlier.saturating_add(1) } else { 1 };
        mailbox.sends = (self.bursts, sends);
        if sends <= EAGER_SENDS || !self.waiters.has_thread {
            self.transport.flush();
        } else {
            self.coalescing = (id, self.bursts);
        }
    }
}
