//! A batch from all its owners at once, put back in order as it arrives.

use std::sync::Arc;

use super::failures::Failures;
use super::routes::Routes;
use super::shares::ROUNDS;
use super::{Pool, Shares, VISITED};
use crate::Layout;
use crate::client::attachment::Attachment;
use crate::client::incoming::{Fault, Incoming};
use crate::client::line::Line;
use crate::client::mapped::Mapped;
use crate::client::visitors::Visitor;
use crate::format::view::{Record, View};
use crate::protocol::MAX_IDS;
use crate::protocol::row_stream::Piece;

/// About how much each owner is asked for at a time over TCP, with two such fetches on their way.
/// Rows that arrive far ahead of their turn leave the processor's cache. Half and twice as much both
/// measure slower.
const STEP_BYTES: usize = 600 << 10;

/// Where one owner's rows come from.
enum Feed<'a> {
    Remote(Box<Incoming<'a>>),
    Local(&'a Arc<Attachment>),
    /// In shared memory, where this read is not to look.
    Skipped,
    Lost,
}

impl Shares {
    /// As [`Source::read`](crate::client::source::Source::read).
    pub(in crate::client) fn read<V: Visitor>(
        &self,
        mut mapped: Option<&mut Vec<Mapped>>,
        ids: &[u64],
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        // A row that was loaded cannot be computed again, so its caller should hear why it is gone.
        let needs_all = self.terms.assigns_ids() && !V::TAKES_MISSES;
        for mut ids in ids.chunks(MAX_IDS) {
            let mut round = 0;
            while !ids.is_empty() {
                round += 1;
                let routes =
                    if needs_all && round > 1 { self.fresh_routes()? } else { self.routes()? };
                let mut read = Read {
                    routes: &routes,
                    failures: Failures::new(&self.pool),
                    needs_all,
                    is_last: round == ROUNDS,
                };
                let visiting = Visiting::start(&self.pool);
                let done = read.run(mapped.as_deref_mut(), ids, visitor);
                drop(visiting);
                let Read { failures, is_last, .. } = read;
                let recovered = self.recover(&routes, failures);
                ids = &ids[done?..];
                recovered?;
                if is_last && let Some(&id) = ids.first() {
                    let routes = self.routes()?;
                    return Err(self.incomplete(&routes.seats[routes.owners.of(id)]).into());
                }
            }
        }
        Ok(())
    }
}

/// One round of a read.
struct Read<'a> {
    routes: &'a Routes,
    failures: Failures<'a>,
    needs_all: bool,
    is_last: bool,
}

impl Read<'_> {
    /// Says how many of `ids` were visited. It is none if another round may do better.
    fn run<V: Visitor>(
        &mut self,
        mut mapped: Option<&mut Vec<Mapped>>,
        ids: &[u64],
        visitor: &mut V,
    ) -> Result<usize, V::Error> {
        let routes = self.routes;
        let seats = Vec::from_iter(ids.iter().map(|&id| routes.owners.of(id)));
        let mut owned = vec![Vec::new(); routes.seats.len()];
        seats.iter().zip(ids).for_each(|(&seat, &id)| owned[seat].push(id));
        let asked = || routes.attachments().filter(|&(seat, _)| !owned[seat].is_empty());

        let lines = asked().filter(|(_, attachment)| !attachment.is_local);
        let lines: Vec<(_, _, Arc<Line>)> = lines
            .filter_map(|(seat, it)| Some((seat, it, self.failures.note(seat, it.line())?)))
            .collect();
        let mut feeds = Vec::from_iter(routes.seats.iter().map(|_| Feed::Lost));
        for &(seat, attachment, ref line) in &lines {
            let exchange = line.exchange(attachment.key());
            let step =
                if attachment.link.address.scheme() == "tcp" { STEP_BYTES } else { usize::MAX };
            let incoming =
                exchange.and_then(|it| Incoming::request(it, attachment, &owned[seat], step));
            feeds[seat] =
                self.failures.note(seat, incoming).map_or(Feed::Lost, |it| Feed::Remote(it.into()));
        }
        if let Some(mapped) = &mut mapped {
            mapped.retain(|it| routes.attachments().any(|(_, attachment)| it.is_of(attachment)));
        }
        for (seat, attachment) in asked() {
            let is_ready = match (&mut feeds[seat], &mut mapped) {
                (Feed::Remote(incoming), _) => incoming.wait(),
                _ if !attachment.is_local => continue,
                (feed, Some(mapped)) => {
                    *feed = Feed::Local(attachment);
                    Mapped::among(mapped, attachment).and_then(|it| it.current().map(drop))
                }
                (feed, None) => {
                    *feed = Feed::Skipped;
                    continue;
                }
            };
            if self.failures.note(seat, is_ready).is_none() {
                feeds[seat] = Feed::Lost;
            }
        }
        let is_lacking = self.needs_all && seats.iter().any(|&it| matches!(feeds[it], Feed::Lost));
        if !self.is_last && (is_lacking || !self.failures.is_empty()) {
            return Ok(0);
        }

        for (position, (&id, &seat)) in ids.iter().zip(&seats).enumerate() {
            let visited = match (&mut feeds[seat], &mut mapped) {
                (Feed::Remote(incoming), _) => incoming.visit(id, visitor),
                (Feed::Local(attachment), Some(mapped)) => {
                    Mapped::among(mapped, attachment)?.visit(&[id], &mut Blameless(visitor))
                }
                (Feed::Lost, _) if self.needs_all => return Ok(position),
                _ => visitor.piece(id, None).map_err(Fault::Visitor),
            };
            match visited {
                Ok(()) => {}
                Err(Fault::Visitor(error)) => return Err(error),
                Err(Fault::Server(error)) => {
                    self.failures.push(seat, error);
                    feeds[seat] = Feed::Lost;
                    if self.needs_all {
                        // Some of the row may have been visited, so there is no going on.
                        self.is_last = true;
                        return Ok(position);
                    }
                    visitor.piece(id, None)?;
                }
            }
        }
        Ok(ids.len())
    }
}

/// Marks this thread as visiting the rows of a pool, and remembers what it did before.
struct Visiting(Option<*const Pool>);

impl Visiting {
    fn start(pool: &Pool) -> Self {
        Self(VISITED.replace(Some(pool)))
    }
}

impl Drop for Visiting {
    fn drop(&mut self) {
        VISITED.set(self.0);
    }
}

/// Keeps a visitor's errors apart from those of the server whose rows it visits.
struct Blameless<'a, V>(&'a mut V);

impl<V: Visitor> Visitor for Blameless<'_, V> {
    type Error = Fault<V::Error>;
    const TAKES_MISSES: bool = V::TAKES_MISSES;

    #[inline]
    fn piece(&mut self, id: u64, piece: Option<Piece<'_>>) -> Result<(), Self::Error> {
        self.0.piece(id, piece).map_err(Fault::Visitor)
    }

    #[inline]
    fn record(
        &mut self,
        id: u64,
        from: (&Arc<Attachment>, &View),
        record: Record<'_>,
    ) -> Result<(), Self::Error> {
        self.0.record(id, from, record).map_err(Fault::Visitor)
    }

    #[inline]
    fn fill(
        &mut self,
        layout: &Layout,
        bytes: usize,
        read: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        self.0.fill(layout, bytes, read)
    }
}
