//! A server's settings, which are checked before anything starts.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{fmt, fs, io};

use ferrow_core::{Secret, Transport};
use ferrow_os::MemoryLimits;
use ferrow_runtime::Sleeper;
use nix::sys::resource::{Resource, getrlimit};

use super::event_loop::Server;
use super::net::{Listeners, StopHandle};
use super::ops::ServerState;
use crate::format::checksum::digest;
use crate::model::{self, Error};
use crate::protocol::encode;
use crate::store::{Directory, Store};

/// The kernel's default for `vm.max_map_count`.
const USUAL_MAPPINGS: u64 = 65_530;

/// The settings of a [`Server`].
#[must_use]
pub struct ServerBuilder {
    transport: Box<dyn Transport>,
    memory_bytes: Option<u64>,
    spill_directory: Option<PathBuf>,
    identity_from: Option<PathBuf>,
    secret: Option<Secret>,
    disk_bytes: Option<u64>,
    workers: Option<usize>,
    claim_patience: Duration,
    join_patience: Duration,
    idle_timeout: Option<Duration>,
    system_root: PathBuf,
}

impl ServerBuilder {
    pub(super) fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            transport,
            memory_bytes: None,
            spill_directory: None,
            identity_from: None,
            secret: None,
            disk_bytes: None,
            workers: None,
            claim_patience: Duration::from_secs(5),
            join_patience: Duration::from_secs(60),
            idle_timeout: None,
            system_root: "/".into(),
        }
    }

    /// Sets the most shared memory that rows and indexes take together. The default is half of
    /// the machine's memory, or of the tightest cgroup limit on this process if that is less.
    pub fn memory_budget(self, bytes: u64) -> Self {
        Self { memory_bytes: Some(bytes), ..self }
    }

    /// Writes rows to `directory` too, so that they need not fit in memory and outlive the server.
    /// It is made if it is missing.
    pub fn spill_directory(self, directory: impl Into<PathBuf>) -> Self {
        Self { spill_directory: Some(directory.into()), ..self }
    }

    /// Sets the most that is kept in the spill directory. The default is four fifths of the space
    /// that is free there, or already the server's, when it starts.
    pub fn disk_budget(self, bytes: u64) -> Self {
        Self { disk_bytes: Some(bytes), ..self }
    }

    /// Derives the server's identity from `directory`, such as that of its socket, and from the
    /// host's name. A pool then gives it the same rows after a restart. A spill directory holds an
    /// identity of its own, and without either each run is another server.
    pub fn identity_from(self, directory: impl Into<PathBuf>) -> Self {
        Self { identity_from: Some(directory.into()), ..self }
    }

    /// Lets local clients of the server's own user have it [listen](crate::Client::listen) on a
    /// network, and tells them `secret`, which must be its transport's.
    pub fn share_secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self }
    }

    /// Asks for this many worker threads. It gets at most four for each CPU, and the same number
    /// on each NUMA node. The default is one for each CPU, from 2 to 16.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Sets how long a client that has claimed rows may put none before others take them over.
    /// The default is five seconds.
    pub fn claim_patience(self, patience: Duration) -> Self {
        Self { claim_patience: patience, ..self }
    }

    /// Sets how long a load that every loader has left waits for another to join, before it is
    /// removed. The default is a minute.
    pub fn join_patience(self, patience: Duration) -> Self {
        Self { join_patience: patience, ..self }
    }

    /// Makes the server stop once it has had no client for this long. It goes on for as long as it
    /// holds rows that are neither [recomputable](crate::CacheOptions::recomputable) nor on disk.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    /// Reads memory limits and NUMA nodes from the `proc` and `sys` below `root`, in place of `/`.
    /// It serves a container that has them mounted elsewhere, and tests.
    pub fn system_root(self, root: impl Into<PathBuf>) -> Self {
        Self { system_root: root.into(), ..self }
    }

    /// Makes the server, with the caches that its spill directory holds. It listens wherever its
    /// transport already does.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting that makes no sense, and [`Error::Io`] when the spill
    /// directory cannot be used or the process is out of descriptors or threads.
    pub fn build(self) -> Result<Server, Error> {
        if self.workers == Some(0) {
            return Err(Error::Invalid("a server needs at least one worker".into()));
        }
        if self.disk_bytes.is_some() && self.spill_directory.is_none() {
            return Err(Error::Invalid("a disk budget needs a spill directory".into()));
        }
        let path = self.spill_directory.as_deref();
        let unusable =
            |cause| Error::directory(model::Directory::Spill, path.unwrap_or(Path::new("")), cause);
        let directory = path.map(Directory::open).transpose().map_err(unusable)?;
        let disk_bytes = directory.as_ref().map_or(Ok(0), Directory::default_budget);
        let identity = match (&directory, &self.identity_from) {
            (Some(directory), _) => directory.identity,
            (None, Some(path)) => {
                identity_of(path).map_err(Error::io("find the server's directory"))?
            }
            (None, None) => fastrand::u64(..),
        };
        let system = MemoryLimits::under(&self.system_root);
        let limits = [
            self.memory_bytes.unwrap_or_else(|| system.limit() / 2),
            self.disk_bytes.unwrap_or(disk_bytes.map_err(unusable)?),
            self.descriptors(),
        ];
        let nodes = ferrow_os::numa_nodes(&self.system_root);
        let sleeper = Sleeper::new().map_err(Error::io("start a server"))?;
        let state = ServerState {
            store: Store::open(limits, system, directory).map_err(unusable)?,
            stop: StopHandle::new(sleeper.waker()),
            identity: identity.max(1),
            run: fastrand::u64(1..),
            pass: Secret::random()?.expose().into(),
            started: Instant::now(),
            clients: 0.into(),
            workers: worker_count(&nodes, self.workers),
            nodes,
            claim_patience: self.claim_patience,
            join_patience: self.join_patience,
            join_deadlines: Default::default(),
        };
        let listeners = Listeners::new(self.secret);
        Server::start(self.transport, state.into(), sleeper, listeners, self.idle_timeout)
            .map_err(Error::io("start a server"))
    }

    /// What caches may hold. A quarter of the process's descriptors is left for clients, and each
    /// that a cache holds may cost three mappings.
    fn descriptors(&self) -> u64 {
        let open_files = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let mappings = fs::read_to_string(self.system_root.join("proc/sys/vm/max_map_count"));
        let mappings = mappings.ok().and_then(|text| text.trim().parse().ok());
        (open_files / 4 * 3).min(mappings.unwrap_or(USUAL_MAPPINGS) / 4)
    }
}

/// The default is at least two, so that one slow write leaves a worker free.
fn worker_count(nodes: &[Vec<u32>], wanted: Option<usize>) -> usize {
    let cpus = nodes.iter().map(Vec::len).sum::<usize>().max(1);
    wanted.unwrap_or(cpus.clamp(2, 16)).clamp(1, 4 * cpus).next_multiple_of(nodes.len())
}

/// Tells `directory` from any other, without leaving a file in it. Machines may share a name, or
/// start from one image with the directory in it, and hardly do both.
fn identity_of(directory: &Path) -> io::Result<u64> {
    let (metadata, host) = (directory.metadata()?, nix::unistd::gethostname()?);
    let created = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok(digest(&encode(&(host.as_bytes(), metadata.ino(), created))))
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("memory_bytes", &self.memory_bytes)
            .field("spill_directory", &self.spill_directory)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_gets_as_many_workers_as_the_next() {
        let count = |wanted| worker_count(&[vec![0, 1, 4, 5], vec![2, 3, 6, 7]], wanted);
        assert_eq!([None, Some(1), Some(5), Some(999)].map(count), [8, 2, 6, 32]);
        assert_eq!([1, 64].map(|cpus| worker_count(&[(0..cpus).collect()], None)), [2, 16]);
    }
}
