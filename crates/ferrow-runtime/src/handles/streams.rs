//! A connection as a `Stream` and a `Sink`.

use ferrow_core::{Error, Message};
use futures_util::{Sink, Stream, sink, stream};

use super::Connection;

impl Connection {
    /// The messages that arrive. It ends with the connection, after an error unless that was
    /// closed in good order.
    pub fn stream(&self) -> impl Stream<Item = Result<Message, Error>> + Send + Unpin + use<> {
        Box::pin(stream::unfold(Some(self.clone()), |connection| async move {
            let connection = connection?;
            match connection.recv_async().await {
                Err(error) if error.is_closed() => None,
                Err(error @ Error::Limit(_)) => Some((Err(error), Some(connection))),
                Err(error) => Some((Err(error), None)),
                Ok(message) => Some((Ok(message), Some(connection))),
            }
        }))
    }

    /// Sends each message as [`send_async`](Self::send_async) does. Its flush and its close only
    /// queue them; the connection's own wait for the peer.
    pub fn sink(&self) -> impl Sink<Message, Error = Error> + Send + Unpin + use<> {
        Box::pin(sink::unfold(self.clone(), |connection, message: Message| async move {
            connection.send_async(&message).await.map(|()| connection)
        }))
    }
}
