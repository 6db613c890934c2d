use std::collections::VecDeque;

use ferrow_core::{ConnectionId, Message, SendError, Transport};

/// The messages that a full connection has yet to take, in order.
#[derive(Debug, Default)]
pub(crate) struct Outbox {
    messages: VecDeque<Message>,
    bytes: usize,
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Sends `message` at once, unless it would overtake another or the connection is full.
    pub(crate) fn try_send(
        &self,
        transport: &mut dyn Transport,
        connection: ConnectionId,
        message: &Message,
    ) -> bool {
        self.is_empty() && is_taken(transport, connection, message)
    }

    pub(crate) fn push(&mut self, message: Message) {
        self.bytes += message.footprint();
        self.messages.push_back(message);
    }

    /// Sends the oldest message, if there is room for it, and returns it.
    pub(crate) fn send_next(
        &mut self,
        transport: &mut dyn Transport,
        connection: ConnectionId,
    ) -> Option<Message> {
        let sent = self.messages.pop_front_if(|next| is_taken(transport, connection, next))?;
        self.bytes -= sent.footprint();
        Some(sent)
    }
}

/// A connection that refuses for any other reason is ending, and its end says what was lost.
fn is_taken(transport: &mut dyn Transport, connection: ConnectionId, message: &Message) -> bool {
    transport.send_owned(connection, message, None) != Err(SendError::Full)
}
