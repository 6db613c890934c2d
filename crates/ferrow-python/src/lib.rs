//! The native module of the Python package `ferrow`. `python/ferrow/_native.pyi` is its contract.
//!
//! ```text
//! Python object ── capture ─▶ format::Writer ─▶ Row ─▶ the cache
//! Python object ◀─ restore, stack ── format::Reader ◀─ Row
//! ```
//!
//! Every call into the cache's client goes through `gil::detached`, so no thread waits for a
//! server while it holds the GIL. Nothing that Python owns is handed to a transport.

mod array;
mod array_pool;
mod autostart;
mod batch;
mod cache;
mod caches;
mod capture;
mod computed_rows;
mod digest;
mod errors;
mod format;
mod gil;
mod handles;
mod ids;
mod imports;
mod inputs;
mod loader;
mod location;
mod messaging;
mod restore;
mod secrets;
mod stack;
mod stats;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `ferrow` command. `program` is the command line that runs it again.
#[pyfunction]
fn main(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| ferrow_cli::run(&program, arguments))
}

// The command loads this module alone, so loading it must import nothing.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use super::{
        cache::{Cache, reopen},
        caches::Caches,
        computed_rows::{
            PackedRow, claim_rows, describe, read_rows, release_rows, store_rows, unpickle_row,
        },
        digest::{row_bytes, row_digest},
        errors::{CacheDropped, CacheError, CacheFull, RowConflict, ServerGone, UnsupportedRow},
        inputs::{
            InputLog, Recorder, is_observed, note_file, note_uncheckable, note_variable, unobserved,
        },
        loader::{Buffers, Gathering, LocalOrder, Ring, Schedule, pool_members, usable_cores},
        location::share_server,
        main,
        messaging::{
            Call, CallFailed, Connection, ConnectionEnded, Endpoint, Job, JobFailed, Message,
            Publisher, Region, Subscriber, Task, Wakeups, close_endpoints,
        },
        secrets::{open_secret, public_key, random_secret, seal_secret},
        stats::{room_bytes, size_text},
    };
}
