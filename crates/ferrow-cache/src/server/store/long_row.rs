//! Storing a row that arrives in pieces, while other clients' rows come and go.

use super::arena::Space;
use super::{Store, Workspace};
use crate::format::checksum::Checksum;
use crate::protocol::Refusal;
use crate::server::disk::Extent;
use crate::{Decline, Layout, Stored};

/// A row that has begun. Its pieces go straight to where it will be, so it is never buffered.
pub(crate) struct LongRow {
    /// A row of a load gets its id when it is whole.
    pub(crate) id: Option<u64>,
    pub(crate) layout: Layout,
    pub(crate) received_bytes: usize,
    checksum: Checksum,
    /// It is `None` if the id has a row already, and this one is only compared with it.
    destination: Option<Result<Destination, Decline>>,
}

struct Destination {
    preamble: Vec<u8>,
    extent: Option<Extent>,
    space: Option<Space>,
}

impl Store {
    pub(crate) fn begin(
        &mut self,
        layout: Layout,
        id: Option<u64>,
        workspace: &mut Workspace,
    ) -> Result<LongRow, Refusal> {
        self.admit(&layout)?;
        let is_present = match id {
            Some(id) => self.has_row(id, &layout, &mut workspace.scratch, |_| {})?,
            None => false,
        };
        let destination = (!is_present).then(|| self.find_destination(&layout, workspace.node));
        if let Some(Err(reason)) = &destination {
            // A load hears of it now, and not after the whole row.
            self.decline(0, reason.clone(), &mut Stored::default())?;
        }
        Ok(LongRow { id, layout, received_bytes: 0, checksum: Checksum::default(), destination })
    }

    /// Adds the next piece, which must not pass the row's end.
    pub(crate) fn extend(&mut self, row: &mut LongRow, piece: &[u8]) {
        row.checksum.update(piece);
        if let Some(Ok(Destination { preamble, extent, space })) = &row.destination {
            space.iter().for_each(|space| self.arena.write(space, piece));
            if let Some((log, extent)) = self.log.as_mut().zip(*extent)
                && let Err(reason) =
                    log.write(extent.offset + (preamble.len() + row.received_bytes) as u64, piece)
            {
                log.unreserve(extent);
                row.destination = Some(Err(reason));
            }
        }
        row.received_bytes += piece.len();
    }

    /// Publishes a row that is whole, unless another client's has come first.
    pub(crate) fn complete(
        &mut self,
        row: LongRow,
        workspace: &mut Workspace,
        stored: &mut Stored,
    ) -> Result<(), Refusal> {
        self.admit(&row.layout)?;
        let (id, sum) = (row.id.unwrap_or(self.manifest.loaded_rows), row.checksum.value());
        let mut old = Checksum::default();
        if self.has_row(id, &row.layout, &mut workspace.scratch, |piece| old.update(piece))? {
            if old.value() != sum {
                return Err(Refusal::Conflict { id });
            }
            stored.present += 1;
            return Ok(());
        }
        let lost = || Err(Decline::DiskFailed("the row was damaged meanwhile".into()));
        let published = row.destination.unwrap_or_else(lost).and_then(|destination| {
            self.publish(id, &row.layout, sum, &destination)?;
            self.count(&[id], &row.layout, &destination.preamble, stored);
            Ok(())
        });
        published.or_else(|reason| self.decline(1, reason, stored))
    }

    fn find_destination(&mut self, layout: &Layout, node: usize) -> Result<Destination, Decline> {
        let preamble = self.prepare_for(layout)?;
        let reserve = self.log.as_mut().map(|log| log.reserve(&preamble, layout.row_bytes()));
        let extent = reserve.transpose()?;
        let space = self.reserve((layout, &preamble), 1, node, self.need_of_memory());
        let space = if extent.is_some() { space.ok() } else { Some(space?) };
        space.iter().for_each(|space| self.arena.write(space, &preamble));
        Ok(Destination { preamble, extent, space })
    }

    fn publish(
        &mut self,
        id: u64,
        layout: &Layout,
        checksum: u32,
        destination: &Destination,
    ) -> Result<(), Decline> {
        self.prepare_for(layout)?;
        let extent = destination.extent.map(|extent| Extent { first_id: id, ..extent });
        if let Some((log, extent)) = self.log.as_mut().zip(extent) {
            log.record(extent, log.reader.seal(id, &destination.preamble, checksum))?;
        }
        if let Some(space) = &destination.space {
            self.enter(&[id], space);
        } else if let Some((id, place)) = extent.and_then(|extent| extent.places().next()) {
            self.table.writer.insert(id, place.0);
        }
        Ok(())
    }
}
