//! The ways in which a request is answered.

use bytes::Bytes;
use ferrow_core::Message;

use super::fetch::Fetch;
use super::put::PutRequest;
use super::workers::{Job, Worker};
use crate::protocol::{self, Refusal, Reply};

pub(crate) enum Answer {
    Now(Message),
    /// By a worker. The client's later requests wait for it.
    Later(Job),
    /// At once if that is only a copy, and otherwise by a worker.
    Put(PutRequest),
    /// In parts, as the connection takes them.
    Fetch(Fetch),
    /// By this, unless asking again soon gives a better answer.
    Provisional(Message),
    /// By the owner of the transport, once it listens at this address.
    Listen(String),
    Never,
}

impl Answer {
    pub(super) fn later(
        work: impl FnOnce(&mut Worker) -> Result<Reply, Refusal> + Send + 'static,
    ) -> Self {
        Self::Later(Box::new(|it| Message::from(work(it).unwrap_or_else(Reply::Refused)).into()))
    }
}

impl From<Result<Self, Refusal>> for Answer {
    fn from(outcome: Result<Self, Refusal>) -> Self {
        outcome.unwrap_or_else(|refusal| Reply::Refused(refusal).into())
    }
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self::Now(reply.into())
    }
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        with_payload(&reply, Bytes::new())
    }
}

pub(super) fn with_payload(reply: &Reply, payload: impl Into<Bytes>) -> Message {
    Message::new(payload).with_metadata(protocol::encode(reply))
}
