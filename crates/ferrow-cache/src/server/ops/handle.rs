//! One client's attachment to one cache, and the answers that need no worker.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use ferrow_core::Message;
use parking_lot::Mutex;

use super::ServerState;
use super::answer::{Answer, with_payload};
use crate::format::index::RowIndex;
use crate::format::view::Place;
use crate::model::{CacheState, Error};
use crate::protocol::{self, ClaimStatus, Mapped, PRESENT_IDS, Refusal, Reply};
use crate::store::{Account, Batch, Claimant, Entry};

/// Keeps its cache from being evicted for as long as the client or one of its jobs holds it.
pub(super) struct Handle {
    pub(super) entry: Arc<Entry>,
    pub(super) claimant: Claimant,
    /// A row that still lacks pieces, with its id unless the server assigns that.
    pub(super) partial_row: Mutex<Option<(Option<u64>, Batch)>>,
    /// Once the client maps the cache, its memory cannot be freed before the client lets go.
    mapped: OnceLock<Arc<Account>>,
}

impl Handle {
    /// The caller holds the catalog, so that the cache is not being dropped meanwhile.
    pub(super) fn new(entry: &Arc<Entry>) -> Arc<Self> {
        static CLAIMANTS: AtomicU64 = AtomicU64::new(0);
        entry.status().handles += 1;
        let (claimant, partial_row) = (Claimant(CLAIMANTS.fetch_add(1, Relaxed)), Mutex::default());
        Arc::new(Self { entry: entry.clone(), claimant, partial_row, mapped: OnceLock::new() })
    }

    /// The descriptors that a client lacks, who has `known` segments from the server's `run`.
    pub(super) fn map(
        &self,
        server: &ServerState,
        run: u64,
        known: u32,
    ) -> Result<Message, Refusal> {
        // First, so that the snapshot has all its segments.
        let sequence = self.entry.status().counts.sequence.clone();
        let snapshot = self.entry.snapshot()?;
        self.mapped.get_or_init(|| snapshot.account.clone());
        let first_segment = if run == server.run { known } else { 0 };
        let spilled = snapshot.view.spilled.as_ref().map(|rows| &rows.file);
        let segments = snapshot.segments.iter().skip(first_segment as usize);
        let shared = [&snapshot.index].into_iter().chain(spilled).chain(segments);
        let copies: Result<_, _> =
            shared.take(Message::MAX_DESCRIPTORS).map(|it| it.try_clone()).collect();
        let mapped = Mapped {
            run: server.run,
            first_segment,
            segments: snapshot.segments.len() as u32,
            index_is_on_disk: matches!(snapshot.view.index, RowIndex::Disk(_)),
            spills: spilled.is_some(),
            common: snapshot.view.common.clone(),
            sequence,
        };
        Ok(Message::from(Reply::Mapped(mapped))
            .with_descriptors(copies.map_err(Error::io("share a cache"))?))
    }

    pub(super) fn segment(&self, number: u32) -> Result<Message, Refusal> {
        let copy = self.entry.snapshot()?.segments.get(number as usize).map(|it| it.try_clone());
        let copy = copy.transpose().map_err(Error::io("share a cache"))?;
        Ok(Message::from(Reply::Done).with_descriptors(Vec::from_iter(copy)))
    }

    /// On a worker, waits until every row is durable, and fails if some are not on disk.
    pub(super) fn flush(&self) -> Result<Reply, Refusal> {
        self.entry.flush()?;
        match self.entry.status().counts.unsaved_rows {
            0 => Ok(Reply::Done),
            rows => {
                Err(Refusal::Disk(format!("it had no room for {rows} rows, which are in memory")))
            }
        }
    }

    /// The cache's shared counters. Without them the client reports its counts in messages.
    pub(super) fn counters(&self) -> Message {
        Message::from(Reply::Done).with_descriptors(Vec::from_iter(self.entry.share_counters()))
    }

    pub(super) fn claim(
        &self,
        server: &ServerState,
        ids: &[u64],
        waits: bool,
    ) -> Result<Answer, Refusal> {
        let (state, is_declining) = (self.entry.state(), self.entry.status().is_declining);
        if state.assigns_ids() {
            return Err(Refusal::WrongKind { assigns_ids: true });
        }
        // A put ends its claims after it has published its rows, so with the claims held first
        // a row is seen as one or the other.
        let mut claims = self.entry.claims.lock();
        let (snapshot, now) = (self.entry.snapshot()?, Instant::now());
        let status = |&id: &u64| match snapshot.view.place(id) {
            Some(_) => ClaimStatus::Present,
            // A row that will not be stored is not worth waiting for.
            None if is_declining || state == CacheState::ReadOnly => ClaimStatus::Yours,
            None => claims.claim(id, self.claimant, now, server.claim_patience),
        };
        let statuses = ids.iter().map(status).collect::<Vec<_>>();
        let is_worth_waiting =
            statuses.contains(&ClaimStatus::Taken) && !statuses.contains(&ClaimStatus::Yours);
        let reply = with_payload(
            &Reply::Claimed,
            statuses.into_iter().map(|it| it as u8).collect::<Vec<_>>(),
        );
        Ok(if waits && is_worth_waiting { Answer::Provisional(reply) } else { Answer::Now(reply) })
    }

    /// On a worker, finds the runs among the lowest ids from `first` to `last` that have rows.
    pub(super) fn present(&self, first: u64, last: u64) -> Result<Message, Refusal> {
        let snapshot = self.entry.snapshot()?;
        let view = &snapshot.view;
        let mut ids: Vec<u64> = Vec::new();
        let mut more = false;
        // Looking up every id is linear where rows are dense, and a scan where they are not.
        if last.saturating_sub(first) / 8 < self.entry.info().rows {
            ids.extend((first..=last).filter(|&id| view.place(id).is_some()).take(PRESENT_IDS));
            more = ids.len() == PRESENT_IDS;
        } else {
            let scanned = view.index.scan(|entries| {
                let present = entries.iter().filter(|(_, place)| Place(*place) != Place::LOST);
                ids.extend(present.map(|(id, _)| id).filter(|id| (first..=last).contains(id)));
                if ids.len() >= 2 * PRESENT_IDS {
                    ids.select_nth_unstable(PRESENT_IDS);
                    ids.truncate(PRESENT_IDS);
                    more = true;
                }
                Ok(())
            });
            scanned.map_err(Refusal::disk)?;
            ids.sort_unstable();
            ids.truncate(if more { PRESENT_IDS } else { usize::MAX });
        }
        let runs = ids.chunk_by(|id, next| id + 1 == *next);
        let bounds: Vec<_> = runs.flat_map(|run| [run[0], run[run.len() - 1]]).collect();
        Ok(with_payload(&Reply::Present { more }, protocol::pack_ids(&bounds)))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.entry.claims.lock().release_all(self.claimant);
        let mut status = self.entry.status();
        status.handles -= 1;
        status.usage.touch();
    }
}
