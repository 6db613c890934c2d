//! The values that clients and servers share: keys, rows, schemas, reports and errors.

mod element;
mod error;
pub(crate) mod human;
pub(crate) mod info;
pub(crate) mod key;
mod layout;
mod row;
mod schema;
pub(crate) mod usage;

pub use element::ElementType;
pub use error::Error;
pub use info::{CacheInfo, CacheState, Decline, DiskInfo, ServerInfo, SessionInfo, Stored};
pub use key::{CacheOptions, Cookie, DEFAULT_SESSION, Key};
pub use layout::{Column, Layout};
pub use row::{Row, RowRef};
pub use schema::{Field, Schema};
