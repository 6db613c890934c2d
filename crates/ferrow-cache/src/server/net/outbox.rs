//! The replies that are on their way to one client.

use std::collections::VecDeque;

use ferrow_core::{ConnectionId, Message, RmaError, SendError, Transport};

use super::CLOSE_TIMEOUT;
use super::rma::RmaWriter;

pub(crate) struct Outbox {
    pub(crate) connection: ConnectionId,
    /// Replies for which the connection has had no room yet.
    pub(crate) replies: VecDeque<Message>,
    /// While there is one, the replies are the parts of its fetch, and it writes them.
    pub(crate) rma: Option<RmaWriter>,
}

impl Outbox {
    pub(crate) fn new(connection: ConnectionId) -> Self {
        Self { connection, replies: VecDeque::new(), rma: None }
    }

    /// Sends what the connection has room for, and says whether that was all. `more_parts` says
    /// whether a fetch by RMA has parts that are still to be made.
    pub(crate) fn send(&mut self, transport: &mut dyn Transport, more_parts: bool) -> bool {
        match self.write_by_rma(transport, more_parts) {
            Ok(()) => {}
            Err(RmaError::Full | RmaError::NotOpen) => return false,
            Err(error) => return self.close(transport, &error),
        }
        while let Some(reply) = self.replies.front() {
            match transport.send_owned(self.connection, reply, None) {
                Ok(()) => _ = self.replies.pop_front(),
                Err(SendError::Full | SendError::Closed) => return false,
                Err(error) => return self.close(transport, &error),
            }
        }
        true
    }

    /// Notes that a write into the client's memory is over.
    pub(crate) fn transferred(&mut self, transport: &mut dyn Transport, failure: Option<RmaError>) {
        match failure {
            Some(error) => _ = self.close(transport, &error),
            None => self.rma.iter_mut().for_each(|rma| rma.completed += 1),
        }
    }

    fn write_by_rma(&mut self, transport: &mut dyn Transport, more: bool) -> Result<(), RmaError> {
        let Some(rma) = &mut self.rma else { return Ok(()) };
        while let Some(part) = self.replies.front() {
            if !rma.has_room_for(part) {
                rma.write(transport, self.connection)?;
            }
            rma.push(part);
            self.replies.pop_front();
        }
        if !more {
            rma.write(transport, self.connection)?;
            // Until every write is over, a later reply could overtake a notice.
            self.rma.take_if(|rma| rma.completed >= rma.started).ok_or(RmaError::Full)?;
        }
        Ok(())
    }

    /// Ends the connection, so that the client does not wait for a reply that cannot come.
    fn close(&self, transport: &mut dyn Transport, error: &dyn std::error::Error) -> bool {
        if transport.close(self.connection, CLOSE_TIMEOUT).is_ok() {
            tracing::warn!(client = %self.connection, %error, "cannot reply");
        }
        false
    }
}
