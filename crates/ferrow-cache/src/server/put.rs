//! Taking a put apart, trusting nothing in it.

use std::sync::Arc;

use bytes::Bytes;
use ferrow_shm::Staging;

use super::handle::Handle;
use super::store::{LongRow, Store, Workspace};
use super::workers::Worker;
use crate::checksum::checksum;
use crate::protocol::{self, MAX_IDS, PUT_BYTES, Put, PutRows, Refusal, Run, Staged};
use crate::{CacheState, Layout, Stored};

/// A put with all that a worker needs to carry it out.
pub(super) struct Delivery {
    pub(super) handle: Arc<Handle>,
    /// Whether the handle holds the cookie.
    pub(super) is_load: bool,
    pub(super) staging: Option<Arc<Staging>>,
    pub(super) put: Put,
    pub(super) payload: Bytes,
}

impl Delivery {
    pub(super) fn store(self, worker: &mut Worker) -> Result<Stored, Refusal> {
        let (entry, mut stored) = (&self.handle.entry, Stored::default());
        if !self.is_load && entry.state() == CacheState::Loading {
            return Err(Refusal::WrongCookie);
        }
        let has_ids = !self.is_load || entry.is_share();
        let outcome = self.split(has_ids).and_then(|(ids, inline)| {
            let bytes = match self.put.staged {
                Some(staged) if inline.is_empty() => self.unstage(staged, &mut worker.staged)?,
                None if inline.len() <= PUT_BYTES => inline,
                _ => return Err(too_long()),
            };
            let given = has_ids.then_some(&ids[..]);
            let is_over = entry.with_store(|store| {
                self.deliver(store, given, bytes, &mut worker.workspace, &mut stored)
            });
            let settled = if is_over == Ok(false) { &[] } else { &ids[..] };
            entry.claims.lock().settle(self.handle.claimant, settled);
            is_over
        });
        let mut status = entry.status();
        status.declined_rows += stored.declined;
        if stored.added + stored.declined > 0 {
            status.is_declining = stored.declined > 0;
        }
        drop(status);
        outcome.map(|_| stored)
    }

    /// The ids, and the rest of the payload.
    fn split(&self, has_ids: bool) -> Result<(Vec<u64>, &[u8]), Refusal> {
        let rows = match &self.put.rows {
            PutRows::Whole(runs) => runs.iter().map(|run| run.rows as usize).sum(),
            PutRows::Piece { .. } => 1,
        };
        if rows > MAX_IDS {
            return Err(Refusal::Invalid(format!("a put holds at most {MAX_IDS} rows")));
        }
        let split =
            self.payload.split_at_checked(if has_ids { rows * size_of::<u64>() } else { 0 });
        let (ids, rest) = split.ok_or_else(|| Refusal::invalid("a put has fewer ids than rows"))?;
        Ok((protocol::unpack_ids(ids)?, rest))
    }

    /// Copies the bytes to where the client cannot reach them, and checks them there.
    fn unstage<'a>(&self, staged: Staged, copy: &'a mut Vec<u8>) -> Result<&'a [u8], Refusal> {
        let staging =
            self.staging.as_ref().ok_or_else(|| Refusal::invalid("there is no staging block"))?;
        copy.resize(PUT_BYTES, 0);
        let copy = copy.get_mut(..staged.bytes as usize).ok_or_else(too_long)?;
        if !staging.read(staged.offset as usize, copy) {
            return Err(Refusal::invalid("a put lies outside the staging block"));
        }
        if checksum(copy) == staged.checksum { Ok(copy) } else { Err(Refusal::StagingChanged) }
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
        workspace.errand = store.take_errand();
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

fn too_long() -> Refusal {
    Refusal::Invalid(format!("a put holds at most {PUT_BYTES} bytes, staged or inline"))
}
