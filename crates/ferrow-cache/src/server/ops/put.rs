//! Checking a put, trusting nothing in it, and handing its rows to the cache's writer.

use std::sync::Arc;

use bytes::Bytes;
use ferrow_shm::{Staging, VolatileSlice};

use super::answer::Answer;
use super::handle::Handle;
use crate::model::{CacheState, Stored};
use crate::protocol::{self, MAX_IDS, PUT_BYTES, Put, PutRows, Refusal, Reply, Run};
use crate::store::{Batch, Rows, Workspace, Writer};

/// A put with all that it takes to carry it out.
pub(crate) struct PutRequest {
    pub(super) handle: Arc<Handle>,
    /// Whether the handle holds the cookie.
    pub(super) is_load: bool,
    pub(super) staging: Option<Arc<Staging>>,
    pub(super) put: Put,
    pub(super) payload: Bytes,
}

impl PutRequest {
    /// Given a `workspace`, it stores a short put on this thread if that is only a copy, since
    /// waking a worker would take longer. A load does not outlive a put that fails.
    pub(crate) fn answer(self, workspace: Option<&mut Workspace>) -> Answer {
        let outcome = workspace.and_then(|workspace| self.store_if_quick(workspace));
        if let Some(Ok(stored)) = outcome {
            return Reply::Stored(stored).into();
        }
        Answer::later(move |worker| {
            let entry = &self.handle.entry;
            let store = || entry.with_writer(|writer| self.store(writer, &mut worker.workspace));
            let outcome = outcome.unwrap_or_else(store);
            if let (Err(refusal), true) = (&outcome, self.is_load) {
                worker.store.fail_load(entry, refusal);
            }
            outcome.map(Reply::Stored)
        })
    }

    fn store_if_quick(&self, workspace: &mut Workspace) -> Option<Result<Stored, Refusal>> {
        let PutRows::Whole(runs) = &self.put.rows else { return None };
        let [Run { rows, layout: Some(layout) }] = &runs[..] else { return None };
        self.handle.entry.try_with_writer(|writer| {
            let is_quick = writer.is_quick(layout, *rows as usize, workspace.node);
            is_quick.then(|| self.store(writer, workspace))
        })
    }

    /// Stores the rows, ends the claims on them, and counts what was declined.
    fn store(&self, writer: &mut Writer, workspace: &mut Workspace) -> Result<Stored, Refusal> {
        let Handle { entry, claimant, partial_row, .. } = &*self.handle;
        let (ids, bytes) = self.contents()?;
        let (ids, mut stored) = (ids.as_deref(), Stored::default());
        let mut partial_row = partial_row.lock();
        let outcome = self.write(writer, (ids, bytes), &mut partial_row, workspace, &mut stored);
        let finished = ids.filter(|_| partial_row.is_none());
        entry.claims.lock().complete(*claimant, finished.unwrap_or_default());
        let mut status = entry.status();
        status.declined_rows += stored.declined;
        if stored.added + stored.declined > 0 {
            status.is_declining = stored.declined > 0;
        }
        outcome.map(|()| stored)
    }

    /// The ids, unless the server assigns them, and the rows' bytes, staged or in the payload.
    fn contents(&self) -> Result<(Option<Vec<u64>>, VolatileSlice<'_>), Refusal> {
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
        let has_ids = !self.is_load || self.handle.entry.is_share();
        let split =
            self.payload.split_at_checked(if has_ids { rows * size_of::<u64>() } else { 0 });
        let (ids, inline) =
            split.ok_or_else(|| Refusal::invalid("a put has fewer ids than rows"))?;
        let bytes = match (self.put.staged, &self.staging) {
            (None, _) if inline.len() <= PUT_BYTES => inline.into(),
            (Some(_), None) => return Err(Refusal::invalid("there is no staging block")),
            (Some(staged), Some(block))
                if inline.is_empty() && staged.bytes <= PUT_BYTES as u64 =>
            {
                let bytes = block.get(staged.offset as usize, staged.bytes as usize);
                bytes.ok_or_else(|| Refusal::invalid("a put lies outside the staging block"))?
            }
            _ => {
                let problem = format!("a put holds at most {PUT_BYTES} bytes, staged or inline");
                return Err(Refusal::Invalid(problem));
            }
        };
        Ok((has_ids.then_some(protocol::unpack_ids(ids)?), bytes))
    }

    /// Checks every length, and then puts each run of rows, or the one piece.
    fn write(
        &self,
        writer: &mut Writer,
        (mut ids, mut bytes): (Option<&[u64]>, VolatileSlice<'_>),
        partial_row: &mut Option<(Option<u64>, Batch)>,
        workspace: &mut Workspace,
        stored: &mut Stored,
    ) -> Result<(), Refusal> {
        let begun = partial_row.take();
        let continues = matches!(self.put.rows, PutRows::Piece { offset: 1.., .. });
        if self.is_load && begun.is_some() && !continues {
            return Err(Refusal::invalid("a row has fewer bytes than its layout says"));
        }
        match &self.put.rows {
            PutRows::Whole(runs) => {
                let decode = |Run { rows, layout }: &Run| match layout {
                    Some(encoded) => Ok((writer.layout(encoded)?, *rows as usize)),
                    None => Err(Refusal::invalid("a row has no layout")),
                };
                let runs = runs.iter().map(decode).collect::<Result<Vec<_>, _>>()?;
                let due: usize = runs.iter().map(|(layout, rows)| layout.row_bytes() * rows).sum();
                if due != bytes.bytes() {
                    let problem =
                        format!("a put has {} bytes, and its rows take {due}", bytes.bytes());
                    return Err(Refusal::Invalid(problem));
                }
                for &(ref layout, count) in &runs {
                    let ids = ids.as_mut().and_then(|ids| ids.split_off(..count));
                    let bytes = bytes.split_off(count * layout.row_bytes());
                    writer.put(Rows { layout, count, ids, bytes }, None, workspace, stored)?;
                }
            }
            PutRows::Piece { layout, offset } => {
                if offset.saturating_add(bytes.bytes() as u64) > layout.row_bytes() as u64 {
                    return Err(Refusal::invalid("a row has more bytes than its layout says"));
                }
                let id = ids.map(|ids| ids[0]);
                let begun = begun.filter(|(begun_id, row)| {
                    continues
                        && (*begun_id, &row.layout, row.received_bytes as u64)
                            == (id, layout, *offset)
                });
                if continues && begun.is_none() {
                    return Err(Refusal::invalid("a piece does not continue a row"));
                }
                let (piece, begun) = (Rows { layout, count: 1, ids, bytes }, begun.map(|it| it.1));
                *partial_row = writer.put(piece, begun, workspace, stored)?.map(|row| (id, row));
            }
        }
        Ok(())
    }
}
