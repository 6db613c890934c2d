//! The native half of `ferrow.Loader`: `ferrow-loader`, joined to Python's rows and arrays.

mod batches;
mod recipe;
mod ring;
mod schedule;
mod template;

pub(crate) use batches::Buffers;
pub(crate) use ring::{Gathering, Ring, usable_cores};
pub(crate) use schedule::{LocalOrder, Schedule, pool_members};
