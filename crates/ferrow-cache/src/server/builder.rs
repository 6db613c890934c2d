//! A server's settings, which are checked before anything starts.

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, fs, io};

use ferrow_core::{Secret, Transport};
use nix::sys::resource::{Resource, getrlimit};

use super::Server;
use super::disk::Directory;
use super::entrances::Entrances;
use super::identity;
use super::service::Service;
use super::topology::Placement;
use crate::Error;
use crate::container::Container;

/// The kernel's default for `vm.max_map_count`.
const USUAL_MAPPINGS: u64 = 65_530;

/// The settings of a [`Server`].
#[must_use]
pub struct ServerBuilder {
    transport: Box<dyn Transport>,
    memory_bytes: Option<u64>,
    spill_directory: Option<PathBuf>,
    home: Option<PathBuf>,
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
            home: None,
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
        Self { home: Some(directory.into()), ..self }
    }

    /// Lets local clients have the server [listen](crate::Client::listen) on a network, and tells
    /// them `secret`, which must be its transport's.
    #[doc(hidden)]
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

    /// Makes the server stop once it has had no client for this long.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    /// Reads memory limits and NUMA nodes from the `proc` and `sys` below `root`, in place of `/`.
    #[doc(hidden)]
    pub fn system_root(self, root: impl Into<PathBuf>) -> Self {
        Self { system_root: root.into(), ..self }
    }

    /// Makes the server, with the caches that its spill directory holds. It listens wherever its
    /// transport already does.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting that makes no sense, [`Error::SpillDirectory`], or when
    /// the process is out of descriptors or threads.
    pub fn build(self) -> Result<Server, Error> {
        if self.workers == Some(0) {
            return Err(Error::Invalid("a server needs at least one worker".into()));
        }
        if self.disk_bytes.is_some() && self.spill_directory.is_none() {
            return Err(Error::Invalid("a disk budget needs a spill directory".into()));
        }
        let unusable = |cause| Error::SpillDirectory {
            path: self.spill_directory.clone().unwrap_or_default(),
            cause,
        };
        let directory =
            self.spill_directory.as_deref().map(Directory::open).transpose().map_err(unusable)?;
        let space: io::Result<_> = directory.as_ref().map_or(Ok(0), Directory::space_bytes);
        let container = Container::under(&self.system_root);
        let limits = [
            self.memory_bytes.unwrap_or_else(|| container.limit_or_guess() / 2),
            self.disk_bytes.unwrap_or(space.map_err(unusable)? / 5 * 4),
            self.descriptors(),
        ];
        let identity = match (&directory, &self.home) {
            (Some(directory), _) => directory.identity,
            (None, Some(home)) => {
                identity::of(home).map_err(Error::io("find the server's home directory"))?
            }
            (None, None) => fastrand::u64(..),
        };
        let placement = Placement::detect(&self.system_root, self.workers);
        let service = Service::new(
            limits,
            container,
            directory,
            identity.max(1),
            placement,
            self.claim_patience,
            self.join_patience,
        );
        service.directory.iter().try_for_each(|it| service.restore(it)).map_err(unusable)?;
        Server::start(self.transport, service, Entrances::new(self.secret), self.idle_timeout)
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

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("memory_bytes", &self.memory_bytes)
            .field("spill_directory", &self.spill_directory)
            .finish_non_exhaustive()
    }
}
