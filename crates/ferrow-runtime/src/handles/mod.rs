//! Blocking, timed and async handles to a transport and its connections.

mod connection;
mod endpoint;
mod linger;
mod loans;
mod mailbox;
mod receive_into;
mod receivers;
mod request;
mod rma;
mod sending;
mod state;

pub use self::connection::Connection;
pub use self::endpoint::{Endpoint, EndpointBuilder};
pub use self::request::Request;
pub use self::rma::Completion;
