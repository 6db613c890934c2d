//! As much of [PMIx](https://pmix.org) as it takes for a job's ranks to find each other.
//!
//! `libpmix.so.2`, or the file that `FERROW_PMIX` names, is loaded at run time. The library counts
//! its users, so an MPI library that links the same file can share the process.

mod client;
mod library;

pub use client::{Client, Fence};

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);
