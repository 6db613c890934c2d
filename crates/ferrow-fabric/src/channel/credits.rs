//! A packet is sent only when the peer has posted a buffer for it.

use crate::raw::RECEIVES;

/// One receive buffer is set aside for the goodbye.
const ALL: u8 = RECEIVES as u8 - 1;

#[derive(Debug)]
pub(super) struct Credits {
    /// How many packets this side may send.
    held: u8,
    /// How many the peer may, counting those on their way.
    lent: u8,
    /// Buffers that have been posted again, and that the peer has yet to hear of.
    owed: u8,
    /// Whether the peer has sent more than counts since it last had any back.
    peer_is_busy: bool,
}

impl Credits {
    pub(super) const EVEN: Self = Self { held: ALL, lent: ALL, owed: 0, peer_is_busy: false };
    /// For the side that speaks first. Its first packet gives the other its credits.
    pub(super) const FIRST: Self = Self { lent: 0, owed: ALL, ..Self::EVEN };
    pub(super) const SECOND: Self = Self { held: 0, ..Self::EVEN };

    /// The last credit is only for giving some back, so that the two sides never both run dry.
    #[inline]
    pub(super) fn allow_data(&self) -> bool {
        self.held > 1
    }

    #[inline]
    pub(super) fn allow_bare(&self) -> bool {
        self.held > 1 || self.held == 1 && self.owed > 0
    }

    /// Whether what is owed is worth a packet of its own.
    #[inline]
    pub(super) fn are_due(&self) -> bool {
        self.owed >= ALL / 2 || self.peer_is_busy && self.owed > 0 && self.lent <= ALL / 4
    }

    #[inline]
    pub(super) fn owed(&self) -> u8 {
        self.owed
    }

    /// A packet has left, with all that was [owed](Self::owed).
    #[inline]
    pub(super) fn spend(&mut self) {
        self.held -= 1;
        self.lent += std::mem::take(&mut self.owed);
        self.peer_is_busy &= self.lent <= ALL / 4;
    }

    /// A packet has come, which `granted` some. Returns false if the peer miscounts.
    #[inline]
    pub(super) fn receive(&mut self, granted: u8, is_data: bool) -> bool {
        let is_sound = self.lent > 0 && granted <= ALL - self.held;
        if is_sound {
            (self.lent, self.held) = (self.lent - 1, self.held + granted);
            self.peer_is_busy |= is_data;
        }
        is_sound
    }

    #[inline]
    pub(super) fn posted(&mut self, buffers: usize) {
        self.owed = (self.owed + buffers as u8).min(ALL - self.lent);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct Side {
        credits: Credits,
        /// What is on its way here: credits granted, and whether it is data.
        incoming: VecDeque<(u8, bool)>,
        unsent: usize,
        kept: usize,
    }

    /// Sends or receives one packet, if either can be done. Up to `keeps` buffers are never posted.
    fn step(sides: &mut [Side; 2], who: usize, sends: bool, keeps: usize) -> bool {
        let side = &mut sides[who];
        if !sends {
            let Some((granted, is_data)) = side.incoming.pop_front() else { return false };
            assert!(side.credits.receive(granted, is_data));
            let is_kept = is_data && side.kept < keeps;
            side.kept += usize::from(is_kept);
            side.credits.posted(usize::from(!is_kept));
            return true;
        }
        let is_data = side.unsent > 0 && side.credits.allow_data();
        if !(is_data || side.credits.are_due() && side.credits.allow_bare()) {
            return false;
        }
        let packet = (side.credits.owed(), is_data);
        side.credits.spend();
        side.unsent -= usize::from(is_data);
        sides[1 - who].incoming.push_back(packet);
        assert!(sides[1 - who].incoming.len() + sides[1 - who].kept <= ALL.into(), "an overrun");
        true
    }

    #[test]
    fn in_any_order_everything_is_sent_without_an_overrun_and_then_both_fall_silent() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sides = [Credits::FIRST, Credits::SECOND].map(|credits| Side {
                credits,
                incoming: VecDeque::new(),
                unsent: random.usize(..100),
                kept: 0,
            });
            let keeps = random.usize(..=ALL as usize / 2);
            let mut moves = [(0, false), (0, true), (1, false), (1, true)];
            let fell_silent = (0..5000).any(|_| {
                random.shuffle(&mut moves);
                !moves.iter().any(|&(who, sends)| step(&mut sides, who, sends, keeps))
            });
            assert!(fell_silent && sides.iter().all(|side| side.unsent == 0), "seed {seed}");
        }
    }
}
