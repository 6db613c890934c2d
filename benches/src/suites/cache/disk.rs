//! Rows in a spill directory: reading them, and starting a server on them.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tempfile::TempDir;

use super::reader::{Source, Span};
use super::rows::Rows;
use super::server::{self, Running, Settings};
use super::{FERROW, kept, throughput};
use crate::{Metric, Sample, Target, Work};

const PREAD: &str = "pread";
const READ_ALL: &str = "reading the directory";

/// Not `/tmp`, which may be memory.
fn directory() -> Result<TempDir> {
    Ok(tempfile::tempdir_in(std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into()))?)
}

fn spilling(directory: &TempDir) -> Settings {
    Settings { spill: Some(directory.path().into()), ..Settings::default() }
}

pub(super) fn spilled_reads(name: &str, rows: Rows, span: Span) -> Work {
    let ours = kept(move || {
        let directory = directory()?;
        let memory_bytes = Some(64 << 10);
        let server = Running::start(&Settings { memory_bytes, ..spilling(&directory) })?;
        server.load(rows).map(|_| (server, directory))
    });
    let plain = kept(move || {
        let directory = directory()?;
        let path = directory.path().join("rows");
        fs::write(&path, rows.array()?)?;
        File::open(&path)?.sync_all()?;
        Ok((path, directory))
    });
    Work::new(name)
        .note("A budget of 64 KiB, so even the index is on disk. Both files are in the page cache.")
        .note("Ferrow also checks each row's checksum.")
        .contender(FERROW, move || throughput(&Source::Cache(ours()?.0.local.clone()), rows, span))
        .contender(PREAD, move || throughput(&Source::File(plain()?.0.clone()), rows, span))
        .target(Target::at_least(Metric::ROWS, FERROW, 0.7).times(PREAD))
}

pub(super) fn restart(name: &str, rows: Rows) -> Work {
    const TIME: Metric = Metric::new("ms");
    let filled = Rc::new(kept(move || {
        let directory = directory()?;
        Running::start(&spilling(&directory))?.load(rows).map(|_| directory)
    }));
    let cold = move |work: fn(&TempDir, Rows) -> Result<Option<Running>>| {
        let filled = filled.clone();
        move || {
            let directory = filled()?;
            forget(directory.path())?;
            let start = Instant::now();
            let _server = work(&directory, rows)?;
            Ok(Sample::new().with(TIME, start.elapsed().as_secs_f64() * 1e3))
        }
    };
    Work::new(name)
        .note(format!(
            "{} MiB, after SIGKILL, with the files out of the page cache.",
            rows.bytes() >> 20
        ))
        .note("Ferrow's time runs from starting its process to a random row, checked.")
        .contender(
            FERROW,
            cold(|directory, rows| {
                let server = Running::start(&spilling(directory))?;
                let id = fastrand::u64(..rows.count as u64);
                rows.check(&[id], server::open(&server.local)?.get(id)?.bytes())?;
                Ok(Some(server))
            }),
        )
        .contender(
            READ_ALL,
            cold(|directory, _| {
                let mut buffer = super::rows::buffer(1 << 20)?;
                for entry in fs::read_dir(directory)? {
                    let mut file = File::open(entry?.path())?;
                    while file.read(&mut buffer)? > 0 {}
                }
                Ok(None)
            }),
        )
        .target(Target::at_most(TIME, FERROW, 0.1).times(READ_ALL))
        .at_most_rounds(5)
}

/// Takes the files out of the page cache. The load has made them durable, so they are clean.
fn forget(directory: &Path) -> Result<()> {
    fs::read_dir(directory)?.try_for_each(|entry| {
        Ok(posix_fadvise(
            File::open(entry?.path())?,
            0,
            0,
            PosixFadviseAdvice::POSIX_FADV_DONTNEED,
        )?)
    })
}
