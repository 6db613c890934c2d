//! The fence. Every daemon hears of every rank that enters, and releases its own.

use std::collections::VecDeque;

use ferrow_core::{Bytes, Message};

use super::connections::{ConnectionKey, Side};
use super::state::{State, Violation};
use super::survival::Survival;
use crate::protocol::{self, Control, ENTRY_LIMIT_BYTES, PeerState, WireState, values};

pub(super) struct Fence {
    /// What each rank has brought. Another daemon may be one fence ahead, and no more.
    entries: Vec<VecDeque<Bytes>>,
    /// How many ranks have yet to enter.
    missing: usize,
    /// The processes that wait to be released.
    waiters: Vec<ConnectionKey>,
    /// What to answer, once no fence can complete.
    broken: Option<Message>,
}

impl Fence {
    pub(super) fn new(size: u32) -> Self {
        let entries = vec![VecDeque::new(); size as usize];
        Self { missing: entries.len(), entries, waiters: Vec::new(), broken: None }
    }

    pub(super) fn entry(&self, rank: u32) -> Option<&Bytes> {
        self.entries[rank as usize].front()
    }

    /// Forgets that `rank` has entered.
    pub(super) fn withdraw(&mut self, rank: u32) {
        self.missing += usize::from(!std::mem::take(&mut self.entries[rank as usize]).is_empty());
    }

    /// Takes every rank's entry, as the messages that release a process.
    fn complete(&mut self, mut survival: Option<&mut Survival>) -> Vec<Message> {
        let (mut messages, mut chunk) = (Vec::new(), Vec::new());
        for (rank, entries) in (0..).zip(&mut self.entries) {
            let entry = entries.pop_front().unwrap_or_default();
            survival.iter_mut().for_each(|survival| survival.remember(rank, &entry));
            if !entry.is_empty() {
                values::append_entry(&mut chunk, rank, &entry);
            }
            if chunk.len() >= ENTRY_LIMIT_BYTES {
                messages.push(Control::Values.with_payload(0, std::mem::take(&mut chunk)));
            }
        }
        messages.extend((!chunk.is_empty()).then(|| Control::Values.with_payload(0, chunk)));
        messages.push(Control::Released.message(0));
        self.missing = self.entries.iter().filter(|entries| entries.is_empty()).count();
        messages
    }
}

impl State {
    pub(super) fn handle_enter(&mut self, rank: u32, entry: &[u8]) -> Result<(), Violation> {
        let is_local = self.info.local.contains(&rank);
        let waiter = self.ranks[rank as usize].via.filter(|_| is_local);
        if entry.len() > protocol::entry_limit_bytes(self.info.size) {
            return Err("more than a rank may bring to a fence".into());
        }
        if waiter.is_some_and(|waiter| self.rejoin(rank, waiter, entry)) {
            return Ok(());
        }
        if let Some(broken) = &self.fence.broken {
            waiter.into_iter().for_each(|waiter| self.connections.send(waiter, broken));
            return Ok(());
        }
        let entries = &mut self.fence.entries[rank as usize];
        if entries.len() >= if is_local { 1 } else { 2 } {
            return Err(format!("rank {rank} into a fence that it is in already"));
        }
        let entry = Bytes::copy_from_slice(entry);
        self.fence.missing -= usize::from(entries.is_empty());
        entries.push_back(entry.clone());
        if let Some(waiter) = waiter {
            self.fence.waiters.push(waiter);
            self.connections
                .send_to_all(Side::Links, &Control::Enter { rank }.with_payload(0, entry));
        }
        self.release_if_complete();
        Ok(())
    }

    fn release_if_complete(&mut self) {
        let is_awaited = |survival: &Survival, rank: u32| {
            self.fence.entry(rank).is_none()
                && !survival.is_lost(rank, self.ranks[rank as usize].state)
        };
        let is_complete = match &self.survival {
            Some(it) => {
                !self.fence.waiters.is_empty()
                    && !(0..self.info.size).any(|rank| is_awaited(it, rank))
            }
            None => self.fence.missing == 0,
        };
        if is_complete {
            let messages = self.fence.complete(self.survival.as_mut());
            self.answer_waiters(&messages);
            (0..self.info.size).for_each(|rank| self.check_fence(rank));
        }
    }

    /// Breaks the fence, for good, if `rank` has died or has gone without entering it.
    pub(super) fn check_fence(&mut self, rank: u32) {
        let found = &self.ranks[rank as usize];
        let state = found.state;
        // In a job that survives, one that has left may yet fail, and so come back.
        if self.survival.is_some() && state != PeerState::Exited {
            if state == PeerState::Failed {
                self.release_if_complete();
            }
            return;
        }
        let never_enters = state.is_gone() && self.fence.entry(rank).is_none();
        if self.fence.broken.is_none() && (state == PeerState::Failed || never_enters) {
            let (state, how) = (WireState(state), found.how.clone());
            let broken = Control::FenceBroken { rank, state, how }.message(0);
            self.answer_waiters(std::slice::from_ref(&broken));
            self.fence.broken = Some(broken);
        }
    }

    fn answer_waiters(&mut self, messages: &[Message]) {
        for waiter in self.fence.waiters.drain(..) {
            messages.iter().for_each(|message| self.connections.send(waiter, message));
        }
    }
}
