//! One client's turn: the order of its requests, and back-pressure in both directions.

use std::collections::VecDeque;

use ferrow_core::{ConnectionId, Message, SendError, Transport};

use super::Service;
use super::conversation::{Conversation, refuse};
use crate::Error;
use crate::protocol::{self, Request};

/// How many requests or parts one client gets before the next has its turn.
const STEPS_PER_TURN: usize = 8;

#[derive(Debug)]
pub(super) struct Peer {
    connection: ConnectionId,
    pub(super) conversation: Conversation,
    /// The connection is paused while requests wait here, so its credit bounds them.
    inbox: VecDeque<(Result<Request, Error>, Message)>,
    /// A reply for which the connection had no room. Nothing else is done until it has left.
    held: Option<Message>,
    paused: bool,
}

impl Peer {
    pub(super) fn new(connection: ConnectionId, is_local: bool) -> Self {
        let conversation = Conversation::new(is_local);
        Self { connection, conversation, inbox: VecDeque::new(), held: None, paused: false }
    }

    pub(super) fn receive(&mut self, message: Message) {
        let request = protocol::decode(&message);
        if matches!(request, Ok(Request::Cancel)) {
            self.conversation.cancel(message.tag());
            self.inbox.pop_back_if(|(_, waiting)| waiting.tag() == message.tag());
        }
        // No request takes descriptors, and a queue of them would use up the server's.
        self.inbox.push_back((request, message.with_descriptors(Vec::new())));
    }

    /// Does a bounded amount of work, and says whether more can be done at once.
    pub(super) fn take_turn(
        &mut self,
        service: &mut Service,
        transport: &mut dyn Transport,
    ) -> bool {
        let has_more = (0..STEPS_PER_TURN).all(|_| self.step(service, transport));
        if self.paused == self.inbox.is_empty() {
            self.paused = !self.paused;
            _ = transport.set_paused(self.connection, self.paused);
        }
        has_more
    }

    /// False when there is nothing to do until the next event.
    fn step(&mut self, service: &mut Service, transport: &mut dyn Transport) -> bool {
        let mut reply = self.held.take().or_else(|| self.conversation.continue_fetch(service));
        if reply.is_none() {
            reply = match self.inbox.pop_front() {
                Some((Ok(request), message)) => {
                    self.conversation.answer(service, request, &message)
                }
                Some((Err(error), message)) => Some(refuse(error.into()).with_tag(message.tag())),
                None => return false,
            };
        }
        let Some(reply) = reply else { return true };
        match transport.send_owned(self.connection, &reply, None) {
            Ok(()) => true,
            Err(SendError::Full) => {
                self.held = Some(reply);
                false
            }
            Err(SendError::Closed) => false,
            Err(error) => {
                tracing::warn!(client = %self.connection, %error, "cannot reply");
                _ = transport.close(self.connection, super::CLOSE_TIMEOUT);
                false
            }
        }
    }
}
