//! A tar archive: a row for each file, in the archive's order, so that it is read in one pass.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use tar::{Archive, Entry, EntryType};

use super::{Sink, folder};
use crate::failure::with_help;
use crate::{output, progress};

/// The most names and attributes before one file. The `tar` crate holds them in memory.
const MAX_METADATA_BYTES: u64 = 16 << 20;
/// How the `._NAME` entry starts in which macOS keeps the attributes of `NAME`.
const APPLE_DOUBLE: &[u8] = b"\0\x05\x16\x07";
/// The type of a folder in one of GNU's incremental archives.
const GNU_DUMPDIR: u8 = b'D';
const UNPACK: &str = "unpack the archive, and load the folder";

pub(super) fn read(input: impl Read, progress: &ProgressBar, sink: &mut Sink) -> Result<()> {
    progress::count_files(progress, "loading", None);
    let budget = Cell::new(MAX_METADATA_BYTES);
    let (mut archive, mut skipped) = (Archive::new(Limited { input, budget: &budget }), 0);
    let mut names = HashSet::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if is_file(&mut entry).with_context(|| format!("cannot make a row of {path:?}"))? {
            budget.set(u64::MAX);
            let (bytes, mut start) = (entry.size(), Vec::new());
            entry.by_ref().take(APPLE_DOUBLE.len() as u64).read_to_end(&mut start)?;
            let is_dotted = path.file_name().is_some_and(|it| it.as_bytes().starts_with(b"._"));
            if is_dotted && start == APPLE_DOUBLE {
                io::copy(&mut entry, &mut io::sink())?;
                skipped += 1;
            } else {
                let relative = path.strip_prefix(".").unwrap_or(&path).as_os_str().as_bytes();
                if !names.insert(Box::<[u8]>::from(relative)) {
                    let problem = format!("it holds {path:?} twice, as after `tar --update`");
                    return Err(with_help(problem, UNPACK));
                }
                folder::push_file(&path, relative, bytes, (&start[..]).chain(entry), sink)?;
                progress.inc(1);
            }
        }
        budget.set(MAX_METADATA_BYTES);
    }
    // Reading to the end is also what makes gzip check its sum.
    let more = BufReader::new(archive.into_inner().input).bytes().find(|it| !matches!(it, Ok(0)));
    ensure!(more.transpose()?.is_none(), "more follows the end of the archive");
    ensure!(progress.position() > 0, "the archive has no files");
    if skipped > 0 {
        let skipped = output::count(skipped, "macOS attribute file");
        progress.suspend(|| output::note(format_args!("left out {skipped} (._NAME)")));
    }
    Ok(())
}

/// Whether `entry` is a row. Nothing that would be a file in the unpacked folder is skipped.
fn is_file(entry: &mut Entry<impl Read>) -> Result<bool> {
    match entry.header().entry_type() {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {}
        EntryType::Directory | EntryType::XGlobalHeader => return Ok(false),
        kind if kind.as_byte() == GNU_DUMPDIR => return Ok(false),
        EntryType::Link | EntryType::Symlink => {
            let help = format!("{UNPACK}; or make it with `tar --dereference --hard-dereference`");
            return Err(with_help("it is a link", help));
        }
        _ => {
            return Err(with_help(
                "it is a pipe or a device, not a file",
                "leave it out of the archive",
            ));
        }
    }
    // The `tar` crate would give the map of the holes as the file's content.
    let mut attributes = entry.pax_extensions()?.into_iter().flatten().flatten();
    if attributes.any(|it| it.key_bytes().starts_with(b"GNU.sparse.")) {
        return Err(with_help("it is a sparse file", UNPACK));
    }
    Ok(!entry.path_bytes().ends_with(b"/"))
}

/// Fails when `budget` bytes have been read, and when the input ends before the archive does.
struct Limited<'a, R> {
    input: R,
    budget: &'a Cell<u64>,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            return Err(io::Error::other("it is truncated: the archive ends early"));
        }
        let left = self.budget.get().checked_sub(count as u64);
        let too_much = || io::Error::other("one file has over 16 MiB of names and attributes");
        self.budget.set(left.ok_or_else(too_much)?);
        Ok(count)
    }
}
