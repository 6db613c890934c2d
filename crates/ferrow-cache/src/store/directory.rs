//! The spill directory: its lock, its format, and the small files that describe its caches.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bincode::{Decode, Encode};
use nix::sys::statvfs::fstatvfs;

use super::User;
use super::manifest::{Manifest, StoredShare};
use crate::format::checksum::checksum;
use crate::model::Decline;
use crate::protocol;

const VERSION: u32 = 1;
const MARKER: &str = "ferrow-format";
const LOCK: &str = "ferrow-lock";
pub(super) const SESSIONS: &str = "ferrow-sessions";
pub(super) const TOMBSTONES: &str = "ferrow-retired";
pub(super) const USAGE: &str = "ferrow-usage";
/// No file that is read whole is longer.
const RECORD_BYTES: u64 = 4 << 20;

/// The endings of a cache's files. It exists for as long as the first does.
const MANIFEST: &str = "manifest";
pub(super) const ROWS: &str = "rows";
pub(super) const EXTENTS: &str = "extents";
const UNFINISHED_MANIFEST: &str = "manifest-new";
/// A cache without this file is the owner's.
const CREATOR: &str = "creator";
const UNFINISHED_CREATOR: &str = "creator-new";
const ENDINGS: [&str; 6] =
    [MANIFEST, ROWS, EXTENTS, UNFINISHED_MANIFEST, CREATOR, UNFINISHED_CREATOR];

/// A directory that this server has to itself. Files that are not named like its own are ignored.
#[derive(Debug)]
pub(crate) struct Directory {
    pub(crate) path: PathBuf,
    pub(crate) identity: u64,
    /// Makes changes of names durable.
    handle: File,
    lock: File,
    failures: AtomicU64,
    is_failing: AtomicBool,
}

impl Directory {
    /// Changes nothing in a directory that it refuses.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        if path.exists() && !path.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        read_marker(&path)?;
        // The lock file can be removed, and not every file system locks a directory. So lock both.
        let handle = File::open(&path)?;
        if let Err(refused @ TryLockError::WouldBlock) = handle.try_lock() {
            return Err(lock_error(refused));
        }
        let lock = open_file(&path.join(LOCK))?;
        lock.try_lock().map_err(lock_error)?;
        let known = read_marker(&path)?;
        let identity = known.unwrap_or_else(|| fastrand::u64(..));
        let (failures, is_failing) = Default::default();
        let directory = Self { path, identity, handle, lock, failures, is_failing };
        if known.is_none() {
            directory.save_marker()?;
        }
        Ok(directory)
    }

    /// Gives it the identity of a server that is running already, which thus keeps it after a restart.
    pub(super) fn take_identity(&mut self, identity: u64) -> io::Result<()> {
        if self.identity == identity {
            return Ok(());
        }
        let manifests = self.generations()?.into_iter().filter_map(|it| self.manifest(it).ok()?);
        if manifests.filter_map(|it| it.share).any(|share| !share.owners.is_empty()) {
            let problem =
                "it holds rows that a pool finds only on a server that is started with it";
            return Err(io::Error::new(ErrorKind::AlreadyExists, problem));
        }
        self.identity = identity;
        self.save_marker()
    }

    fn save_marker(&self) -> io::Result<()> {
        let marker = format!("ferrow-cache {VERSION}\nidentity {:016x}\n", self.identity);
        self.replace(MARKER, marker.as_bytes())
    }

    /// Lets another server have the directory, even if a forked child shares the lock.
    pub(crate) fn unlock(&self) {
        _ = self.lock.unlock();
        _ = self.handle.unlock();
    }

    /// Four fifths of the free space and of what caches take here now.
    pub(crate) fn default_budget(&self) -> io::Result<u64> {
        let disk = fstatvfs(&self.handle)?;
        let own: u64 = self.generations()?.into_iter().map(|it| self.bytes_of(it)).sum();
        Ok((disk.blocks_available() * disk.fragment_size() + own) / 5 * 4)
    }

    /// What the files of one cache take.
    pub(crate) fn bytes_of(&self, generation: u64) -> u64 {
        let files = ENDINGS.map(|ending| self.path.join(file_name(generation, ending)));
        files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum()
    }

    /// It is `None` only if there is no such file, so that the cache's other files are leftovers.
    pub(crate) fn manifest(&self, generation: u64) -> io::Result<Option<Manifest>> {
        let file = file_name(generation, MANIFEST);
        match self.load::<Manifest<StoredShare>>(&file)?.map(Manifest::convert) {
            Some(manifest) if manifest.generation != generation => Err(damaged(&file)),
            found => Ok(found),
        }
    }

    pub(crate) fn creator(&self, generation: u64) -> io::Result<User> {
        Ok(self.load(&file_name(generation, CREATOR))?.unwrap_or_default())
    }

    /// The creator is saved first, so that no crash makes another user's cache the owner's.
    pub(crate) fn save_manifest(&self, manifest: &Manifest, creator: User) -> io::Result<()> {
        if creator != User::OWNER {
            self.save(&file_name(manifest.generation, CREATOR), &creator)?;
        }
        self.save(
            &file_name(manifest.generation, MANIFEST),
            &manifest.clone().convert::<StoredShare>(),
        )
    }

    /// Like [`save`](Self::save), without waiting for the disk.
    pub(super) fn save_unsynced(&self, name: &str, value: &impl Encode) -> io::Result<()> {
        self.write_and_rename(name, &record(value), |_| Ok(()))
    }

    /// Removes a cache's files. Once this returns, no crash brings it back.
    pub(crate) fn remove(&self, generation: u64) -> io::Result<()> {
        for ending in ENDINGS {
            match fs::remove_file(self.path.join(file_name(generation, ending))) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                other => other?,
            }
            // Even if it was gone, since an earlier attempt may have failed just here.
            if ending == MANIFEST {
                self.handle.sync_all()?;
            }
        }
        Ok(())
    }

    pub(crate) fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// Counts a write that failed, and logs the first of a series.
    pub(crate) fn track<T>(&self, outcome: io::Result<T>) -> Result<T, Decline> {
        let was_failing = self.is_failing.swap(outcome.is_err(), Relaxed);
        outcome.map_err(|cause| {
            self.failures.fetch_add(1, Relaxed);
            if !was_failing {
                tracing::error!(directory = ?self.path, %cause, "cannot write to the spill directory");
            }
            Decline::DiskFailed(cause.to_string())
        })
    }

    /// Of every cache that has a file here.
    pub(crate) fn generations(&self) -> io::Result<BTreeSet<u64>> {
        let mut generations = BTreeSet::new();
        for entry in fs::read_dir(&self.path)? {
            let file = entry?.file_name().to_string_lossy().into_owned();
            let digits = file.strip_prefix("ferrow-").and_then(|rest| rest.get(..16));
            let generation = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
            generations.extend(
                generation.filter(|&it| ENDINGS.iter().any(|end| file_name(it, end) == file)),
            );
        }
        Ok(generations)
    }

    pub(super) fn open_file(&self, name: &str) -> io::Result<File> {
        open_file(&self.path.join(name))
    }

    pub(super) fn save(&self, name: &str, value: &impl Encode) -> io::Result<()> {
        self.replace(name, &record(value))
    }

    /// A damaged file reads as empty, and `loss` is logged.
    pub(super) fn load_or_default<T: Decode<()> + Default>(
        &self,
        name: &str,
        loss: &str,
    ) -> io::Result<T> {
        match self.load(name) {
            Err(cause) if cause.kind() == ErrorKind::InvalidData => {
                tracing::error!(%cause, "{loss}");
                Ok(T::default())
            }
            record => Ok(record?.unwrap_or_default()),
        }
    }

    /// It is `None` if the file is missing.
    pub(super) fn load<T: Decode<()>>(&self, name: &str) -> io::Result<Option<T>> {
        let record = match read_whole(&self.path.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            record => record?,
        };
        let whole =
            record.split_last_chunk().filter(|(it, sum)| checksum(it).to_le_bytes() == **sum);
        let value = whole.and_then(|(encoded, _)| protocol::decode(encoded).ok());
        value.map(Some).ok_or_else(|| damaged(name))
    }

    /// After any crash the file has all of its old contents or all of the new.
    fn replace(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        self.write_and_rename(name, contents, File::sync_all)?;
        self.handle.sync_all()
    }

    fn write_and_rename(
        &self,
        name: &str,
        contents: &[u8],
        before_renaming: fn(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let unfinished = format!("{name}-new");
        let mut file = self.open_file(&unfinished)?;
        file.set_len(0)?;
        file.write_all(contents)?;
        before_renaming(&file)?;
        fs::rename(self.path.join(unfinished), self.path.join(name))
    }
}

/// A value with its checksum.
fn record(value: &impl Encode) -> Vec<u8> {
    let mut record = protocol::encode(value);
    record.extend(checksum(&record).to_le_bytes());
    record
}

/// Nothing that a user typed is part of a file's name.
pub(super) fn file_name(generation: u64, ending: &str) -> String {
    format!("ferrow-{generation:016x}.{ending}")
}

fn damaged(name: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the file {name:?} is damaged"))
}

fn lock_error(error: TryLockError) -> io::Error {
    match error {
        TryLockError::WouldBlock => {
            io::Error::new(ErrorKind::ResourceBusy, "another server is already running on it")
        }
        TryLockError::Error(cause) => cause,
    }
}

fn read_whole(path: &Path) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    File::open(path)?.take(RECORD_BYTES).read_to_end(&mut contents)?;
    Ok(contents)
}

fn open_file(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
    options.open(path)
}

/// The server's identity, unless the directory is new.
fn read_marker(directory: &Path) -> io::Result<Option<u64>> {
    let marker = match read_whole(&directory.join(MARKER)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        marker => marker?,
    };
    let text = String::from_utf8_lossy(&marker);
    let words: Vec<_> = text.split_whitespace().collect();
    let version = words.strip_prefix(&["ferrow-cache"]).and_then(|rest| rest.first()?.parse().ok());
    let identity = words.get(3).and_then(|digits| u64::from_str_radix(digits, 16).ok());
    match (version, identity) {
        (Some(VERSION), Some(identity)) => Ok(Some(identity)),
        (Some(newer @ 2..), _) => Err(io::Error::new(
            ErrorKind::Unsupported,
            format!("it is in the newer format {newer}, and this version reads format {VERSION}"),
        )),
        _ => Err(io::Error::new(
            ErrorKind::InvalidData,
            format!("its file {MARKER:?} is damaged; remove that file if this version wrote it"),
        )),
    }
}
