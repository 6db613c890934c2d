//! Pulling what the peer offers.

use std::collections::VecDeque;
use std::io;

use bytes::BytesMut;
use ferrow_wire::RemoteKey;

use super::header::Offer;
use super::sender::{MAX_OFFER_BYTES, MAX_OFFERS};
use super::{Channel, Purpose, Queue};
use crate::raw::{Memory, cut};

/// No further pull starts while this much has been started and not yet taken.
const PULL_AHEAD_BYTES: usize = 2 << 20;

struct Pull {
    offer: Offer,
    /// Where it will land, if the provider has turned it down once.
    sink: Memory,
    data: Option<BytesMut>,
}

#[derive(Default)]
pub(super) struct Pulls {
    untaken: VecDeque<Pull>,
    /// How many have ever been taken, reported to the peer, finished in a row, and started.
    taken: u64,
    reported: u64,
    finished: u64,
    started: u64,
    ahead_bytes: usize,
    /// What is left of a buffer that several offers fill.
    landing: BytesMut,
    /// How many of the bytes to pull next get a buffer for each offer instead.
    apart_bytes: usize,
    /// Whether the peer has announced offers that did not follow, and so is no longer believed.
    is_erratic: bool,
}

impl Pulls {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.untaken.is_empty()
    }

    fn offered(&self) -> u64 {
        self.taken + self.untaken.len() as u64
    }

    /// Returns false if the offer is beyond the limits.
    pub(super) fn add(&mut self, offer: Offer) -> bool {
        let is_sound = (1..=MAX_OFFER_BYTES).contains(&(offer.bytes.get() as usize))
            && self.offered() - self.reported < MAX_OFFERS as u64;
        self.untaken.extend(is_sound.then_some(Pull { offer, sink: Memory::None, data: None }));
        is_sound
    }

    #[inline]
    pub(super) fn unreported(&self) -> u8 {
        (self.finished - self.reported) as u8
    }

    #[inline]
    pub(super) fn report(&mut self, pulls: u8) {
        self.reported += u64::from(pulls);
    }

    fn get(&mut self, number: u64) -> Option<&mut Pull> {
        self.untaken.get_mut(number.checked_sub(self.taken)? as usize)
    }

    pub(super) fn finish(&mut self, number: u64, data: Option<BytesMut>) {
        if let Some(pull) = self.get(number) {
            pull.data = data;
        }
        while self.get(self.finished).is_some_and(|pull| pull.data.is_some()) {
            self.finished += 1;
        }
    }

    /// The length of the oldest, if it has arrived.
    #[inline]
    pub(super) fn peek(&self) -> Option<usize> {
        Some(self.untaken.front()?.data.as_ref()?.len())
    }

    /// The oldest, with its tag.
    pub(super) fn take(&mut self) -> Option<(BytesMut, u64)> {
        self.ahead_bytes -= self.peek()?;
        self.taken += 1;
        let Pull { offer, data, .. } = self.untaken.pop_front()?;
        Some((data?, offer.tag.get()))
    }

    /// The size of a new buffer for an offer of `bytes`, unless it goes on filling the last.
    fn plan_landing(&mut self, bytes: usize, following: usize) -> Option<usize> {
        let (left, announced) = (self.landing.capacity(), (bytes + following).min(MAX_OFFER_BYTES));
        self.is_erratic |= left > 0 && !(bytes..=announced).contains(&left);
        let whole = if self.is_erratic || self.apart_bytes > 0 { bytes } else { announced };
        self.apart_bytes = self.apart_bytes.saturating_sub(bytes);
        (!(bytes..=whole).contains(&left)).then_some(whole)
    }

    pub(super) fn discard(&mut self) {
        self.untaken.clear();
        self.landing = BytesMut::new();
    }
}

impl Channel {
    /// Gives each offer among the next `bytes` a buffer of its own, whatever follows it.
    pub(crate) fn pull_apart(&mut self, bytes: usize) {
        let pulls = &mut self.arrivals.pulls;
        pulls.apart_bytes = bytes.saturating_sub(pulls.ahead_bytes);
    }

    pub(super) fn start_pulls(&mut self, queue: &mut Queue) -> io::Result<()> {
        let pulls = &mut self.arrivals.pulls;
        // Offers wait until somebody takes them, so that a caller who is turned away costs no memory.
        while self.is_attached
            && pulls.started < pulls.offered()
            && pulls.ahead_bytes < PULL_AHEAD_BYTES
            && pulls.started - pulls.finished < MAX_OFFERS as u64 / 2
        {
            let index = (pulls.started - pulls.taken) as usize;
            let Offer { key, address, bytes, following, .. } = pulls.untaken[index].offer;
            let bytes = bytes.get() as usize;
            if matches!(pulls.untaken[index].sink, Memory::None) {
                if let Some(whole) = pulls.plan_landing(bytes, following.get() as usize) {
                    pulls.landing = queue.sink(self.seat, whole)?;
                }
                pulls.untaken[index].sink = Memory::Sink(cut(&mut pulls.landing, bytes));
                if pulls.landing.capacity() == 0 {
                    pulls.landing = BytesMut::new();
                }
            }
            let place = RemoteKey { key: key.get(), address: address.get() };
            let is_taken = queue.transfer(
                self.seat,
                &mut pulls.untaken[index].sink,
                place,
                Purpose::Pull(pulls.started),
            )?;
            self.stall.note(is_taken);
            if !is_taken {
                break;
            }
            pulls.started += 1;
            pulls.ahead_bytes += bytes;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of the buffers that `offers` get, each with its bytes and what it says will follow.
    fn buffers(offers: &[(usize, usize)]) -> Vec<usize> {
        let (mut pulls, mut sizes) = (Pulls::default(), Vec::new());
        for &(bytes, following) in offers {
            if let Some(size) = pulls.plan_landing(bytes, following) {
                pulls.landing = BytesMut::with_capacity(size);
                sizes.push(size);
            }
            cut(&mut pulls.landing, bytes);
        }
        sizes
    }

    #[test]
    fn the_pieces_of_a_payload_share_a_buffer_until_an_announcement_is_false() {
        assert_eq!(buffers(&[(4, 5), (4, 1), (1, 0), (2, 2), (2, 0)]), [9, 4]);
        assert_eq!(buffers(&[(1, 999), (1, 0), (1, 999), (1, 0)]), [1000, 1, 1, 1]);
    }
}
