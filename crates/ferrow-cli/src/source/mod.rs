//! Where rows come from: files in a folder or a tar archive, or arrays in `.npy`, `.npz` or IDX.

mod array;
mod file;
mod folder;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gzip;
mod idx;
mod npy;
mod npz;
mod tar;
mod transpose;

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use ferrow::cache::Layout;
use indicatif::ProgressBar;

use self::file::Format;

/// The column that holds a row's data, as opposed to what is known about it.
pub(crate) const DATA: &str = "data";

/// Takes a number of rows of one layout, and must read exactly their bytes.
pub(crate) type Sink<'a> = dyn FnMut(&Layout, u64, &mut dyn Read) -> Result<()> + 'a;

/// Passes every row of `path` to `sink`, in order. The rows are the whole source, and intact,
/// only once this has succeeded: a checksum comes last.
pub(crate) fn read(path: &Path, progress: &ProgressBar, sink: &mut Sink) -> Result<()> {
    read_arrays(path, &[], progress, sink)
}

/// The same, with only the `chosen` arrays of a `.npz` file, unless that is empty.
pub(crate) fn read_arrays(
    path: &Path,
    chosen: &[String],
    progress: &ProgressBar,
    sink: &mut Sink,
) -> Result<()> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let name = format!("{path:?}");
    let unreadable = || format!("cannot read {name}");
    let is_folder = fs::metadata(path).with_context(|| format!("cannot open {name}"))?.is_dir();
    match (!is_folder).then(|| file::open(path)).transpose().with_context(unreadable)? {
        Some(Format::Npz) => {
            let mut members = npz::members(path, chosen).with_context(unreadable)?;
            let mut arrays = npz::arrays(&mut members).with_context(unreadable)?;
            array::read(&name, &mut arrays, progress, sink)
        }
        _ if !chosen.is_empty() => bail!("--array is for a .npz file, and {name} is not one"),
        Some(Format::Array(array)) => array::read(&name, &mut [array], progress, sink),
        Some(Format::Tar(input)) => {
            tar::read(input, progress, sink).with_context(|| format!("cannot load {name}"))
        }
        None => folder::read(path, progress, sink),
    }
}
