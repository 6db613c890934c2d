//! A job that goes on when a rank dies, and takes that rank in again.
//!
//! No death is announced. The dead rank's connections end, and a fence does without it unless it is
//! to be restarted. The fence with which it then joins is one that the others have left behind, so
//! it is answered at once, with the latest of all that has been put.

use std::collections::BTreeMap;

use super::connections::ConnectionKey;
use super::state::State;
use crate::protocol::{Control, ENTRY_LIMIT_BYTES, PeerState, values};

pub(super) struct Survival {
    restarts_left: Vec<u32>,
    /// For each rank, whether its next fence is the one with which it joins again.
    is_rejoining: Vec<bool>,
    has_released: bool,
    values: BTreeMap<(u32, Vec<u8>), Vec<u8>>,
}

impl Survival {
    pub(super) fn new(size: u32, restarts: u32) -> Self {
        let (restarts_left, is_rejoining) =
            (vec![restarts; size as usize], vec![false; size as usize]);
        Self { restarts_left, is_rejoining, has_released: false, values: BTreeMap::new() }
    }

    /// Notes what `rank` brought to a fence that is released.
    pub(super) fn remember(&mut self, rank: u32, entry: &[u8]) {
        self.has_released = true;
        self.values
            .extend(values::pairs(entry).map(|(key, value)| ((rank, key.into()), value.into())));
    }

    pub(super) fn is_lost(&self, rank: u32, state: PeerState) -> bool {
        state == PeerState::Failed && self.restarts_left[rank as usize] == 0
    }
}

impl State {
    pub(super) fn handle_restart(&mut self, rank: u32) -> bool {
        let left = self.survival.as_ref().and_then(|it| it.restarts_left.get(rank as usize));
        if self.is_closing || left.is_none_or(|left| *left == 0) {
            return false;
        }
        // The end of the old process's connection must not be taken for the new one's.
        if let Some(old) = self.ranks[rank as usize].via {
            self.connections.close(old, std::time::Duration::ZERO);
            self.remove_connection(old, Some("was lost"));
        }
        self.fence.withdraw(rank);
        let found = &mut self.ranks[rank as usize];
        (found.state, found.exited) = (PeerState::Expected, false);
        if let Some(survival) = &mut self.survival {
            survival.restarts_left[rank as usize] -= 1;
            survival.is_rejoining[rank as usize] = survival.has_released;
        }
        true
    }

    /// Releases `rank` from the fence with which it joins again. Returns false for any other fence.
    pub(super) fn rejoin(&mut self, rank: u32, to: ConnectionKey, entry: &[u8]) -> bool {
        let Some(survival) = &mut self.survival else { return false };
        if !std::mem::take(&mut survival.is_rejoining[rank as usize]) {
            return false;
        }
        survival.remember(rank, entry);
        let (mut all, mut entry) = (survival.values.iter().peekable(), Vec::new());
        while let Some((&(owner, ref key), value)) = all.next() {
            values::append_pair(&mut entry, key, value);
            if entry.len() >= ENTRY_LIMIT_BYTES || all.peek().is_none_or(|next| next.0.0 != owner) {
                let mut chunk = Vec::new();
                values::append_entry(&mut chunk, owner, &std::mem::take(&mut entry));
                self.connections.send(to, &Control::Values.with_payload(0, chunk));
            }
        }
        self.connections.send(to, &Control::Released.message(0));
        true
    }
}
