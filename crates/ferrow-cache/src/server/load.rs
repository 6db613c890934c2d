//! A load in progress.

use super::catalog::Catalog;
use crate::protocol::{Refusal, Run, Summary};
use crate::row_stream::{PART_BYTES, Unpacker};
use crate::view::Place;

/// Turns one client's row stream into the rows 0, 1, 2... of a cache.
#[derive(Debug)]
pub(super) struct Load {
    generation: u64,
    stream: Unpacker,
    /// Where the row that began last is going.
    place: Option<Place>,
    /// The client sends ahead of the replies, so all that follows a failure gets the same one.
    failure: Option<Refusal>,
}

impl Load {
    pub(super) fn new(generation: u64) -> Self {
        Self { generation, stream: Unpacker::default(), place: None, failure: None }
    }

    /// Stores one part of the stream. A failure removes the cache.
    pub(super) fn append(
        &mut self,
        catalog: &mut Catalog,
        runs: &[Run],
        payload: &[u8],
    ) -> Result<(), Refusal> {
        if self.failure.is_none()
            && let Err(refusal) = self.store(catalog, runs, payload)
        {
            tracing::warn!(?refusal, "a load failed");
            catalog.remove(self.generation);
            self.failure = Some(refusal);
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn store(
        &mut self,
        catalog: &mut Catalog,
        runs: &[Run],
        payload: &[u8],
    ) -> Result<(), Refusal> {
        if payload.len() > PART_BYTES {
            return Err(Refusal::Invalid(format!("a message holds over {PART_BYTES} bytes")));
        }
        let store = &mut catalog.get(self.generation)?.store;
        self.stream.feed(runs, payload, |id, piece| {
            let piece = piece.ok_or_else(|| Refusal::Invalid("a row has no layout".into()))?;
            let place = match self.place {
                Some(place) if !piece.is_first => place,
                _ => *self.place.insert(store.begin(piece.layout)?),
            };
            store.write(piece.bytes)?;
            if piece.is_last {
                store.publish(id, place, piece.layout);
            }
            Ok(())
        })
    }

    /// Makes the cache readable if it holds just the `rows` that were sent, or else removes it.
    pub(super) fn finish(self, catalog: &mut Catalog, rows: u64) -> Result<Summary, Refusal> {
        self.failure.map_or(Ok(()), Err)?;
        if self.stream.whole_rows() != Some(rows) {
            catalog.remove(self.generation);
            return Err(Refusal::Invalid(format!("the load did not deliver {rows} whole rows")));
        }
        let entry = catalog.get(self.generation)?;
        entry.ready = true;
        let summary = entry.summary();
        tracing::info!(name = ?summary.name, rows, bytes = summary.data_bytes, "loaded a cache");
        Ok(summary)
    }
}
