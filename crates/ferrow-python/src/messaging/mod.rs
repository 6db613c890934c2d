//! Messages from Python: thin classes around the runtime's handles.
//!
//! Every call that waits does so without the GIL, and has a twin that ends in `_async`.

mod calls;
mod connection;
mod content;
mod endpoint;
mod errors;
mod job;
mod region;
mod task;
mod topics;
mod waiting;

pub(crate) use calls::Call;
pub(crate) use connection::Connection;
pub(crate) use content::Message;
pub(crate) use endpoint::{Endpoint, close_endpoints};
pub(crate) use errors::{CallFailed, ConnectionEnded, JobFailed};
pub(crate) use job::Job;
pub(crate) use region::Region;
pub(crate) use task::{Task, Wakeups};
pub(crate) use topics::{Publisher, Subscriber};
