//! A client's handle that outlives its server's restarts.

use std::time::Duration;

use ferrow_core::{Address, ConnectOptions, Error, Message, Outgoing, SendError};
use parking_lot::Mutex;

use super::{CallError, Connection, Endpoint};

/// A connection that is dialled again after it has ended.
///
/// The call that meets the end fails with [`Error::Ended`], and the next one dials. Nothing is sent
/// twice. The error's outcomes count the sends since the last such error: of those, the first
/// `acknowledged` arrived, the next `unknown` may have, and the rest did not.
#[derive(Debug)]
pub struct Redial {
    endpoint: Endpoint,
    address: Address,
    options: ConnectOptions,
    current: Mutex<Option<Connection>>,
    /// The last one that ended, which may have messages left.
    previous: Mutex<Option<Connection>>,
}

impl Endpoint {
    /// A handle that dials `address` at its first use, and again after each end. Each dial waits
    /// for a listener, until the timeout in `options`.
    pub fn redial(&self, address: &Address, options: &ConnectOptions) -> Redial {
        let (address, options) = (address.clone(), options.clone().waiting_for_listener());
        Redial {
            endpoint: self.clone(),
            address,
            options,
            current: None.into(),
            previous: None.into(),
        }
    }
}

impl Redial {
    /// As [`Connection::send`].
    pub fn send<'a>(&self, message: impl Into<Outgoing<'a>>) -> Result<(), Error> {
        let connection = self.connection()?;
        connection.send(message).map_err(|error| self.after(&connection, error))
    }

    /// As [`Connection::flush`].
    pub fn flush(&self) -> Result<(), Error> {
        let Some(connection) = self.current.lock().clone() else { return Ok(()) };
        connection.flush().map_err(|error| self.after(&connection, error))
    }

    /// As [`Connection::recv_timeout`]. What the last connection left unread comes first.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message, Error> {
        let previous = self.previous.lock().clone();
        if let Some(Ok(message)) = previous.map(|it| it.recv_timeout(Duration::ZERO)) {
            return Ok(message);
        }
        let connection = self.connection()?;
        connection.recv_timeout(timeout).map_err(|error| self.after(&connection, error))
    }

    /// As [`Connection::call`]. The time to dial is not counted.
    pub fn call<'a>(
        &self,
        request: impl Into<Outgoing<'a>>,
        timeout: Duration,
    ) -> Result<Message, CallError> {
        let connection = self.connection().map_err(CallError::not_sent)?;
        connection
            .call(request, timeout)
            .inspect_err(|error| self.forget_if_ended(&connection, error.cause()))
    }

    /// [`call`](Self::call), as a future.
    pub async fn call_async<'a>(
        &self,
        request: impl Into<Outgoing<'a>>,
        timeout: Duration,
    ) -> Result<Message, CallError> {
        let (request, current) = (request.into(), self.current.lock().clone());
        let connection = match current {
            Some(connection) => connection,
            None => {
                let dialled = self.endpoint.connect_async(&self.address, &self.options).await;
                self.adopt(dialled.map_err(CallError::not_sent)?)
            }
        };
        let reply = connection.call_async(request, timeout).await;
        reply.inspect_err(|error| self.forget_if_ended(&connection, error.cause()))
    }

    fn connection(&self) -> Result<Connection, Error> {
        let current = self.current.lock().clone();
        current.map_or_else(
            || Ok(self.adopt(self.endpoint.connect(&self.address, &self.options)?)),
            Ok,
        )
    }

    /// Of several callers that dial at once, the first to get through decides.
    fn adopt(&self, dialled: Connection) -> Connection {
        self.current.lock().get_or_insert(dialled).clone()
    }

    /// A connection that the server is closing refuses sends before it has its outcomes.
    fn after(&self, connection: &Connection, error: Error) -> Error {
        let error = match error {
            Error::Send(SendError::Closed) => connection.wait_for_end(),
            other => other,
        };
        self.forget_if_ended(connection, &error);
        error
    }

    fn forget_if_ended(&self, connection: &Connection, error: &Error) {
        let is_over = matches!(error, Error::Ended { .. } | Error::Send(SendError::Closed));
        if let Some(ended) = self.current.lock().take_if(|it| is_over && it.id() == connection.id())
        {
            *self.previous.lock() = Some(ended);
        }
    }
}
