//! Who is computing which missing row.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::protocol::ClaimStatus;

/// The most rows of one cache whose claims are recorded at once.
const MAX_CLAIMS: usize = 1 << 20;
/// Room for this many claims is kept, however few there are.
const KEPT_CLAIMS: usize = 4096;

/// Tells one handle from all others on the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Claimant(pub(crate) u64);

#[derive(Debug, Default)]
pub(crate) struct Claims {
    /// Each claimed row, with whose it is and since when.
    rows: HashMap<u64, (Claimant, Instant)>,
    /// When each claimant last put a row. One that keeps putting has not stalled.
    progress: HashMap<Claimant, Instant>,
    /// When lapsed claims were last looked for.
    purged: Option<Instant>,
}

impl Claims {
    /// Grants `id`, which has no row, unless its claimant has claimed or put a row within `timeout`.
    /// Past the limit a grant is not recorded, so that row may be computed twice.
    pub(crate) fn claim(
        &mut self,
        id: u64,
        by: Claimant,
        now: Instant,
        timeout: Duration,
    ) -> ClaimStatus {
        let is_recent = |then: &Instant| now.saturating_duration_since(*then) < timeout;
        let holds = |(holder, since): &(Claimant, Instant)| {
            is_recent(since) || self.progress.get(holder).is_some_and(is_recent)
        };
        match self.rows.get(&id) {
            Some(claim) if holds(claim) => return ClaimStatus::Taken,
            None if self.rows.len() >= MAX_CLAIMS => {
                if !self.purged.as_ref().is_some_and(is_recent) {
                    self.rows.retain(|_, claim| holds(claim));
                    self.purged = Some(now);
                    self.shrink();
                }
                if self.rows.len() >= MAX_CLAIMS {
                    return ClaimStatus::Yours;
                }
            }
            _ => {}
        }
        self.rows.insert(id, (by, now));
        self.progress.entry(by).or_insert(now);
        ClaimStatus::Yours
    }

    /// Notes that `by` is sending rows, and ends every claim on those that have been dealt with.
    pub(crate) fn complete(&mut self, by: Claimant, ids: &[u64]) {
        self.progress.entry(by).and_modify(|put| *put = Instant::now());
        if !self.rows.is_empty() {
            ids.iter().for_each(|id| _ = self.rows.remove(id));
            self.shrink();
        }
    }

    pub(crate) fn release(&mut self, by: Claimant, ids: &[u64]) {
        for id in ids {
            if self.rows.get(id).is_some_and(|(holder, _)| *holder == by) {
                self.rows.remove(id);
            }
        }
        self.shrink();
    }

    pub(crate) fn release_all(&mut self, by: Claimant) {
        if self.progress.remove(&by).is_some() {
            self.rows.retain(|_, (holder, _)| *holder != by);
            self.shrink();
        }
    }

    fn shrink(&mut self) {
        let ample = KEPT_CLAIMS.max(2 * self.rows.len());
        if self.rows.capacity() > 4 * ample {
            self.rows.shrink_to(ample);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_the_limit_rows_are_still_granted_and_lapsed_claims_make_room() {
        let (mut claims, timeout) = (Claims::default(), Duration::from_secs(5));
        let ([greedy, other], start) = ([1, 2].map(Claimant), Instant::now());
        for id in 0..MAX_CLAIMS as u64 + 10 {
            assert_eq!(claims.claim(id, greedy, start, timeout), ClaimStatus::Yours);
        }
        assert_eq!(claims.rows.len(), MAX_CLAIMS);
        let later = [other, greedy].map(|by| claims.claim(u64::MAX, by, start + timeout, timeout));
        assert_eq!(later, [ClaimStatus::Yours, ClaimStatus::Taken]);
        assert!(claims.rows.capacity() <= 4 * KEPT_CLAIMS);
    }

    #[test]
    fn a_claim_lapses_only_after_its_holders_last_put() {
        let (mut claims, timeout) = (Claims::default(), Duration::from_secs(5));
        let [slow, eager] = [1, 2].map(Claimant);
        let start = Instant::now();
        let mut claim = |by, seconds, put_at: Option<u64>| {
            let at = |seconds| start + Duration::from_secs(seconds);
            claims.progress.extend(put_at.map(|seconds| (slow, at(seconds))));
            claims.claim(7, by, at(seconds), timeout)
        };
        assert_eq!(claim(slow, 0, None), ClaimStatus::Yours);
        assert_eq!(claim(eager, 8, Some(4)), ClaimStatus::Taken);
        assert_eq!(claim(eager, 9, None), ClaimStatus::Yours);
    }
}
