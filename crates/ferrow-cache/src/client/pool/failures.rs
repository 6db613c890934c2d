//! What went wrong in one round of a call on a pool.

use std::sync::Arc;

use super::member::Member;
use super::{Pool, in_parallel};
use crate::Error;

/// They are dealt with once the call holds no turn on any connection.
pub(super) struct Failures<'a> {
    pool: &'a Pool,
    pub(super) by_seat: Vec<(usize, Error)>,
    /// The members that gave no sign of life, once all have been asked for one.
    pub(super) silent: Option<Vec<(Arc<Member>, Error)>>,
}

impl<'a> Failures<'a> {
    pub(super) fn new(pool: &'a Pool) -> Self {
        Self { pool, by_seat: Vec::new(), silent: None }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_seat.is_empty()
    }

    pub(super) fn note<T>(&mut self, seat: usize, outcome: Result<T, Error>) -> Option<T> {
        outcome.map_err(|error| self.push(seat, error)).ok()
    }

    /// Members often fall silent together, so after the first all are asked at once.
    pub(super) fn push(&mut self, seat: usize, error: Error) {
        if matches!(error, Error::TimedOut { .. }) && self.silent.is_none() {
            let sound_out = |member: &Arc<Member>| match member.link.current_line()?.sound_out() {
                Err(error @ Error::TimedOut { .. }) => Some((member.clone(), error)),
                _ => None,
            };
            let outcomes = in_parallel(&self.pool.members, sound_out);
            self.silent = Some(outcomes.into_iter().flatten().collect());
        }
        self.by_seat.push((seat, error));
    }
}
