//! What a server reports.

use std::fmt;
use std::time::{Duration, SystemTime};

use ferrow_core::text::{printable, size};

use super::{CacheOptions, Key, Layout, Share, Usage};

/// Whether a cache can be read, and who may add to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheState {
    /// A [`Loader`](crate::Loader) is filling it. It cannot be read, and it goes if that fails.
    Loading,
    /// It was loaded, and is whole.
    Ready,
    /// It can be read, and takes rows with ids of the writer's choice.
    Writable,
    /// Like `Writable`, with writing switched off.
    ReadOnly,
}

impl CacheState {
    /// Whether the cache is of the kind whose ids the server assigns.
    pub fn assigns_ids(self) -> bool {
        matches!(self, Self::Loading | Self::Ready)
    }
}

impl fmt::Display for CacheState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Loading => "loading",
            Self::Ready => "ready",
            Self::Writable => "writable",
            Self::ReadOnly => "read-only",
        })
    }
}

/// One cache, at one moment. For a pool, counts and sizes are summed over the members that answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheInfo {
    /// Its session, name and fingerprint.
    pub key: Key,
    /// Tells this creation of the cache from any other with the same key. A later one has a
    /// larger number, and a restart changes none.
    pub generation: u64,
    /// Whether it can be read and written.
    pub state: CacheState,
    /// Whether every row is written to disk.
    pub spills: bool,
    /// Whether it [may be dropped](CacheOptions::recomputable) while nobody has it open.
    pub recomputable: bool,
    /// The most memory that it may take, if it has a limit of its own.
    pub memory_limit_bytes: Option<u64>,
    /// How many rows it holds.
    pub rows: u64,
    /// How many of them are in the memory of each NUMA node, in the order of the nodes.
    pub rows_by_numa_node: Vec<u64>,
    /// The sum of their sizes.
    pub data_bytes: u64,
    /// What it counts against the memory budget, with its index.
    pub memory_bytes: u64,
    /// What it counts against the disk budget.
    pub disk_bytes: u64,
    /// The lowest and the highest id that it was given.
    pub id_bounds: Option<(u64, u64)>,
    /// The layout of its first row.
    pub layout: Option<Layout>,
    /// Whether every row has that layout.
    pub uniform: bool,
    /// How many times it is open.
    pub clients: u64,
    /// Rows that were asked for and found, since the server started.
    pub hits: u64,
    /// Rows that were asked for and not found.
    pub misses: u64,
    /// Rows that were offered and not stored.
    pub declined_rows: u64,
    /// Rows that were found damaged on disk, and became misses.
    pub damaged_rows: u64,
    /// When it was last open, by the server's clock. While it is open, that is now. It is
    /// [`SystemTime::UNIX_EPOCH`] if that is not known.
    pub last_used: SystemTime,
    /// The program that first [described](crate::Cache::describe) it, or else the name of the
    /// process that created it. It is any text, and is empty if neither is known.
    pub program: String,
    /// How many rows it has when it is full, if a client has [said](crate::Cache::describe).
    pub total_rows: Option<u64>,
    /// Its hits, times the mean [reported](crate::Cache::report_compute_time) time to compute a row.
    pub time_saved: Duration,
    /// The id of the user who created it, unless that was the server's owner: its own user, or a
    /// holder of its secret.
    pub creator: Option<u32>,
    /// What `last_used`, `program`, `total_rows` and `time_saved` follow from.
    pub(crate) usage: Usage,
    pub(crate) options: CacheOptions,
    pub(crate) share: Option<Share>,
    pub(crate) has_schema: bool,
}

impl CacheInfo {
    /// Brings the fields that follow from `usage` up to date.
    pub(crate) fn with_usage_shown(self) -> Self {
        Self {
            last_used: self.usage.last_used(),
            program: self.usage.program.clone(),
            total_rows: self.usage.total_rows,
            time_saved: self.usage.compute_time(self.hits),
            ..self
        }
    }

    /// The shares of one generation, as one cache.
    pub(crate) fn merge(shares: impl IntoIterator<Item = Self>) -> Option<Self> {
        let whole = shares.into_iter().reduce(|mut whole, share| {
            if matches!(share.state, CacheState::Loading | CacheState::ReadOnly) {
                whole.state = share.state;
            }
            whole.spills &= share.spills;
            whole.usage.merge(&share.usage);
            add(&mut whole.rows, share.rows);
            add(&mut whole.data_bytes, share.data_bytes);
            add(&mut whole.memory_bytes, share.memory_bytes);
            add(&mut whole.disk_bytes, share.disk_bytes);
            add(&mut whole.hits, share.hits);
            add(&mut whole.misses, share.misses);
            add(&mut whole.declined_rows, share.declined_rows);
            add(&mut whole.damaged_rows, share.damaged_rows);
            let sums = &mut whole.rows_by_numa_node;
            sums.resize(sums.len().max(share.rows_by_numa_node.len()), 0);
            sums.iter_mut().zip(share.rows_by_numa_node).for_each(|(sum, rows)| add(sum, rows));
            let bounds = whole.id_bounds.into_iter().chain(share.id_bounds);
            whole.id_bounds = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
            let layouts = whole.layout.as_ref().zip(share.layout.as_ref());
            whole.uniform &= share.uniform && layouts.is_none_or(|(a, b)| a == b);
            whole.layout = whole.layout.or(share.layout);
            whole.clients = whole.clients.max(share.clients);
            whole
        })?;
        Some(Self { generation: whole.pool_generation(), ..whole }.with_usage_shown())
    }

    pub(crate) fn is_prunable(&self) -> bool {
        self.recomputable && self.clients == 0 && self.state != CacheState::Loading
    }

    /// A pool knows a cache that was made on one server alone by its own generation.
    pub(crate) fn pool_generation(&self) -> u64 {
        self.share.as_ref().map_or(self.generation, |share| share.generation)
    }

    /// Whether it was made on its server alone, with rows that a pool has no right to replace.
    pub(crate) fn is_standalone(&self) -> bool {
        self.share.is_none()
            && (!self.recomputable || self.state.assigns_ids() || self.creator.is_some())
    }

    /// How many rows are in memory.
    pub fn rows_in_memory(&self) -> u64 {
        self.rows_by_numa_node.iter().sum()
    }

    /// How many rows are only on disk.
    pub fn rows_on_disk(&self) -> u64 {
        self.rows.saturating_sub(self.rows_in_memory())
    }

    /// The share of reads that were hits, from 0 to 1, if there were any reads.
    pub fn hit_rate(&self) -> Option<f64> {
        let reads = self.hits as f64 + self.misses as f64;
        (reads > 0.0).then(|| self.hits as f64 / reads)
    }

    /// The mean size of a row, or zero without rows.
    pub fn average_row_bytes(&self) -> u64 {
        self.data_bytes.checked_div(self.rows).unwrap_or(0)
    }
}

/// One session, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its name.
    pub name: String,
    /// How many caches it has.
    pub caches: u64,
}

/// A server, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerInfo {
    /// Tells it from other servers. It outlives restarts if the server has a spill directory, or
    /// was given a directory to [derive it from](crate::ServerBuilder::identity_from).
    pub identity: u64,
    /// A random number that is new each time that the server starts.
    pub run: u64,
    /// Its process id, on its own machine.
    pub pid: u32,
    /// The version of its library.
    pub version: String,
    /// How long it has run.
    pub uptime: Duration,
    /// The most shared memory that it will hold.
    pub memory_budget_bytes: u64,
    /// What it holds, with dropped caches that local clients still have open.
    pub memory_used_bytes: u64,
    /// Its spill directory, if it has one.
    pub disk: Option<DiskInfo>,
    /// How many caches it has.
    pub caches: u64,
    /// How many clients are connected, with the one that asks.
    pub clients: u64,
    /// How many worker threads it has.
    pub workers: u32,
    /// How many NUMA nodes they are spread over.
    pub numa_nodes: u32,
    /// The CPUs of the node that holds the rows which this client puts. A local client does best
    /// to run on them.
    pub preferred_cpus: Vec<u32>,
    /// The id of this client's user, unless it counts as the server's owner.
    pub user: Option<u32>,
}

impl ServerInfo {
    /// Adds the budgets of another member of the pool, and what is used of them.
    pub(crate) fn merge(mut self, other: Self) -> Self {
        add(&mut self.memory_budget_bytes, other.memory_budget_bytes);
        add(&mut self.memory_used_bytes, other.memory_used_bytes);
        self.disk = self.disk.into_iter().chain(other.disk).reduce(|mut disk, other| {
            add(&mut disk.budget_bytes, other.budget_bytes);
            add(&mut disk.used_bytes, other.used_bytes);
            add(&mut disk.failures, other.failures);
            disk
        });
        self
    }
}

fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}

/// A server's spill directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskInfo {
    /// Its path, for people to read.
    pub directory: String,
    /// The most that the server will keep there.
    pub budget_bytes: u64,
    /// What it keeps there.
    pub used_bytes: u64,
    /// How many writes have failed.
    pub failures: u64,
}

/// What became of the rows of a put.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stored {
    /// Rows that were stored.
    pub added: u64,
    /// Rows that the cache already had, with the same bytes.
    pub present: u64,
    /// Rows that were not stored. They stay misses.
    pub declined: u64,
    /// Why the last of those was not.
    pub reason: Option<Decline>,
}

impl Stored {
    pub(crate) fn decline(&mut self, rows: usize, reason: Decline) {
        self.declined += rows as u64;
        self.reason = Some(reason);
    }

    pub(crate) fn absorb(&mut self, later: Self) {
        self.added += later.added;
        self.present += later.present;
        self.declined += later.declined;
        self.reason = later.reason.or(self.reason.take());
    }
}

/// Why a row was not stored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Decline {
    /// The server's memory budget, of this many bytes, is spent.
    #[error("the memory budget of {} was reached", size(*.0))]
    MemoryBudget(u64),
    /// The cache's own limit, of this many bytes, is reached.
    #[error("the cache's memory limit of {} was reached", size(*.0))]
    CacheLimit(u64),
    /// The machine or the container is short of free memory, whatever the budget says.
    #[error("free memory ran low on the server's machine or in its container")]
    LowHeadroom,
    /// The server's disk budget, of this many bytes, is spent.
    #[error("the disk budget of {} was reached", size(*.0))]
    DiskBudget(u64),
    /// The disk is full or failing.
    #[error("the spill directory could not be written ({})", printable(.0))]
    DiskFailed(String),
    /// Caches hold as many descriptors and mappings as the server can spare, which is this many.
    #[error("the server's {0} descriptors for caches were used up")]
    Descriptors(u64),
    /// The system would not give the server memory.
    #[error("the server could not get shared memory ({})", printable(.0))]
    System(String),
    /// Writing is switched off.
    #[error("writing is switched off")]
    WritingOff,
    /// No member of the pool could take the row just then.
    #[error("the row's owner in the pool could not take it")]
    OwnerAway,
}
