//! Two daemons of a job exchange their ranks and states.

use std::ops::Range;
use std::time::Duration;

use super::DaemonEvent;
use super::connections::{ConnectionKey, Kind};
use super::state::{State, Violation};
use crate::protocol::{Control, JobInfo, PeerState, WireState};

impl State {
    /// Tells a new link all that it has missed. From here on it hears of each change.
    pub(super) fn handle_link_opened(&mut self, id: ConnectionKey) {
        if self.is_closing {
            return self.connections.close(id, Duration::ZERO);
        }
        self.connections.add(id, Kind::Link(None));
        let JobInfo { job, size, local, .. } = &self.info;
        let serving = Control::Serving {
            job: job.to_string(),
            size: *size,
            first: local.start,
            end: local.end,
        };
        self.connections.send_control(id, 0, &serving);
        for rank in local.clone() {
            if let Some(entry) = self.fence.entry(rank) {
                self.connections.send(id, &Control::Enter { rank }.with_payload(0, entry.clone()));
            }
            let found = &self.ranks[rank as usize];
            if found.state != PeerState::Expected {
                let (state, how) = (WireState(found.state), found.how.clone());
                self.connections.send_control(id, 0, &Control::State { rank, state, how });
            }
        }
    }

    pub(super) fn handle_serving(
        &mut self,
        id: ConnectionKey,
        job: &str,
        size: u32,
        ranks: Range<u32>,
    ) -> Result<(), Violation> {
        let info = &self.info;
        if job != info.job.to_string() || size != info.size {
            return Err(format!(
                "a greeting for job {:?} of {size} ranks, and this is job \"{}\" of {}",
                super::ranks::truncated(job),
                info.job,
                info.size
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
        if let Some(connection) = self.connections.all.get_mut(&id) {
            // The daemon with the lower ranks gives its streams the odd numbers.
            connection.last_number = u64::from(info.local.start < ranks.start);
            connection.kind = Kind::Link(Some(ranks.clone()));
        }
        self.reports.push(DaemonEvent::Linked { ranks });
        Ok(())
    }
}
