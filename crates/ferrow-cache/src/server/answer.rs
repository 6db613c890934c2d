//! The ways in which a request is answered.

use bytes::Bytes;
use ferrow_core::Message;

use super::fetch::Fetch;
use super::put::Delivery;
use super::workers::{Job, Worker};
use crate::protocol::{self, Refusal, Reply};

pub(super) enum Answer {
    Now(Message),
    /// By a worker. The client's later requests wait for it.
    Later(Job),
    /// At once if that is only a copy, and otherwise by a worker.
    Storing(Delivery),
    InParts(Fetch),
    /// By this, unless asking again soon gives a better answer.
    Provisional(Message),
    /// By the owner of the transport, once it listens at this address.
    Listening(String),
    Never,
}

impl Answer {
    pub(super) fn later(
        work: impl FnOnce(&mut Worker) -> Result<Reply, Refusal> + Send + 'static,
    ) -> Self {
        Self::Later(job(work))
    }
}

pub(super) fn job(
    work: impl FnOnce(&mut Worker) -> Result<Reply, Refusal> + Send + 'static,
) -> Job {
    Box::new(|worker| Message::from(work(worker).unwrap_or_else(Reply::Refused)).into())
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self::Now(reply.into())
    }
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        carrying(&reply, Bytes::new())
    }
}

pub(super) fn carrying(reply: &Reply, payload: impl Into<Bytes>) -> Message {
    Message::new(payload).with_metadata(protocol::encode(reply))
}
