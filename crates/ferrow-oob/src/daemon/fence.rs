//! The fence. Every daemon hears of every rank that enters, and releases its own.

use std::collections::VecDeque;

use ferrow_core::{Bytes, Message};

use super::hub::{Breach, Hub};
use super::parties::{PartyId, Side};
use crate::protocol::{self, Coded, ENTRY_LIMIT_BYTES, Note};
use crate::{PeerState, values};

pub(super) struct Fence {
    /// What each rank has brought. Another daemon may be one fence ahead, and no more.
    entries: Vec<VecDeque<Bytes>>,
    /// How many ranks have yet to enter.
    missing: usize,
    /// The processes that wait to be released.
    waiters: Vec<PartyId>,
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

    /// Takes every rank's entry, as the messages that release a process.
    fn complete(&mut self) -> Vec<Message> {
        let (mut messages, mut chunk) = (Vec::new(), Vec::new());
        for (rank, entries) in (0..).zip(&mut self.entries) {
            if let Some(entry) = entries.pop_front().filter(|entry| !entry.is_empty()) {
                values::append_entry(&mut chunk, rank, &entry);
            }
            if chunk.len() >= ENTRY_LIMIT_BYTES {
                messages.push(Note::Values.carrying(0, std::mem::take(&mut chunk)));
            }
        }
        messages.extend((!chunk.is_empty()).then(|| Note::Values.carrying(0, chunk)));
        messages.push(Note::Released.message(0));
        self.missing = self.entries.iter().filter(|entries| entries.is_empty()).count();
        messages
    }
}

impl Hub {
    pub(super) fn handle_enter(&mut self, rank: u32, entry: &[u8]) -> Result<(), Breach> {
        let is_own = self.terms.own.contains(&rank);
        let waiter = self.ranks[rank as usize].via.filter(|_| is_own);
        if let Some(broken) = &self.fence.broken {
            waiter.into_iter().for_each(|waiter| self.parties.send(waiter, broken));
            return Ok(());
        }
        let entries = &mut self.fence.entries[rank as usize];
        if entries.len() >= if is_own { 1 } else { 2 } {
            return Err(format!("rank {rank} into a fence that it is in already"));
        }
        if entry.len() > protocol::entry_limit_bytes(self.terms.size) {
            return Err("more than a rank may bring to a fence".into());
        }
        let entry = Bytes::copy_from_slice(entry);
        self.fence.missing -= usize::from(entries.is_empty());
        entries.push_back(entry.clone());
        if let Some(waiter) = waiter {
            self.fence.waiters.push(waiter);
            self.parties.send_to_all(Side::Links, &Note::Enter { rank }.carrying(0, entry));
        }
        if self.fence.missing == 0 {
            let messages = self.fence.complete();
            self.answer_waiters(&messages);
            (0..self.terms.size).for_each(|rank| self.review_fence(rank));
        }
        Ok(())
    }

    /// Breaks the fence, for good, if `rank` has died or has gone without entering it.
    pub(super) fn review_fence(&mut self, rank: u32) {
        let found = &self.ranks[rank as usize];
        let state = found.state;
        let never_enters = state.is_gone() && self.fence.entry(rank).is_none();
        if self.fence.broken.is_none() && (state == PeerState::Failed || never_enters) {
            let (state, how) = (Coded(state), found.how.clone());
            let broken = Note::FenceBroken { rank, state, how }.message(0);
            self.answer_waiters(std::slice::from_ref(&broken));
            self.fence.broken = Some(broken);
        }
    }

    fn answer_waiters(&mut self, messages: &[Message]) {
        for waiter in self.fence.waiters.drain(..) {
            messages.iter().for_each(|message| self.parties.send(waiter, message));
        }
    }
}
