//! Who holds each rank, and what follows when that changes.

use std::collections::BTreeMap;

use super::News;
use super::hub::Hub;
use super::parties::{End, Kind, PartyId, Side};
use crate::name::out_of_range;
use crate::protocol::{Coded, Note};
use crate::{Error, PeerState};

/// The longest account of a failure, or of why a stream ended, that a daemon passes on.
const MAX_REASON_BYTES: usize = 1024;

pub(super) struct Rank {
    pub(super) state: PeerState,
    /// How it failed, if it has.
    pub(super) how: String,
    /// The process that holds it, or the link to its daemon.
    pub(super) via: Option<PartyId>,
    /// The streams that wait for it to connect, with the note that will open each.
    pub(super) waiting: BTreeMap<End, Note>,
    /// Whether its process has exited while its connection is still to end.
    exited: bool,
}

impl Rank {
    pub(super) fn new(state: PeerState) -> Self {
        Self { state, how: String::new(), via: None, waiting: BTreeMap::new(), exited: false }
    }

    /// Says where the rank is, for somebody who wanted it.
    pub(super) fn describe(&self, rank: u32) -> String {
        match self.state {
            PeerState::Failed => {
                Error::CommunicationFailed { rank, how: self.how.clone() }.to_string()
            }
            state => format!("rank {rank} {state}"),
        }
    }
}

pub(super) fn shortened(reason: &str) -> &str {
    &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)]
}

impl Hub {
    pub(super) fn speaks_for(&self, party: PartyId, rank: u32) -> bool {
        self.ranks.get(rank as usize).is_some_and(|rank| rank.via == Some(party))
    }

    pub(super) fn answer_claim(&self, rank: u32) -> Note {
        let reason = match self.ranks.get(rank as usize) {
            None => out_of_range(rank, self.terms.size),
            Some(_) if !self.terms.own.contains(&rank) => {
                format!("rank {rank} {}", PeerState::Unserved)
            }
            Some(found) if found.via.is_some() => return Note::Taken,
            Some(found) if matches!(found.state, PeerState::Exited | PeerState::Failed) => {
                found.describe(rank)
            }
            Some(_) => return Note::Done,
        };
        Note::Refused { reason }
    }

    pub(super) fn grant(&mut self, to: PartyId, rank: u32) {
        if let Some(Kind::Application(held)) = self.parties.all.get_mut(&to).map(|it| &mut it.kind)
        {
            held.push(rank);
            self.ranks[rank as usize].via = Some(to);
            self.set_state(rank, PeerState::Connected, "");
        }
    }

    pub(super) fn handle_exit(&mut self, rank: u32) {
        if self.terms.own.contains(&rank) {
            match &mut self.ranks[rank as usize] {
                held @ Rank { via: Some(_), .. } => held.exited = true,
                _ => self.set_state(rank, PeerState::Exited, ""),
            }
        }
    }

    pub(super) fn handle_failure(&mut self, rank: u32, how: &str) {
        if self.terms.own.contains(&rank) && !self.is_closing {
            self.set_state(rank, PeerState::Failed, how);
        }
    }

    /// Forgets a party. With `failure` its ranks have failed, in that way.
    pub(super) fn part(&mut self, id: PartyId, failure: Option<&str>) {
        let Some(party) = self.parties.all.remove(&id) else { return };
        let ranks = match party.kind {
            Kind::Application(held) => held,
            Kind::Link(served) => served.into_iter().flatten().collect(),
            Kind::Voice => Vec::new(),
        };
        for &rank in &ranks {
            let found = &mut self.ranks[rank as usize];
            found.via = None;
            match failure {
                _ if found.state.is_gone() => {}
                Some(how) => self.set_state(rank, PeerState::Failed, how),
                None if found.exited => self.set_state(rank, PeerState::Exited, ""),
                None => self.set_state(rank, PeerState::Left, ""),
            }
        }
        let reason = match (id.0, ranks.first(), failure) {
            (Side::Processes, Some(&rank), _) => self.ranks[rank as usize].describe(rank),
            (Side::Processes, None, _) => "the process has gone".into(),
            (Side::Links, _, Some(how)) => format!("communication failed: the rank {how}"),
            (Side::Links, _, None) => "the rank's daemon has shut down".into(),
        };
        for (number, stream) in party.streams {
            self.end_across((id, number), &stream.across, &reason);
        }
    }

    pub(super) fn set_state(&mut self, rank: u32, state: PeerState, how: &str) {
        let found = &mut self.ranks[rank as usize];
        if found.state == state || found.state == PeerState::Failed {
            return;
        }
        let how = shortened(how).to_owned();
        (found.state, found.how) = (state, how.clone());
        let message = Note::State { rank, state: Coded(state), how: how.clone() }.message(0);
        if self.terms.own.contains(&rank) {
            self.parties.send_to_all(Side::Links, &message);
        }
        if state != PeerState::Failed {
            self.news.push(News::Changed { rank, state });
        } else {
            // One death is news. A message from each rank to every other would be a storm.
            if self.first_death.is_none() {
                self.parties.send_to_all(Side::Processes, &message);
                self.first_death = Some(message);
            }
            self.news.push(News::CommunicationFailed { rank, how });
        }
        self.release_waiting(rank);
        self.review_fence(rank);
    }
}
