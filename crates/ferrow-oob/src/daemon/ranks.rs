//! Who holds each rank, and what follows when that changes.

use std::collections::BTreeMap;

use super::DaemonEvent;
use super::connections::{ConnectionKey, Kind, Side, StreamEnd};
use super::state::State;
use crate::protocol::{Control, Error, PeerState, WireState, out_of_range};

/// The longest account of a failure, or of why a stream ended, that a daemon passes on.
const MAX_REASON_BYTES: usize = 1024;

pub(super) struct Rank {
    pub(super) state: PeerState,
    /// How it failed, if it has.
    pub(super) how: String,
    /// The process that holds it, or the link to its daemon.
    pub(super) via: Option<ConnectionKey>,
    /// The streams that wait for it to connect, with the message that will open each.
    pub(super) waiting: BTreeMap<StreamEnd, Control>,
    /// Whether its process has exited while its connection is still to end.
    pub(super) exited: bool,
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

pub(super) fn truncated(reason: &str) -> &str {
    &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)]
}

impl State {
    pub(super) fn holds_rank(&self, connection: ConnectionKey, rank: u32) -> bool {
        self.ranks.get(rank as usize).is_some_and(|rank| rank.via == Some(connection))
    }

    pub(super) fn answer_claim(&self, rank: u32) -> Control {
        let reason = match self.ranks.get(rank as usize) {
            None => out_of_range(rank, self.info.size),
            Some(_) if !self.info.local.contains(&rank) => {
                format!("rank {rank} {}", PeerState::Unserved)
            }
            Some(found) if found.via.is_some() => return Control::Taken,
            Some(found) if matches!(found.state, PeerState::Exited | PeerState::Failed) => {
                found.describe(rank)
            }
            Some(_) => return Control::Done,
        };
        Control::Refused { reason }
    }

    pub(super) fn grant(&mut self, to: ConnectionKey, rank: u32) {
        if let Some(Kind::Application(held)) =
            self.connections.all.get_mut(&to).map(|it| &mut it.kind)
        {
            held.push(rank);
            self.ranks[rank as usize].via = Some(to);
            self.set_state(rank, PeerState::Connected, "");
        }
    }

    pub(super) fn handle_exit(&mut self, rank: u32) {
        if self.info.local.contains(&rank) {
            match &mut self.ranks[rank as usize] {
                held @ Rank { via: Some(_), .. } => held.exited = true,
                _ => self.set_state(rank, PeerState::Exited, ""),
            }
        }
    }

    pub(super) fn handle_failure(&mut self, rank: u32, how: &str) {
        if self.info.local.contains(&rank) && !self.is_closing {
            self.set_state(rank, PeerState::Failed, how);
        }
    }

    /// Forgets a connection. With `failure` its ranks have failed, in that way.
    pub(super) fn remove_connection(&mut self, id: ConnectionKey, failure: Option<&str>) {
        let Some(connection) = self.connections.all.remove(&id) else { return };
        let ranks = match connection.kind {
            Kind::Application(held) => held,
            Kind::Link(served) => served.into_iter().flatten().collect(),
            Kind::Daemon => Vec::new(),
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
        for (number, stream) in connection.streams {
            self.close_other_end((id, number), &stream.other_end, &reason);
        }
    }

    pub(super) fn set_state(&mut self, rank: u32, state: PeerState, how: &str) {
        let found = &mut self.ranks[rank as usize];
        if found.state == state || found.state == PeerState::Failed {
            return;
        }
        let how = truncated(how).to_owned();
        (found.state, found.how) = (state, how.clone());
        let message = Control::State { rank, state: WireState(state), how: how.clone() }.message(0);
        if self.info.local.contains(&rank) {
            self.connections.send_to_all(Side::Links, &message);
        }
        if state != PeerState::Failed {
            self.reports.push(DaemonEvent::Changed { rank, state });
        } else {
            // Only the first death is announced. A message from each rank to every other would be a storm.
            if self.first_failure.is_none() && self.survival.is_none() {
                self.connections.send_to_all(Side::Processes, &message);
                self.first_failure = Some(message);
            }
            self.reports.push(DaemonEvent::CommunicationFailed { rank, how });
        }
        self.release_waiting(rank);
        self.check_fence(rank);
    }
}
