//! Taking a put apart, trusting nothing in it.

use std::sync::Arc;

use bytes::Bytes;
use ferrow_core::internal;
use ferrow_shm::Staging;

use super::answer::job;
use super::handle::Handle;
use super::store::{LongRow, Offer, Store, Workspace};
use super::workers::{Job, Worker};
use crate::protocol::{self, MAX_IDS, PUT_BYTES, Put, PutRows, Refusal, Reply, Run, Staged};
use crate::{CacheState, Layout, Stored};

/// The network thread copies no more than this for one put, as for one part of a fetch.
const AT_ONCE_BYTES: usize = 256 << 10;

/// A put with all that it takes to carry it out.
pub(super) struct Delivery {
    pub(super) handle: Arc<Handle>,
    /// Whether the handle holds the cookie.
    pub(super) is_load: bool,
    pub(super) staging: Option<Arc<Staging>>,
    pub(super) put: Put,
    pub(super) payload: Bytes,
}

impl Delivery {
    /// Stores a short put here and now, if that is only a copy. Waking a worker would take longer.
    pub(super) fn store_at_once(&self, node: usize) -> Option<Stored> {
        let (ids, inline) = self.split().ok()?;
        let offer = self.offer(&ids, inline, node)?;
        if offer.bytes.saturating_add(offer.rows.saturating_mul(size_of::<u64>())) > AT_ONCE_BYTES {
            return None;
        }
        let stored = self.handle.entry.try_store(|store| {
            store.has_memory_ready(&offer).then(|| self.put_straight(store, &offer, inline))?
        })?;
        self.conclude(&ids, &stored);
        Some(stored)
    }

    /// For a worker. A load does not outlive a put that fails.
    pub(super) fn into_job(self) -> Job {
        job(move |worker| {
            let stored = self.store(worker);
            if let Err(refusal) = &stored
                && self.is_load
            {
                worker.service.fail_load(&self.handle.entry, refusal);
            }
            stored.map(Reply::Stored)
        })
    }

    fn store(
        &self,
        Worker { workspace, staged: copy, .. }: &mut Worker,
    ) -> Result<Stored, Refusal> {
        let (ids, inline) = self.split()?;
        let mut stored = Stored::default();
        let is_over = self.handle.entry.with_store(|store| {
            let offer = self.offer(&ids, inline, workspace.node);
            let is_over = match offer.and_then(|offer| self.put_straight(store, &offer, inline)) {
                Some(all) => {
                    stored = all;
                    true
                }
                None => {
                    let bytes = self.private_bytes(inline, copy)?;
                    self.deliver(
                        store,
                        self.has_ids().then_some(&ids),
                        bytes,
                        workspace,
                        &mut stored,
                    )?
                }
            };
            workspace.errand = store.take_errand();
            Ok(is_over)
        });
        self.conclude(if is_over == Ok(false) { &[] } else { &ids }, &stored);
        is_over.map(|_| stored)
    }

    /// Ends the claims on the ids that have been dealt with, and counts what was declined.
    fn conclude(&self, settled: &[u64], stored: &Stored) {
        self.handle.entry.claims.lock().settle(self.handle.claimant, settled);
        let mut status = self.handle.entry.status();
        status.declined_rows += stored.declined;
        if stored.added + stored.declined > 0 {
            status.is_declining = stored.declined > 0;
        }
    }

    fn has_ids(&self) -> bool {
        !self.is_load || self.handle.entry.is_share()
    }

    /// The ids, and the rest of the payload.
    fn split(&self) -> Result<(Vec<u64>, &[u8]), Refusal> {
        if !self.is_load && self.handle.entry.state() == CacheState::Loading {
            return Err(Refusal::WrongCookie);
        }
        let rows = match &self.put.rows {
            PutRows::Whole(runs) => runs.iter().map(|run| run.rows as usize).sum(),
            PutRows::Piece { .. } => 1,
        };
        if rows > MAX_IDS {
            return Err(Refusal::Invalid(format!("a put holds at most {MAX_IDS} rows")));
        }
        let split =
            self.payload.split_at_checked(if self.has_ids() { rows * size_of::<u64>() } else { 0 });
        let (ids, rest) = split.ok_or_else(|| Refusal::invalid("a put has fewer ids than rows"))?;
        Ok((protocol::unpack_ids(ids)?, rest))
    }

    /// The size of the rows, which are either staged or `inline`.
    fn bytes(&self, inline: &[u8]) -> Result<usize, Refusal> {
        match self.put.staged {
            Some(Staged { bytes, .. }) if inline.is_empty() && bytes <= PUT_BYTES as u64 => {
                Ok(bytes as usize)
            }
            None if inline.len() <= PUT_BYTES => Ok(inline.len()),
            _ => Err(Refusal::Invalid(format!(
                "a put holds at most {PUT_BYTES} bytes, staged or inline"
            ))),
        }
    }

    /// The rows, if they are whole and of one layout.
    fn offer<'a>(&'a self, ids: &'a [u64], inline: &[u8], node: usize) -> Option<Offer<'a>> {
        let PutRows::Whole(runs) = &self.put.rows else { return None };
        let [Run { rows, layout: Some(encoded_layout) }] = &runs[..] else { return None };
        let (ids, bytes) = (self.has_ids().then_some(ids), self.bytes(inline).ok()?);
        Some(Offer { encoded_layout, rows: *rows as usize, ids, bytes, node })
    }

    fn put_straight(&self, store: &mut Store, offer: &Offer<'_>, inline: &[u8]) -> Option<Stored> {
        if self.handle.long_row.lock().is_some() {
            return None;
        }
        store.put_straight(offer, |out| match self.put.staged {
            Some(staged) => self.unstage(staged, out).is_ok(),
            None => {
                internal::copy(out, inline);
                true
            }
        })
    }

    /// The rows' bytes, which are brought into `copy` if they are staged.
    fn private_bytes<'a>(
        &self,
        inline: &'a [u8],
        copy: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Refusal> {
        let bytes = self.bytes(inline)?;
        let Some(staged) = self.put.staged else { return Ok(inline) };
        copy.resize(PUT_BYTES, 0);
        self.unstage(staged, &mut copy[..bytes]).map(|()| &copy[..bytes])
    }

    /// Copies the bytes to where the client cannot change them.
    fn unstage(&self, staged: Staged, out: &mut [u8]) -> Result<(), Refusal> {
        let staging =
            self.staging.as_ref().ok_or_else(|| Refusal::invalid("there is no staging block"))?;
        if !staging.read(staged.offset as usize, out) {
            return Err(Refusal::invalid("a put lies outside the staging block"));
        }
        Ok(())
    }

    /// Says whether it has dealt with the ids, as it has unless a row is still to be continued.
    fn deliver(
        &self,
        store: &mut Store,
        mut ids: Option<&[u64]>,
        mut bytes: &[u8],
        workspace: &mut Workspace,
        stored: &mut Stored,
    ) -> Result<bool, Refusal> {
        let mut long_row = self.handle.long_row.lock();
        let begun = long_row.take();
        if self.is_load
            && begun.is_some()
            && !matches!(self.put.rows, PutRows::Piece { offset: 1.., .. })
        {
            return Err(Refusal::invalid("a row has fewer bytes than its layout says"));
        }
        match &self.put.rows {
            PutRows::Whole(runs) => {
                for (layout, rows) in checked(runs, bytes.len())? {
                    let (run, rest) = bytes.split_at(rows * layout.row_bytes());
                    let run_ids = ids.as_mut().and_then(|ids| ids.split_off(..rows));
                    store.put(&layout, (rows, run_ids), run, workspace, stored)?;
                    bytes = rest;
                }
            }
            PutRows::Piece { layout, offset } => {
                let id = ids.map(|ids| ids[0]);
                if offset.saturating_add(bytes.len() as u64) > layout.row_bytes() as u64 {
                    return Err(Refusal::invalid("a row has more bytes than its layout says"));
                }
                let continues = |row: &LongRow| {
                    (row.id, &row.layout, row.received_bytes as u64) == (id, layout, *offset)
                };
                let mut row = match offset {
                    0 => store.begin(layout.clone(), id, workspace)?,
                    _ => begun
                        .filter(continues)
                        .ok_or_else(|| Refusal::invalid("a piece does not continue a row"))?,
                };
                store.extend(&mut row, bytes);
                if row.received_bytes < layout.row_bytes() {
                    *long_row = Some(row);
                    return Ok(false);
                }
                store.complete(row, workspace, stored)?;
            }
        }
        Ok(true)
    }
}

/// Each run's layout and count, if together they take just `bytes`.
fn checked(runs: &[Run], bytes: usize) -> Result<Vec<(Layout, usize)>, Refusal> {
    let decode = |run: &Run| {
        let encoded =
            run.layout.as_deref().ok_or_else(|| Refusal::invalid("a row has no layout"))?;
        Ok((Layout::decode(encoded)?, run.rows as usize))
    };
    let runs = runs.iter().map(decode).collect::<Result<Vec<_>, Refusal>>()?;
    let due: usize = runs.iter().map(|(layout, rows)| layout.row_bytes() * rows).sum();
    if due != bytes {
        return Err(Refusal::Invalid(format!("a put has {bytes} bytes, and its rows take {due}")));
    }
    Ok(runs)
}
