//! Requests and replies, and their encoding.
//!
//! A message's metadata is one request or reply, and its payload is ids or rows. Its tag is the
//! request's number, which every reply repeats. Requests are answered in order. A variant's
//! position is its code, so new ones go at the end. `docs/formats/cache-protocol.md` says how else the
//! protocol may grow.

mod codec;
#[cfg(test)]
mod golden;
mod refusal;
pub(crate) mod row_stream;
mod share;
mod values;

pub(crate) use bincode::{Decode, Encode};
use ferrow_core::RegionHandle;

pub(crate) use self::codec::{decode, decode_request, encode, pack_ids, unpack_ids};
pub(crate) use self::refusal::Refusal;
pub(crate) use self::share::{LAST_GENERATION, MAX_MEMBERS, Scope, generation_now};
use crate::format::sequence::Sequence;
use crate::model::{
    CacheInfo, CacheOptions, Cookie, Key, Layout, Owner, Schema, ServerInfo, SessionInfo, Share,
    Stored,
};

/// What a client connects with: a version of two bytes, and the service. The server ignores
/// whatever follows, where a later release says what more it understands.
pub(crate) const GREETING: &[u8] = b"\x02\x00ferrow-cache";
/// The most ids or rows in one message. This bounds the work that empty rows cause.
pub(crate) const MAX_IDS: usize = 64 << 10;
/// A reply to `Present` covers fewer than twice this many ids.
pub(crate) const PRESENT_IDS: usize = 1 << 19;
/// The most bytes of rows in one `Put`.
pub(crate) const PUT_BYTES: usize = 1 << 20;
/// How many `Put`s travel ahead of their replies. A staging block has room for as many.
pub(crate) const PUT_WINDOW: usize = 8;
/// The region that a fetch by RMA writes to has this many slots, of this size.
pub(crate) const SLOTS: u64 = 4;
pub(crate) const SLOT_BYTES: usize = 1 << 20;
/// A list of runs in one message takes no new entry past this. The largest still fits after it.
pub(crate) const LIST_BYTES: usize = 20 << 10;
/// The same for a list of caches, each of which may name every member of a pool twice.
pub(crate) const PAGE_BYTES: usize = 4 << 10;

/// A client's number for one attachment to one generation of a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub(crate) struct HandleId(pub(crate) u64);

#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Request {
    /// Answered by `Done`, and never by a worker.
    Ping,
    /// Answered by `Server`.
    Server,
    /// Answered by `Done` once every cache is durable.
    FlushAll,
    /// Like `FlushAll`, and then the server ends.
    Stop,
    /// Answered by `Created`.
    CreateSession(String),
    /// Answered by `Sessions`: the next few by name, or none at the end.
    ListSessions { after: String },
    /// Answered by `Dropped`.
    DropSession(String),
    /// Answered by `Caches`: the next few by key, or none at the end.
    List { after: Option<Key> },
    /// Answered by `Cache`.
    Stat(Key),
    /// Answered by `Dropped`.
    Drop(Key),
    /// Gives the handle its meaning. Answered by `Attached`.
    Attach(HandleId, Target),
    /// Offers the staging block whose descriptor it carries. Answered by `Done`.
    Stage,
    /// Gives up the `Fetch` that has the same number, and those before it. Not answered.
    Cancel,
    /// Something about the cache that the handle is attached to.
    On(HandleId, Operation),
    /// Drops the caches in `scope` up to a pool's generation, and keeps a tombstone. Answered by
    /// `Dropped`.
    DropScope { scope: Scope, through: u64 },
    /// The payload is scopes. Answered by `Tombstones`.
    Tombstones,
    /// Takes clients at this address too. Answered by `Listening`.
    Listen(String),
    /// Frees the oldest slot of the `FetchInto` that has the same number. Not answered.
    FreeSlot,
    /// Drops a recomputable cache, unless it is open or was used after that time. Answered by
    /// `Dropped` if it did, and otherwise by `Done`.
    Prune { generation: u64, last_used_micros: u64 },
    /// Raises the budgets, and gives a first spill directory. Answered by `Done`.
    Configure {
        memory_bytes: Option<u64>,
        spill_directory: Option<Vec<u8>>,
        disk_bytes: Option<u64>,
    },
    /// Answered by `Pass`, for the server's owner.
    Pass,
    /// Makes this connection the owner's, as the one is that got the pass. Answered by `Done`.
    ShowPass(Vec<u8>),
}

/// What a handle is to be attached to.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub(crate) enum Target {
    Existing(Key),
    /// The cache with this key, which is created if there is none.
    Created {
        key: Key,
        options: CacheOptions,
        assigns_ids: bool,
    },
    /// A load in progress, to add to it.
    Load(Key, Cookie),
    /// What the handle meant on an earlier connection.
    Generation(u64),
    /// A pool's cache. If this server has none, it starts a generation later than `after`.
    FirstShare {
        key: Key,
        options: CacheOptions,
        assigns_ids: bool,
        owners: Vec<u64>,
        weights: Vec<Owner>,
        after: u64,
    },
    /// This server's share of a pool's cache, which is created if there are `options`.
    Share {
        key: Key,
        options: Option<CacheOptions>,
        assigns_ids: bool,
        share: Share,
    },
}

#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Operation {
    /// Ends the attachment, with its claims, and gives up its load. Not answered.
    Close,
    /// Adds to the counts of hits and misses. Not answered.
    Report { hits: u64, misses: u64 },
    /// Answered by `Cache`.
    Stat,
    /// Answered by `Cache`, once the cache is not loading or a short while has passed.
    AwaitReady,
    /// Asks for descriptors, apart from the `segments` that the client has from `run`. Answered
    /// by `Mapped`.
    Map { run: u64, segments: u32 },
    /// The payload is ids. Answered by `Rows`, as many as it takes.
    Fetch,
    /// Answered by `Stored`.
    Put(Put),
    /// Ends a load, or a share of a pool's load that had `pool_rows` in all. Answered by `Cache`.
    Finish { pool_rows: u64 },
    /// Leaves a load to its other holders. Answered by `Done`.
    Leave,
    /// Asks which ids from `first` to `last` have rows. Answered by `Present`.
    Present { first: u64, last: u64 },
    /// The payload is ids. Answered by `Claimed`; with `waits`, only once some row is the
    /// caller's, none is another's, or a short while has passed.
    Claim { waits: bool },
    /// Gives up the claims on the ids in the payload. Answered by `Done`.
    Release,
    /// Has the server check a row that could not be read. Answered by `Done`.
    Verify { id: u64 },
    /// Answered by `Done`.
    SetSchema(Schema),
    /// Answered by `Schema`.
    Schema,
    /// Answered by `Done`.
    SetWritable(bool),
    /// Answered by `Done` once the rows are durable.
    Flush,
    /// Keeps the handle's claims from lapsing, as a put does. Not answered.
    Progress,
    /// Like `Fetch`, by RMA into the region with this handle. Answered by `RmaWritten`, for each slot.
    FetchInto([u8; RegionHandle::BYTES]),
    /// Answered by `Done`, which carries the descriptor of the cache's counters if it has any.
    Counters,
    /// Answered by `Done`.
    Describe { program: String, total_rows: Option<u64> },
    /// Names the process that created the cache. Not answered.
    Creator(String),
    /// Adds to the time that rows took to compute. Not answered.
    Computed { rows: u64, nanos: u64 },
    /// Answered by `Done`, which carries the descriptor of the segment with this number.
    Segment(u32),
}

/// Rows for a cache. The payload is their ids, unless the server assigns them, and then their
/// bytes, unless those are staged.
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct Put {
    pub(crate) rows: PutRows,
    pub(crate) staged: Option<Staged>,
}

#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum PutRows {
    Whole(Vec<Run>),
    /// A part of one row, from `offset` on. A row's parts come in order.
    Piece {
        layout: Layout,
        offset: u64,
    },
}

/// Bytes in the connection's staging block.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub(crate) struct Staged {
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
}

impl Staged {
    pub(crate) fn new(offset: usize, bytes: usize) -> Self {
        Self { offset: offset as u64, bytes: bytes as u64 }
    }
}

/// Consecutive rows with one encoded layout, or consecutive misses.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub(crate) struct Run {
    pub(crate) rows: u32,
    pub(crate) layout: Option<Vec<u8>>,
}

#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Reply {
    Refused(Refusal),
    Done,
    Server(Box<ServerInfo>),
    Created(bool),
    Sessions(Vec<SessionInfo>),
    Dropped {
        caches: u64,
    },
    Caches(Vec<CacheInfo>),
    Cache(Box<CacheInfo>),
    /// The cookie goes to the creator of a load, and to those who showed it.
    Attached {
        info: Box<CacheInfo>,
        created: bool,
        cookie: Option<Cookie>,
    },
    Mapped(Mapped),
    Rows(Vec<Run>),
    Stored(Stored),
    /// The payload is the first and last id of each run of rows. More may follow the last.
    Present {
        more: bool,
    },
    /// The payload is a [`ClaimStatus`] for each id.
    Claimed,
    Schema(Option<Schema>),
    Listening {
        address: String,
        secret: Vec<u8>,
    },
    /// The notice of a write. The parts' payloads lie end to end in the slot of this sequence number.
    RmaWritten {
        sequence: u64,
        parts: Vec<RmaPart>,
    },
    /// The payload is the generation up to which each scope is dropped.
    Tombstones,
    Pass(Vec<u8>),
}

/// A reply to a fetch, encoded, and the length of the payload that it would have had.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub(crate) struct RmaPart {
    pub(crate) reply: Vec<u8>,
    pub(crate) bytes: u32,
}

/// Carries the descriptors of the index, of the spilled rows if there are any, and of as many
/// segments as fit, from `first_segment` on.
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) struct Mapped {
    pub(crate) run: u64,
    pub(crate) first_segment: u32,
    pub(crate) segments: u32,
    pub(crate) index_is_on_disk: bool,
    pub(crate) spills: bool,
    pub(crate) common: Option<Layout>,
    pub(crate) sequence: Sequence,
}

/// The answer to a claim on one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClaimStatus {
    Present = 0,
    Yours = 1,
    Taken = 2,
}

impl Request {
    /// Whether it only tells the server something, and so need not wait for its turn.
    pub(crate) fn is_report(&self) -> bool {
        use Operation::{Computed, Creator, Progress, Report};
        matches!(self, Self::On(_, Report { .. } | Progress | Creator(_) | Computed { .. }))
    }

    pub(crate) fn waits_for_disk(&self) -> bool {
        use Operation::{Finish, Flush};
        matches!(
            self,
            Self::FlushAll
                | Self::Stop
                | Self::Configure { .. }
                | Self::On(_, Finish { .. } | Flush)
        )
    }
}

impl Operation {
    /// Whether only those who may write the cache may ask for it.
    pub(crate) fn changes_cache(&self) -> bool {
        use Operation::{Claim, Describe, Put, SetSchema, SetWritable};
        matches!(self, Put(_) | Claim { .. } | SetSchema(_) | SetWritable(_) | Describe { .. })
    }
}
