//! Parallel jobs: N processes, the *ranks*, that reach each other by number.
//!
//! A rank calls [`Job::join`], under `ferrow run` or under any launcher that speaks PMI-1 or PMIx,
//! such as `mpiexec` and `srun`. [`Launcher`] is the other side: it starts the ranks and supervises them.

#![forbid(unsafe_code)]

mod launcher;
mod rank;

pub use launcher::{LaunchError, Launcher};
pub use rank::{Job, JobError};
