//! The sizes and times of the files that a data set lists.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io, thread};

use pyo3::prelude::*;

/// They mostly wait, on a network's file system, so there may be more of them than cores.
const THREADS: usize = 16;
const FILES_A_THREAD: usize = 512;

type Stamp = [[u8; 8]; 3];

/// Three native `int64` for each path: its size, and the nanoseconds of its `mtime` and `ctime`.
#[pyfunction]
pub(crate) fn file_stamps(py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Vec<u8>> {
    let (mut stamps, round) = (vec![Stamp::default(); paths.len()], THREADS * FILES_A_THREAD);
    for (paths, stamps) in paths.chunks(round).zip(stamps.chunks_mut(round)) {
        py.detach(|| fill(paths, stamps))?;
        py.check_signals()?;
    }
    Ok(stamps.into_flattened().into_flattened())
}

fn fill(paths: &[PathBuf], stamps: &mut [Stamp]) -> io::Result<()> {
    thread::scope(|scope| {
        let mut shares = paths.chunks(FILES_A_THREAD).zip(stamps.chunks_mut(FILES_A_THREAD));
        shares.try_for_each(|(paths, stamps)| {
            let fill = move || paths.iter().zip(stamps).for_each(|(path, it)| *it = stamp(path));
            thread::Builder::new().spawn_scoped(scope, fill).map(drop)
        })
    })
}

fn stamp(path: &Path) -> Stamp {
    let nanoseconds = |seconds: i64, part| seconds.wrapping_mul(1_000_000_000).wrapping_add(part);
    let stamp = match fs::metadata(path) {
        Ok(it) if it.is_file() => [
            it.size() as i64,
            nanoseconds(it.mtime(), it.mtime_nsec()),
            nanoseconds(it.ctime(), it.ctime_nsec()),
        ],
        Ok(it) if it.is_dir() => [-2, 0, 0],
        _ => [-1, 0, 0],
    };
    stamp.map(i64::to_ne_bytes)
}
