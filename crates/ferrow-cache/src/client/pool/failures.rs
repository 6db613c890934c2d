//! What went wrong in one round of a call on a pool, and what is done about it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::routing::{Route, RoutingTable};
use super::{Pool, Role, Upstream, in_parallel};
use crate::model::{Error, Result};

/// Failures are collected, and dealt with once the call holds no turn on any connection.
pub(crate) struct Failures<'a> {
    pool: &'a Pool,
    by_route: Vec<(usize, Error)>,
    /// The members that did not answer a ping, once all have been pinged.
    unresponsive: Option<Vec<(Arc<Upstream>, Error)>>,
}

impl<'a> Failures<'a> {
    pub(crate) fn new(pool: &'a Pool) -> Self {
        Self { pool, by_route: Vec::new(), unresponsive: None }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_route.is_empty()
    }

    /// Keeps the error of `outcome`, or returns its value.
    pub(crate) fn check<T>(&mut self, route: usize, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.push(route, error)).ok()
    }

    /// Members often fall silent together, so after the first timeout all are pinged at once.
    pub(crate) fn push(&mut self, route: usize, error: Error) {
        if matches!(error, Error::TimedOut { .. }) && self.unresponsive.is_none() {
            let ping = |upstream: &Arc<Upstream>| {
                let connection = upstream.server.current();
                match connection.filter(|_| upstream.role != Role::Standalone)?.ping() {
                    Err(error @ Error::TimedOut { .. }) => Some((upstream.clone(), error)),
                    _ => None,
                }
            };
            let outcomes = in_parallel(&self.pool.upstreams, ping);
            self.unresponsive = Some(outcomes.into_iter().flatten().collect());
        }
        self.by_route.push((route, error));
    }

    /// Gives up the members and handles that failed, and says whether there were any. Any other
    /// error is returned.
    pub(crate) fn recover(self, table: &RoutingTable) -> Result<bool> {
        let mut outcome = Ok(!self.is_empty());
        for (upstream, error) in self.unresponsive.iter().flatten() {
            self.pool.fail_over(upstream, error);
        }
        for (route, error) in self.by_route {
            let Route { upstream: Some(upstream), is_stale, .. } = &table.routes[route] else {
                continue;
            };
            let is_over = matches!(error, Error::Dropped(_) | Error::Disconnected { .. });
            if is_over && upstream.role != Role::Standalone {
                // Attaching again dials once more, and tells a drop from a restart.
                is_stale.store(true, Relaxed);
            } else if !self.pool.fail_over(upstream, &error) {
                outcome = outcome.and(Err(error));
            }
        }
        outcome
    }
}
