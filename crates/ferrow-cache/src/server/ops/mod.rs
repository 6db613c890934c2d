//! What each request does, and the workers that do the slow ones. Nothing here uses the transport.

mod answer;
mod dispatch;
mod fetch;
mod handle;
mod put;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferrow_core::support::Timers;
use parking_lot::Mutex;

pub(super) use self::answer::Answer;
pub(super) use self::dispatch::{Dispatcher, abandon};
pub(super) use self::fetch::Fetch;
#[cfg(any(test, fuzzing))]
pub(super) use self::workers::Worker;
pub(super) use self::workers::{Job, JobOutput, Workers, background};
use super::net::StopHandle;
use crate::model::{Directory, DiskInfo, Error, ServerInfo};
use crate::protocol::Refusal;
use crate::store::{Resource, Store, User};

/// What all of a server's clients and threads share.
pub(super) struct ServerState {
    pub(super) store: Arc<Store>,
    pub(super) stop: StopHandle,
    pub(super) identity: u64,
    /// Tells this run of the server from any other.
    pub(super) run: u64,
    /// Lets a holder of the secret be the owner on the local socket too, whoever its user is.
    pub(super) pass: Vec<u8>,
    pub(super) started: Instant,
    pub(super) clients: AtomicU64,
    /// The CPUs that the server may use, for each NUMA node that has some. It is never empty.
    pub(super) nodes: Vec<Vec<u32>>,
    /// A multiple of the number of nodes.
    pub(super) workers: usize,
    pub(super) claim_patience: Duration,
    pub(super) join_patience: Duration,
    /// When each load that every loader has left is given up, by its generation.
    pub(super) join_deadlines: Mutex<Timers<u64>>,
}

impl ServerState {
    /// Describes the server to a client whose rows go to `node`.
    pub(super) fn info(&self, node: usize, user: User) -> ServerInfo {
        let Store { budget, directory, catalog, .. } = &*self.store;
        ServerInfo {
            identity: self.identity,
            run: self.run,
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            uptime: self.started.elapsed(),
            memory_budget_bytes: budget.limit(Resource::Memory),
            memory_used_bytes: budget.used(Resource::Memory),
            disk: directory.get().map(|directory| DiskInfo {
                directory: directory.path.to_string_lossy().into_owned(),
                budget_bytes: budget.limit(Resource::Disk),
                used_bytes: budget.used(Resource::Disk),
                failures: directory.failures(),
            }),
            caches: catalog.lock().visible().count() as u64,
            clients: self.clients.load(Relaxed),
            workers: self.workers as u32,
            numa_nodes: self.nodes.len() as u32,
            preferred_cpus: self.nodes[node].clone(),
            user: user.0,
        }
    }

    /// Blocks to raise the budgets, and to take a first spill directory.
    fn configure(
        &self,
        memory_bytes: Option<u64>,
        spill_directory: Option<PathBuf>,
        disk_bytes: Option<u64>,
    ) -> Result<(), Refusal> {
        self.store.budget.raise(Resource::Memory, memory_bytes.unwrap_or(0));
        if let Some(path) = spill_directory {
            let started = self.store.start_spilling(&path, disk_bytes, self.identity);
            started.map_err(|cause| Error::directory(Directory::Spill, &path, cause))?;
        }
        if self.store.directory.get().is_some() {
            self.store.budget.raise(Resource::Disk, disk_bytes.unwrap_or(0));
        }
        Ok(())
    }
}
