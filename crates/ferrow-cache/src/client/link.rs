//! A client's connection: numbered requests, and the replies that belong to them.

use std::cell::RefCell;
use std::time::Duration;

use bytes::Bytes;
use ferrow_core::{Address, ConnectOptions, EndReason, Message, SendError, TransportFactory};
use ferrow_os::Process;
use ferrow_runtime::{Connection, Endpoint};
use parking_lot::ReentrantMutex;

use crate::Error;
use crate::protocol::{self, GREETING, Reply, Request};

/// How long the server may stay silent while a reply is due.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long dropping a handle waits for a server that is behind.
const PARTING_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
struct Numbers {
    sent: u64,
    /// The latest request to which any reply has been read.
    answered: u64,
}

/// Shared by a client's clones, caches and loaders, which take turns on it.
pub(super) struct Link {
    pub(super) address: Address,
    pub(super) is_local: bool,
    connection: Connection,
    process: Process,
    /// Reentrant, so that a visitor which calls its own client gets an error and not a deadlock.
    numbers: ReentrantMutex<RefCell<Numbers>>,
}

impl Link {
    pub(super) fn connect(
        transports: &dyn TransportFactory,
        address: &Address,
    ) -> Result<Self, Error> {
        let failed = |error| match translate(address, error) {
            Error::Disconnected { address, reason } => Error::Connect { address, reason },
            other => other,
        };
        let builder = Endpoint::builder().linger(PARTING_TIMEOUT);
        // Only a network needs heartbeats, and so a thread to keep them going between calls.
        let builder = if address.path().is_some() { builder.caller_driven() } else { builder };
        let endpoint = builder.build(transports.create()?).map_err(failed)?;
        let options = ConnectOptions::default().with_payload(GREETING);
        let connection = endpoint.connect(address, &options).map_err(failed)?;
        Ok(Self {
            address: address.clone(),
            is_local: connection.peer_info().map_err(failed)?.passes_descriptors,
            connection,
            process: Process::current(),
            numbers: ReentrantMutex::default(),
        })
    }

    /// Runs `talk` with the connection to itself. Refusals become errors about the cache `name`.
    pub(super) fn exchange<T, E: From<Error>>(
        &self,
        name: &str,
        talk: impl FnOnce(&mut Exchange<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        // A lock that another thread held at the fork would never open.
        if !self.process.is_current() {
            return Err(Error::Forked.into());
        }
        let turn = self.numbers.lock();
        let mut numbers = turn.try_borrow_mut().map_err(|_| {
            Error::Invalid("a visitor cannot use the client whose rows it is visiting".into())
        })?;
        talk(&mut Exchange { link: self, numbers: &mut numbers, name })
    }

    /// Sends a request about the cache `name`, and waits for its one reply.
    pub(super) fn call(&self, name: &str, request: &Request) -> Result<(Reply, Message), Error> {
        self.exchange(name, |exchange| {
            let number = exchange.send(request, Bytes::new())?;
            exchange.receive(number)
        })
    }

    /// Sends a request that has no reply, and so needs no turn. If the connection is over, the
    /// server has already done what these requests ask.
    pub(super) fn notify(&self, request: &Request, number: u64) {
        if self.process.is_current() {
            let message = Message::default().with_metadata(protocol::encode(request));
            _ = self.connection.send_owned_timeout(&message.with_tag(number), PARTING_TIMEOUT);
        }
    }

    /// Waits briefly for what is queued to leave. Locally nothing moves between calls.
    pub(super) fn drain(&self) {
        _ = self.connection.flush_timeout(PARTING_TIMEOUT);
    }
}

/// One caller's turn on the connection.
pub(super) struct Exchange<'a> {
    link: &'a Link,
    numbers: &'a mut Numbers,
    name: &'a str,
}

impl Exchange<'_> {
    /// Sends a request, and returns its number.
    pub(super) fn send(&mut self, request: &Request, payload: Bytes) -> Result<u64, Error> {
        self.numbers.sent += 1;
        let message = Message::new(payload).with_metadata(protocol::encode(request));
        let message = message.with_tag(self.numbers.sent);
        let sent = self.link.connection.send_owned_timeout(&message, REPLY_TIMEOUT);
        sent.map(|()| self.numbers.sent).map_err(|error| translate(&self.link.address, error))
    }

    /// The next reply to request `number`. Replies to earlier ones, which their callers gave up
    /// or did not wait for, are passed over.
    pub(super) fn receive(&mut self, number: u64) -> Result<(Reply, Message), Error> {
        loop {
            let received = self.link.connection.recv_timeout(REPLY_TIMEOUT);
            let message = received.map_err(|error| translate(&self.link.address, error))?;
            self.numbers.answered = message.tag();
            if message.tag() > number {
                return Err(unexpected_reply());
            } else if message.tag() == number {
                return match protocol::decode(&message)? {
                    Reply::Refused(refusal) => Err(refusal.about(self.name)),
                    reply => Ok((reply, message)),
                };
            }
        }
    }

    /// Waits until the server has dealt with request `number`. Its reply may have been passed over.
    pub(super) fn catch_up(&mut self, number: u64) -> Result<(), Error> {
        if self.numbers.answered < number {
            self.receive(number)?;
        }
        Ok(())
    }
}

pub(super) fn unexpected_reply() -> Error {
    Error::Protocol("the server's reply does not fit the request".into())
}

fn translate(address: &Address, error: ferrow_runtime::Error) -> Error {
    let address = address.clone();
    match error {
        ferrow_runtime::Error::Ended { reason, .. } => Error::Disconnected { address, reason },
        ferrow_runtime::Error::Send(SendError::Closed) => {
            Error::Disconnected { address, reason: EndReason::PeerClosed }
        }
        ferrow_runtime::Error::TimedOut => Error::TimedOut { address, timeout: REPLY_TIMEOUT },
        ferrow_runtime::Error::Forked => Error::Forked,
        ferrow_runtime::Error::Transport(error) => Error::Transport(error),
        other => Error::Protocol(other.to_string()),
    }
}
