//! The usual put: new rows of the common layout, for memory alone. They are copied once, from where
//! they arrived to where they stay.

use super::Store;
use crate::server::budget::Need;
use crate::{CacheState, Stored};

/// Rows of one layout, whose bytes are still where the client put them.
pub(crate) struct Offer<'a> {
    pub(crate) encoded_layout: &'a [u8],
    pub(crate) rows: usize,
    /// Without them the rows get the next ones.
    pub(crate) ids: Option<&'a [u64]>,
    pub(crate) bytes: usize,
    pub(crate) node: usize,
}

impl Store {
    /// Whether [`put_straight`](Self::put_straight) would need no system call.
    pub(crate) fn has_memory_ready(&self, offer: &Offer<'_>) -> bool {
        let common = self.manifest.common.as_ref();
        common.is_some_and(|layout| self.arena.has_ready(layout, offer.bytes, offer.node))
    }

    /// Stores all the rows, whose bytes `fill` writes and vouches for. If it stores none, as it does
    /// in every unusual case, [`put`](Self::put) deals with them and says what is wrong.
    pub(crate) fn put_straight(
        &mut self,
        &Offer { encoded_layout, rows, ids, bytes, node }: &Offer<'_>,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> Option<Stored> {
        // Any schema admits the common layout.
        let layout = self.manifest.common.clone().filter(|it| it.encoded() == encoded_layout)?;
        let is_usual = self.log.is_none()
            && matches!(self.manifest.state, CacheState::Loading | CacheState::Writable)
            && (1..=self.table.writer.room()).contains(&rows)
            && rows * layout.row_bytes() == bytes
            && ids.is_none_or(|ids| self.count_fresh(ids) == rows);
        if !is_usual {
            return None;
        }
        let space = self.reserve((&layout, &[]), rows, node, Need::Optional).ok()?;
        if space.rows < rows || !self.arena.write_with(&space, fill) {
            return None;
        }
        let (ids, mut stored) = (self.or_next_ids(ids, rows), Stored::default());
        self.enter(&ids, &space);
        self.count(&ids, &layout, &[], &mut stored);
        Some(stored)
    }
}
