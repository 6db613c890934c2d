//! A folder: a row for each file in it or below it, sorted by the bytes of their relative paths.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ferrow::cache::{Column, ElementType, Error, Layout};
use indicatif::ProgressBar;

use super::{DATA, Sink};
use crate::failure::with_help;
use crate::progress;

const LEAVE_OUT: &str = "remove it, or move it out of the folder";

pub(super) fn read(root: &Path, progress: &ProgressBar, sink: &mut Sink) -> Result<()> {
    // A first walk opens no file. It finds what cannot be a row before any time is spent on rows.
    progress::count_files(progress, "listing", None);
    walk(root, b"", &mut Vec::new(), &mut |_, _| {
        progress.inc(1);
        Ok(())
    })?;
    if progress.position() == 0 {
        let problem = format!("the folder {root:?} is empty: there is no file in it or below it");
        return Err(with_help(problem, "check the path, and that the data is copied or mounted"));
    }
    progress::count_files(progress, "loading", Some(progress.position()));
    walk(root, b"", &mut Vec::new(), &mut |path, relative| {
        progress.inc(1);
        read_file(path, relative, sink)
    })
}

fn read_file(path: &Path, relative: &[u8], sink: &mut Sink) -> Result<()> {
    let trouble = || format!("cannot read {path:?}");
    let file = File::open(path).with_context(trouble)?;
    let bytes = file.metadata().with_context(trouble)?.len();
    push_file(path, relative, bytes, &file, sink)?;
    let more = (&file).read(&mut [0]).with_context(trouble)?;
    ensure!(more == 0, "{path:?} changed while it was being read");
    Ok(())
}

/// Passes the row of a file with `bytes` of `content` to `sink`.
pub(super) fn push_file(
    path: &Path,
    relative: &[u8],
    bytes: u64,
    content: impl Read,
    sink: &mut Sink,
) -> Result<()> {
    let layout = Layout::new([
        Column::new(DATA, ElementType::U8, [bytes]),
        Column::new("path", ElementType::U8, [relative.len() as u64]),
    ]);
    let layout = layout.with_context(|| format!("cannot make a row of {path:?}"))?;
    let outcome = sink(&layout, 1, &mut content.take(bytes).chain(relative));
    outcome.map_err(|error| match error.downcast_ref() {
        Some(Error::Io { .. }) => error.context(format!("cannot read {path:?}")),
        _ => error,
    })
}

/// Visits each file with its path and its relative path. It holds only the names in `folder` and
/// in its `ancestors`, which are known by device and inode so that a loop of links is seen.
fn walk(
    folder: &Path,
    prefix: &[u8],
    ancestors: &mut Vec<(u64, u64)>,
    visit: &mut dyn FnMut(&Path, &[u8]) -> Result<()>,
) -> Result<()> {
    let metadata = fs::metadata(folder).with_context(|| format!("cannot list {folder:?}"))?;
    let identity = (metadata.dev(), metadata.ino());
    if ancestors.contains(&identity) {
        let problem = format!("{folder:?} is a loop: it links to a folder that contains it");
        return Err(with_help(problem, LEAVE_OUT));
    }
    ancestors.push(identity);
    for name in sorted_names(folder)? {
        let relative = [prefix, &name].concat();
        match name.strip_suffix(b"/") {
            Some(name) => walk(&folder.join(OsStr::from_bytes(name)), &relative, ancestors, visit)?,
            None => visit(&folder.join(OsStr::from_bytes(&name)), &relative)?,
        }
    }
    ancestors.pop();
    Ok(())
}

/// A folder's name gets its slash, so that it sorts as the paths below it do.
fn sorted_names(folder: &Path) -> Result<Vec<Vec<u8>>> {
    let trouble = || format!("cannot list {folder:?}");
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).with_context(trouble)? {
        let entry = entry.with_context(trouble)?;
        let mut kind = entry.file_type().with_context(trouble)?;
        if kind.is_symlink() {
            let broken = |cause| format!("cannot follow the link {:?}: {cause}", entry.path());
            let target = fs::metadata(entry.path());
            kind = target.map_err(|cause| with_help(broken(cause), LEAVE_OUT))?.file_type();
        }
        let mut name = entry.file_name().into_vec();
        if kind.is_dir() {
            name.push(b'/');
        } else if !kind.is_file() {
            let problem = format!("{:?} is a pipe, a socket or a device, not a file", entry.path());
            return Err(with_help(problem, LEAVE_OUT));
        }
        names.push(name);
    }
    names.sort_unstable();
    Ok(names)
}
