//! Blocking, timed and async handles to a transport and its connections.

mod alarms;
mod calling;
mod connection;
mod endpoint;
mod envelope;
mod incoming;
mod linger;
mod loans;
mod mailbox;
mod publisher;
mod receive_into;
mod receivers;
mod redial;
mod request;
mod rma;
mod sending;
mod serving;
mod shutdown;
mod state;
mod streams;
mod subscriber;
mod taking;

pub use self::calling::{CallError, PendingCall};
pub use self::connection::Connection;
pub use self::endpoint::{Endpoint, EndpointBuilder};
pub use self::incoming::Incoming;
pub use self::publisher::Publisher;
pub use self::redial::Redial;
pub use self::request::Request;
pub use self::rma::Completion;
pub use self::serving::Call;
pub use self::subscriber::{Sample, Subscriber, Subscription};
