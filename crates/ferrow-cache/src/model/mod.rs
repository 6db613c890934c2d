//! The values that clients and servers share: keys, rows, schemas, reports and errors.

mod element;
mod error;
mod info;
mod key;
mod layout;
mod row;
mod schema;
mod share;
mod usage;

pub use element::ElementType;
pub(crate) use error::Result;
pub use error::{Directory, Error, Missing, Rejection};
pub use info::{CacheInfo, CacheState, Decline, DiskInfo, ServerInfo, SessionInfo, Stored};
pub use key::{CacheOptions, Cookie, DEFAULT_SESSION, Key};
pub(crate) use key::{check_session, companion_session};
pub use layout::{Column, Layout};
pub use row::{Row, RowRef};
pub use schema::{Field, Schema};
pub use share::Owner;
pub(crate) use share::Share;
pub(crate) use usage::Usage;
