//! One thing that a row has read, and how it was.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{env, fs, thread};

use bincode::{Decode, Encode};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub(super) enum Kind {
    /// A file's size, times and inode. Of a folder, only that it is one.
    File,
    /// The names in a folder, and which of them are folders.
    Listing,
    /// What a link says, and where a path leads through its links.
    Link,
    Variable,
    WorkingDirectory,
    /// Something that nobody can check, so only the run that read it may rely on it.
    Run,
}

impl Kind {
    /// Whether two processes on one machine can see it differently at the same time.
    pub(super) fn is_per_process(self) -> bool {
        matches!(self, Self::Variable | Self::WorkingDirectory | Self::Run)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub(super) struct Stamp {
    /// What a copy on another machine has too: a file's size, or else a hash.
    content: u64,
    /// A hash of a file's times and inode.
    history: u64,
}

impl Stamp {
    const ABSENT: Self = Self { content: u64::MAX, history: 0 };
    const FOLDER: Self = Self { content: u64::MAX - 1, history: 0 };
    const OTHER: Self = Self { content: u64::MAX - 2, history: 0 };

    pub(super) fn of_bytes(bytes: &[u8]) -> Self {
        Self { content: hash(bytes), history: 0 }
    }

    fn of_text(text: Option<impl AsRef<OsStr>>) -> Self {
        text.map_or(Self::ABSENT, |text| Self::of_bytes(text.as_ref().as_bytes()))
    }

    fn of_file(file: Option<&fs::Metadata>) -> Self {
        match file {
            Some(it) if it.is_file() => {
                let history = [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()];
                let history = hash(history.map(i64::to_le_bytes).as_flattened()) ^ it.ino();
                Self { content: it.size(), history }
            }
            Some(it) if it.is_dir() => Self::FOLDER,
            Some(_) => Self::OTHER,
            None => Self::ABSENT,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub(super) struct Input {
    pub(super) kind: Kind,
    /// A path as the row gave it, a variable's name, or what could not be checked.
    pub(super) name: Vec<u8>,
    pub(super) stamp: Stamp,
}

impl Input {
    /// The input as it is now.
    pub(super) fn new(kind: Kind, name: &OsStr) -> Self {
        let mut input = Self { kind, name: name.as_bytes().into(), stamp: Stamp::default() };
        input.stamp = input.stamp_now();
        input
    }

    /// A file as it is now, at a time when any later write will give it another stamp.
    pub(super) fn settled_file(path: &Path) -> (Self, Option<fs::Metadata>) {
        let mut file = fs::metadata(path).ok();
        if let Some(rest) = file.as_ref().filter(|it| it.is_file()).and_then(rest_of_tick) {
            thread::sleep(rest);
            file = fs::metadata(path).ok();
        }
        let (name, stamp) = (path.as_os_str().as_bytes().into(), Stamp::of_file(file.as_ref()));
        (Self { kind: Kind::File, name, stamp }, file)
    }

    fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.name))
    }

    fn stamp_now(&self) -> Stamp {
        match self.kind {
            Kind::File => Stamp::of_file(fs::metadata(self.path()).ok().as_ref()),
            Kind::Listing => fs::read_dir(self.path()).map_or(Stamp::ABSENT, |entries| {
                let names = entries.flatten().map(|entry| {
                    let is_folder = entry.file_type().is_ok_and(|it| it.is_dir());
                    hash(entry.file_name().as_bytes()).rotate_left(is_folder.into())
                });
                Stamp { content: names.fold(0, u64::wrapping_add), history: 0 }
            }),
            Kind::Link => {
                let ends = [fs::read_link(self.path()), fs::canonicalize(self.path())];
                let ends = ends.into_iter().flatten().map(PathBuf::into_os_string);
                Stamp::of_text(ends.reduce(|text, end| [text, end].join(OsStr::new("\0"))))
            }
            Kind::Variable => Stamp::of_text(env::var_os(self.path())),
            Kind::WorkingDirectory => Stamp::of_text(env::current_dir().ok()),
            Kind::Run => Stamp::default(),
        }
    }

    /// How it has changed, in words. `run` is the stamp of the run that asks.
    ///
    /// With `copied_at`, another machine recorded it at that time. A file here is then taken for a
    /// copy of that machine's if it has the same size and has not changed since.
    pub(super) fn change(&self, run: Stamp, copied_at: Option<SystemTime>) -> Option<String> {
        let now = if self.kind == Kind::Run { run } else { self.stamp_now() };
        let is_copy = |at| {
            let is_older = || fs::metadata(self.path()).is_ok_and(|it| changed_at(&it) < at);
            self.kind == Kind::File && now.content == self.stamp.content && is_older()
        };
        if now == self.stamp || copied_at.is_some_and(is_copy) {
            return None;
        }
        let name = ferrow::text::printable(&self.path().to_string_lossy());
        Some(match self.kind {
            Kind::Variable => format!("the environment variable {name} changed"),
            Kind::WorkingDirectory => "the working directory changed".into(),
            Kind::Run => format!("another run's rows came from {name}"),
            _ if now == Stamp::ABSENT => format!("{name} is gone"),
            _ if self.stamp == Stamp::ABSENT => format!("{name} is new"),
            Kind::Listing => format!("the list of files in {name} changed"),
            Kind::File | Kind::Link => format!("{name} changed"),
        })
    }
}

pub(super) fn hash(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*blake3::hash(bytes).as_bytes().first_chunk().expect("it has 32 bytes"))
}

fn changed_at(file: &fs::Metadata) -> SystemTime {
    UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
}

/// For how long a write could still get the time that the file has. The kernel's clock for files
/// ticks at least every 10 ms, and some file systems keep only whole seconds.
fn rest_of_tick(file: &fs::Metadata) -> Option<Duration> {
    let tick = Duration::from_millis(if file.ctime_nsec() == 0 { 1010 } else { 10 });
    tick.checked_sub(changed_at(file).elapsed().ok()?)
}
