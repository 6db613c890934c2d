//! Where rows come from: a folder, or an array in a `.npy` or IDX file.

mod array;
mod folder;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gzip;
mod idx;
mod literal;
mod npy;
mod transpose;

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use ferrow::cache::Layout;
use indicatif::ProgressBar;

/// The column that holds a row's data, as opposed to what is known about it.
pub(crate) const DATA: &str = "data";

/// Takes a number of rows of one layout, and must read exactly their bytes.
pub(crate) type Sink<'a> = dyn FnMut(&Layout, u64, &mut dyn Read) -> Result<()> + 'a;

/// Passes every row of `path` to `sink`, in order. The rows are the whole source, and intact,
/// only once this has succeeded: a checksum comes last.
pub(crate) fn read(path: &Path, progress: &ProgressBar, sink: &mut Sink) -> Result<()> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    if fs::metadata(path).with_context(|| format!("cannot open {path:?}"))?.is_dir() {
        folder::read(path, progress, sink)
    } else {
        array::read(path, progress, sink)
    }
}
