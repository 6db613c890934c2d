//! A batch on its way to a remote client.

use std::sync::Arc;

use bytes::Bytes;
use ferrow_core::support::append;
use ferrow_core::{Message, RegionHandle};

use super::answer::with_payload;
use super::workers::{Job, JobOutput};
use crate::format::lookahead::Lookahead;
use crate::format::spilled::Scratch;
use crate::protocol::row_stream::{IN_PLACE_BYTES, PART_BYTES, Packer};
use crate::protocol::{self, Refusal, Reply};
use crate::store::Entry;

/// Makes its parts one at a time, as the connection takes them, so a slow client costs only the
/// connection's queue.
pub(crate) struct Fetch {
    pub(crate) number: u64,
    /// Where the parts are to be written, if they do not travel as messages.
    pub(crate) region: Option<RegionHandle>,
    entry: Arc<Entry>,
    ids: Vec<u64>,
    /// How many of the rows have begun.
    begun: usize,
    /// What is left of a row that is being sent in place.
    unsent: Bytes,
}

impl Fetch {
    pub(crate) fn new(
        entry: &Arc<Entry>,
        request: &Message,
        region: Option<RegionHandle>,
    ) -> Result<Self, Refusal> {
        let (number, ids) = (request.tag(), protocol::unpack_ids(request.payload())?);
        Ok(Self { number, region, entry: entry.clone(), ids, begun: 0, unsent: Bytes::new() })
    }

    /// Whether the next part starts with a row on disk, which only a worker may wait for.
    pub(crate) fn needs_disk(&self) -> bool {
        let place = || self.entry.snapshot().ok()?.view.place(*self.ids.get(self.begun)?);
        self.unsent.is_empty() && place().is_some_and(|place| place.disk_offset().is_some())
    }

    /// Has a worker make the next part.
    pub(crate) fn into_job(self) -> Job {
        Box::new(|worker| {
            let (part, fetch) =
                self.advance(&mut worker.packer, Some(&mut worker.workspace.scratch));
            JobOutput { fetch, ..part.into() }
        })
    }

    /// The next message, and what is left. Without `scratch` it stops before a row on disk.
    pub(crate) fn advance(
        mut self,
        packer: &mut Packer,
        scratch: Option<&mut Scratch>,
    ) -> (Message, Option<Self>) {
        let packed = if self.unsent.is_empty() { self.pack(packer, scratch) } else { Ok(()) };
        // The packer serves every client, so it is emptied even after a failure.
        let (runs, mut payload) = packer.take();
        if let Err(refusal) = packed {
            return (Message::from(Reply::Refused(refusal)).with_tag(self.number), None);
        }
        if !self.unsent.is_empty() {
            payload = self.unsent.split_to(self.unsent.len().min(PART_BYTES));
        }
        let part = with_payload(&Reply::Rows(runs), payload).with_tag(self.number);
        (part, (self.begun < self.ids.len() || !self.unsent.is_empty()).then_some(self))
    }

    /// Begins either as many small rows as fit, or one large row.
    fn pack(
        &mut self,
        packer: &mut Packer,
        mut scratch: Option<&mut Scratch>,
    ) -> Result<(), Refusal> {
        let snapshot = self.entry.snapshot()?;
        let (view, ids) = (&snapshot.view, &self.ids[self.begun..]);
        let (mut hits, mut misses) = (0, 0);
        for (&id, place) in ids.iter().zip(Lookahead::new(view, ids)) {
            let record = place.and_then(|place| view.read(place));
            let row = match (record, place, scratch.as_deref_mut()) {
                (Some(record), ..) => Some((record.encoded_layout, record.bytes)),
                (None, None, _) => None,
                (None, Some(place), Some(scratch))
                    if place.disk_offset().is_some() && view.common.is_some() =>
                {
                    let row = view.read_spilled(id, place, scratch);
                    if row.is_none() {
                        self.entry.verify(id, &mut Scratch::default())?;
                    }
                    row.map(|row| (row.layout.encoded(), row.bytes))
                }
                // The next part has a worker for it, or a newer snapshot.
                (None, Some(_), _) => break,
            };
            let (layout, bytes) = (row.map(|row| row.0), row.map_or(&[][..], |row| row.1));
            let in_place = bytes.len() >= IN_PLACE_BYTES;
            let fits = match in_place {
                true => packer.payload.is_empty(),
                false => bytes.len() <= packer.room_for_bytes(),
            };
            if !fits || packer.runs.room() == 0 {
                break;
            }
            packer.runs.push(layout, 1);
            *(if row.is_some() { &mut hits } else { &mut misses }) += 1;
            if in_place {
                let row_bytes = bytes.len();
                let pinned = record.map(|record| Bytes::from_owner(record.pin()));
                self.unsent =
                    pinned.or_else(|| Some(scratch?.take_row(row_bytes))).unwrap_or_default();
                break;
            }
            append(&mut packer.payload, bytes);
        }
        self.begun += (hits + misses) as usize;
        self.entry.status().count_reads(hits, misses);
        Ok(())
    }
}
