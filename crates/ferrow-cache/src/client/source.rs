//! Where an open cache's rows are: on one server, or spread over a pool.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::attachment::Attachment;
use super::line::called_from_a_visitor;
use super::mapped::Mapped;
use super::pool::Shares;
use super::upload::Outlet;
use super::visitors::Visitor;
use crate::{CacheInfo, Error};

#[derive(Clone)]
pub(super) enum Source {
    Server(Arc<Attachment>),
    Pool(Arc<Shares>),
}

impl Source {
    #[inline]
    pub(super) fn info(&self) -> &CacheInfo {
        match self {
            Self::Server(attachment) => &attachment.info,
            Self::Pool(shares) => &shares.info,
        }
    }

    /// Whether it is one server, on this machine.
    pub(super) fn is_local(&self) -> bool {
        matches!(self, Self::Server(attachment) if attachment.is_local)
    }

    /// Fails within a visitor, which holds a turn that other threads may be waiting for.
    pub(super) fn check_not_visiting(&self) -> Result<(), Error> {
        match self {
            Self::Server(attachment) => {
                match attachment.link.line_numbered(attachment.line_number()) {
                    Some(line) if line.is_this_threads_turn() => Err(called_from_a_visitor()),
                    _ => Ok(()),
                }
            }
            Self::Pool(shares) => shares.pool.check_not_visiting(),
        }
    }

    /// Shows `visitor` the row of each id, in order. `mapped` keeps one thread's mappings, and
    /// without it the rows in shared memory are misses.
    #[inline]
    pub(super) fn read<V: Visitor>(
        &self,
        mapped: Option<&mut Vec<Mapped>>,
        ids: &[u64],
        visitor: &mut V,
    ) -> Result<(), V::Error> {
        match (self, mapped) {
            (Self::Server(attachment), Some(mapped)) if attachment.is_local => {
                Mapped::among(mapped, attachment)?.visit(ids, visitor)
            }
            (Self::Server(attachment), _) => attachment.fetch(ids, visitor),
            (Self::Pool(shares), mapped) => shares.read(mapped, ids, visitor),
        }
    }

    /// Runs `call`, which may be repeated, for every server that has a part of the cache.
    pub(super) fn on_each<T: Send>(
        &self,
        call: impl Fn(&Attachment) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        match self {
            Self::Server(attachment) => Ok(vec![call(attachment)?]),
            Self::Pool(shares) => shares.on_each(|attachment, _| call(attachment)),
        }
    }

    /// Has `start` send each owner a request about its positions in `ids`, and then `finish` take
    /// the replies. Returns the positions whose owners could not be asked.
    pub(super) fn scatter<S>(
        &self,
        ids: &[u64],
        mut start: impl FnMut(&mut Outlet<'_, '_>, &[usize]) -> Result<S, Error>,
        mut finish: impl FnMut(&mut Outlet<'_, '_>, &[usize], S) -> Result<(), Error>,
    ) -> Result<Vec<usize>, Error> {
        let attachment = match self {
            Self::Server(attachment) => attachment,
            Self::Pool(shares) => return shares.scatter(ids, start, finish),
        };
        let all = Vec::from_iter(0..ids.len());
        attachment.persist(|line| {
            let outlet =
                &mut Outlet { attachment, exchange: &mut line.exchange(attachment.key())? };
            let started = start(outlet, &all)?;
            finish(outlet, &all, started).map(|()| Vec::new())
        })
    }

    /// The runs among `ids` that have rows, in order.
    pub(super) fn present(
        &self,
        ids: &RangeInclusive<u64>,
    ) -> Result<Vec<RangeInclusive<u64>>, Error> {
        let shares = match self {
            Self::Server(attachment) => return attachment.present(ids),
            Self::Pool(shares) => shares,
        };
        // A row that was put while its owner was away is not where reads look for it.
        let owned = shares.on_each(|attachment, owns| {
            let present = attachment.present(ids)?.into_iter().flatten();
            Ok(Vec::from_iter(present.filter(|&id| owns(id))))
        });
        let mut ids = owned?.concat();
        ids.sort();
        let runs = ids.chunk_by(|id, next| next - id <= 1);
        Ok(runs.map(|run| run[0]..=run[run.len() - 1]).collect())
    }
}
