//! Reading rows: in place from a server on this machine, and by fetches from the others.

mod batch;
mod cache;
mod counts;
mod fan_out;
mod fetch;
mod mapping;
mod prefetch;
mod rma;
mod sink;

pub use self::batch::Batch;
pub use self::cache::Cache;
