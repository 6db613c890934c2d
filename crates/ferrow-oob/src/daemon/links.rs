//! Two daemons of a job get to know each other.

use std::ops::Range;
use std::time::Duration;

use super::News;
use super::hub::{Breach, Hub, Terms};
use super::parties::{Kind, PartyId};
use crate::PeerState;
use crate::protocol::{Coded, Note};

impl Hub {
    /// Tells a new link all that it has missed. From here on it hears of each change.
    pub(super) fn greet_link(&mut self, id: PartyId) {
        if self.is_closing {
            return self.parties.close(id, Duration::ZERO);
        }
        self.parties.add(id, Kind::Link(None));
        let Terms { job, size, own, .. } = &self.terms;
        let serving =
            Note::Serving { job: job.to_string(), size: *size, first: own.start, end: own.end };
        self.parties.tell(id, 0, &serving);
        for rank in own.clone() {
            if let Some(entry) = self.fence.entry(rank) {
                self.parties.send(id, &Note::Enter { rank }.carrying(0, entry.clone()));
            }
            let found = &self.ranks[rank as usize];
            if found.state != PeerState::Expected {
                let (state, how) = (Coded(found.state), found.how.clone());
                self.parties.tell(id, 0, &Note::State { rank, state, how });
            }
        }
    }

    pub(super) fn handle_serving(
        &mut self,
        id: PartyId,
        job: &str,
        size: u32,
        ranks: Range<u32>,
    ) -> Result<(), Breach> {
        let terms = &self.terms;
        if job != terms.job.to_string() || size != terms.size {
            return Err(format!(
                "a greeting for job {:?} of {size} ranks, and this is job \"{}\" of {}",
                super::ranks::shortened(job),
                terms.job,
                terms.size
            ));
        }
        let served = self.ranks.get_mut(ranks.start as usize..ranks.end as usize);
        let Some(served) = served.filter(|served| {
            !served.is_empty() && served.iter().all(|rank| rank.state == PeerState::Unserved)
        }) else {
            return Err(format!("a claim to ranks {ranks:?}, which are out of range or served"));
        };
        for rank in served {
            (rank.state, rank.via) = (PeerState::Expected, Some(id));
        }
        if let Some(party) = self.parties.all.get_mut(&id) {
            // The daemon with the lower ranks gives its streams the odd numbers.
            party.last_number = u64::from(terms.own.start < ranks.start);
            party.kind = Kind::Link(Some(ranks.clone()));
        }
        self.news.push(News::Linked { ranks });
        Ok(())
    }
}
