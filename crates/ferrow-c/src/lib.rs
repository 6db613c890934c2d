//! The C interface. `include/ferrow.h` is generated from these files, and opens with the rules that
//! make each function safe to call.

#![expect(non_camel_case_types, reason = "these are the names that C sees")]
#![expect(clippy::missing_safety_doc, reason = "the header states one set of rules for all")]

mod arguments;
mod cache;
mod connection;
mod endpoint;
mod message;
mod region;
mod status;
mod topics;

pub use self::cache::*;
pub use self::connection::*;
pub use self::endpoint::*;
pub use self::message::*;
pub use self::region::*;
pub use self::status::*;
pub use self::topics::*;
