//! Who is computing which missing row.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::protocol::{Refusal, Standing};

/// The most rows of one cache that are claimed at once.
const MAX_CLAIMS: usize = 1 << 20;

/// Tells one handle from all others on the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Claimant(pub(super) u64);

#[derive(Debug, Default)]
pub(super) struct Claims {
    /// Each claimed row, with whose it is and since when.
    rows: HashMap<u64, (Claimant, Instant)>,
    /// When each claimant last put a row. One that keeps putting has not stalled.
    progress: HashMap<Claimant, Instant>,
}

impl Claims {
    /// Grants `id`, which has no row, unless its claimant has shown life within `patience`.
    pub(super) fn claim(
        &mut self,
        id: u64,
        by: Claimant,
        now: Instant,
        patience: Duration,
    ) -> Result<Standing, Refusal> {
        if let Some((holder, since)) = self.rows.get(&id) {
            let alive = self.progress.get(holder).map_or(since, |put| put.max(since));
            if now.saturating_duration_since(*alive) < patience {
                return Ok(Standing::Taken);
            }
        } else if self.rows.len() >= MAX_CLAIMS {
            return Err(Refusal::Invalid(format!("a cache has at most {MAX_CLAIMS} rows claimed")));
        }
        self.rows.insert(id, (by, now));
        self.progress.entry(by).or_insert(now);
        Ok(Standing::Yours)
    }

    /// Notes that `by` is sending rows, and ends every claim on those that have been dealt with.
    pub(super) fn settle(&mut self, by: Claimant, ids: &[u64]) {
        self.progress.entry(by).and_modify(|put| *put = Instant::now());
        if !self.rows.is_empty() {
            ids.iter().for_each(|id| _ = self.rows.remove(id));
        }
    }

    pub(super) fn release(&mut self, by: Claimant, ids: &[u64]) {
        for id in ids {
            if self.rows.get(id).is_some_and(|(holder, _)| *holder == by) {
                self.rows.remove(id);
            }
        }
    }

    pub(super) fn release_all(&mut self, by: Claimant) {
        if self.progress.remove(&by).is_some() {
            self.rows.retain(|_, (holder, _)| *holder != by);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_lapses_only_after_its_holders_last_put() {
        let (mut claims, patience) = (Claims::default(), Duration::from_secs(5));
        let [slow, eager] = [1, 2].map(Claimant);
        let start = Instant::now();
        let mut claim = |by, seconds, put_at: Option<u64>| {
            let at = |seconds| start + Duration::from_secs(seconds);
            claims.progress.extend(put_at.map(|seconds| (slow, at(seconds))));
            claims.claim(7, by, at(seconds), patience).unwrap()
        };
        assert_eq!(claim(slow, 0, None), Standing::Yours);
        assert_eq!(claim(eager, 8, Some(4)), Standing::Taken);
        assert_eq!(claim(eager, 9, None), Standing::Yours);
    }
}
