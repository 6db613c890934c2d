//! Reading a batch: from all its owners at once, and put back in order as it arrives.

use std::sync::Arc;

use super::fetch::{Fetch, ReadError, fetch};
use super::mapping::Mapping;
use super::sink::{Origin, Sink};
use crate::client::connection::Handle;
use crate::client::pool::{Failures, OpenCache, ROUNDS, RoutingTable};
use crate::format::view::Record;
use crate::model::Layout;
use crate::protocol::MAX_IDS;
use crate::protocol::row_stream::Piece;

/// About how much each owner is asked for at a time over TCP, with two such fetches on their way.
/// Rows that arrive far ahead of their turn leave the processor's cache. A third as much and a whole
/// batch both measure a fifth slower.
const STEP_BYTES: usize = 1 << 20;

/// Where one owner's rows come from.
enum Source<'a> {
    Remote(Box<Fetch<'a>>),
    /// Its rows are misses if the read has no mappings.
    Local(&'a Arc<Handle>),
    Lost,
}

/// Gives `sink` the row of each id, in order. `mappings` are one thread's, and without them the rows
/// in shared memory are misses.
#[inline]
pub(super) fn read<V: Sink>(
    cache: &OpenCache,
    mappings: Option<&mut Vec<Mapping>>,
    ids: &[u64],
    sink: &mut V,
) -> Result<(), V::Error> {
    match (&cache.direct, mappings) {
        (Some(handle), Some(mappings)) if handle.is_local => {
            Mapping::get_or_map(mappings, handle)?.visit(ids, sink)
        }
        (Some(handle), _) => cache.pool.visiting(|| fetch(handle, ids, sink)),
        (None, mappings) => read_from_owners(cache, mappings, ids, sink),
    }
}

fn read_from_owners<V: Sink>(
    cache: &OpenCache,
    mut mappings: Option<&mut Vec<Mapping>>,
    ids: &[u64],
    sink: &mut V,
) -> Result<(), V::Error> {
    // No other member will ever have such a row, so its caller should hear why it is gone.
    let needs_all = cache.has_fixed_owners() && !V::TAKES_MISSES;
    for mut ids in ids.chunks(MAX_IDS) {
        let mut count = 0;
        while !ids.is_empty() {
            count += 1;
            let table =
                &*if needs_all && count > 1 { cache.fresh_table()? } else { cache.table()? };
            let failures = Failures::new(&cache.pool);
            let mut round = Round { table, failures, needs_all, is_last: count == ROUNDS };
            let done = cache.pool.visiting(|| round.run(mappings.as_deref_mut(), ids, sink));
            let recovered = round.failures.recover(table);
            ids = &ids[done?..];
            recovered?;
            if round.is_last
                && let Some(&id) = ids.first()
            {
                let table = cache.table()?;
                return Err(cache.missing_share(&table, table.owners.of(id)).into());
            }
        }
    }
    Ok(())
}

/// One round of a read.
struct Round<'a> {
    table: &'a RoutingTable,
    failures: Failures<'a>,
    needs_all: bool,
    is_last: bool,
}

impl Round<'_> {
    /// Says how many of `ids` were visited. It is none if another round may do better.
    fn run<V: Sink>(
        &mut self,
        mut mappings: Option<&mut Vec<Mapping>>,
        ids: &[u64],
        sink: &mut V,
    ) -> Result<usize, V::Error> {
        let table = self.table;
        let owners = Vec::from_iter(ids.iter().map(|&id| table.owners.of(id)));
        let mut owned = vec![Vec::new(); table.len()];
        owners.iter().zip(ids).for_each(|(&owner, &id)| owned[owner].push(id));
        let asked = || table.handles().filter(|&(owner, _)| !owned[owner].is_empty());

        let remote = asked().filter(|(_, handle)| !handle.is_local);
        let connected =
            remote.filter_map(|(at, it)| Some((at, it, self.failures.check(at, it.connect())?)));
        let connected = Vec::from_iter(connected);
        let mut sources = Vec::from_iter(owned.iter().map(|_| Source::Lost));
        for &(owner, handle, ref connection) in &connected {
            let step =
                if handle.server.address.scheme() == "tcp" { STEP_BYTES } else { usize::MAX };
            let exchange = handle.exchange(connection);
            let fetch = exchange.and_then(|it| Fetch::start(it, handle, &owned[owner], step));
            if let Some(fetch) = self.failures.check(owner, fetch) {
                sources[owner] = Source::Remote(fetch.into());
            }
        }
        if let Some(mappings) = &mut mappings {
            mappings.retain(|it| table.handles().any(|(_, handle)| it.is_of(handle)));
        }
        for (owner, handle) in asked() {
            if handle.is_local {
                sources[owner] = Source::Local(handle);
            }
            let is_ready = match (&mut sources[owner], &mut mappings) {
                (Source::Remote(fetch), _) => fetch.wait(),
                (Source::Local(_), Some(mappings)) => {
                    Mapping::get_or_map(mappings, handle).and_then(|it| it.current().map(drop))
                }
                _ => continue,
            };
            if self.failures.check(owner, is_ready).is_none() {
                sources[owner] = Source::Lost;
            }
        }
        let is_lacking =
            self.needs_all && owners.iter().any(|&it| matches!(sources[it], Source::Lost));
        if !self.is_last && (is_lacking || !self.failures.is_empty()) {
            return Ok(0);
        }

        for (position, (&id, &owner)) in ids.iter().zip(&owners).enumerate() {
            let visited = match (&mut sources[owner], &mut mappings) {
                (Source::Remote(fetch), _) => fetch.visit(id, sink),
                (Source::Local(handle), Some(mappings)) => {
                    Mapping::get_or_map(mappings, handle)?.visit(&[id], &mut TagErrors(sink))
                }
                (Source::Lost, _) if self.needs_all => return Ok(position),
                _ => sink.piece(id, None).map_err(ReadError::Sink),
            };
            match visited {
                Ok(()) => {}
                Err(ReadError::Sink(error)) => return Err(error),
                Err(ReadError::Server(error)) => {
                    self.failures.push(owner, error);
                    sources[owner] = Source::Lost;
                    if self.needs_all {
                        // Some of the row may have been visited, so there is no going on.
                        self.is_last = true;
                        return Ok(position);
                    }
                    sink.piece(id, None)?;
                }
            }
        }
        Ok(ids.len())
    }
}

/// Keeps a sink's errors apart from those of the server whose rows it visits.
struct TagErrors<'a, V>(&'a mut V);

impl<V: Sink> Sink for TagErrors<'_, V> {
    type Error = ReadError<V::Error>;
    const TAKES_MISSES: bool = V::TAKES_MISSES;

    #[inline]
    fn piece(&mut self, id: u64, piece: Option<Piece<'_>>) -> Result<(), Self::Error> {
        self.0.piece(id, piece).map_err(ReadError::Sink)
    }

    #[inline]
    fn record(&mut self, id: u64, from: Origin<'_>, record: Record<'_>) -> Result<(), Self::Error> {
        self.0.record(id, from, record).map_err(ReadError::Sink)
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
