//! What `ferrow.Loader` does without Python.
//!
//! ```text
//!  Schedule ── ids ─▶ Threads ── each takes a Task: a few rows of a batch
//!                       │  reads them where they lie in the cache
//!                       │  Format     takes a row apart into its fields
//!                       │  Augmenter  decodes, crops, resizes, flips and converts its image
//!                       ▼
//!                 the batch's own memory, which the caller lends
//! ```
//!
//! The pixels are tested against torchvision's and Pillow's, in the Python package's tests.

#[cfg(feature = "batches")]
mod gather;
#[cfg(feature = "batches")]
pub mod image;
mod local_order;
mod order;
#[cfg(feature = "batches")]
mod threads;

#[cfg(feature = "batches")]
pub use gather::{Field, Format, Gathered, Outcome, Plan, Task};
pub use local_order::LocalOrder;
pub use order::Schedule;
#[cfg(feature = "batches")]
pub use threads::{Pending, Threads};

/// Why a row did not get into its batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    /// The row may be fine, but it takes slower code than this. The text follows "the row".
    Unusual(&'static str),
    /// Its image cannot be decoded, for this reason.
    Broken(String),
}
