//! Streams from one party to another.
//!
//! The two ends give each other credit, so a daemon holds at most a window of an honest stream,
//! and can cut one that goes past it. It never has to hold up a sender for a slow receiver.

use ferrow_core::Bytes;

use super::hub::{Breach, Hub};
use super::parties::{Across, End, Kind, PartyId, Side, Stream};
use super::ranks::shortened;
use crate::PeerState;
use crate::name::out_of_range;
use crate::protocol::{MAX_STREAMS, Note, STREAM_LIMIT_BYTES};

/// The most that waits for one party, on all its streams.
pub(super) const BACKLOG_LIMIT_BYTES: usize = 256 << 20;
/// The most streams over one link.
const MAX_LINK_STREAMS: usize = 1 << 20;

impl Hub {
    pub(super) fn handle_open(
        &mut self,
        end: End,
        to: u32,
        caller: Option<u32>,
        probe: bool,
    ) -> Result<(), Breach> {
        let (id, number) = end;
        let refusal = self.check_destination(id, to).and_then(|()| self.check_room(id)).err();
        let Some(party) = self.parties.all.get_mut(&id) else { return Ok(()) };
        if number == 0 || number % 2 == party.last_number % 2 || party.streams.contains_key(&number)
        {
            return Err("a stream number that is not its to use".into());
        }
        if let Some(reason) = refusal {
            self.parties.tell(id, number, &Note::Close { reason });
            return Ok(());
        }
        // A process is known by the rank that it holds, whatever it says.
        let from = match &party.kind {
            Kind::Application(held) => held.first().copied(),
            Kind::Voice => None,
            Kind::Link(_) => caller,
        };
        party.streams.insert(number, Stream { across: Across::Waiting(to), held_bytes: 0 });
        self.ranks[to as usize].waiting.insert(end, Note::Open { to, from, probe });
        self.release_waiting(to);
        Ok(())
    }

    fn check_destination(&self, from: PartyId, to: u32) -> Result<(), String> {
        let rank = self.ranks.get(to as usize).ok_or_else(|| out_of_range(to, self.terms.size))?;
        let is_application = |id| matches!(self.parties.all[id].kind, Kind::Application(_));
        if self.terms.own.contains(&to)
            || is_application(&from) && rank.state != PeerState::Unserved
        {
            return Ok(());
        }
        Err(format!("rank {to} {}; try the next transport", PeerState::Unserved))
    }

    fn check_room(&self, id: PartyId) -> Result<(), String> {
        let limit = if id.0 == Side::Links { MAX_LINK_STREAMS } else { MAX_STREAMS };
        match self.parties.all.get(&id) {
            Some(party) if party.streams.len() >= limit => {
                Err(format!("one end has reached its limit of {limit} streams"))
            }
            Some(party) if party.outbox.bytes() > BACKLOG_LIMIT_BYTES => {
                Err(format!("one end has {BACKLOG_LIMIT_BYTES} bytes unread"))
            }
            _ => Ok(()),
        }
    }

    /// Opens or refuses the streams that wait for `rank`, unless it is still expected here.
    pub(super) fn release_waiting(&mut self, rank: u32) {
        let found = &mut self.ranks[rank as usize];
        let way = match found.via {
            _ if found.state.is_gone() => Err(found.describe(rank)),
            Some(via) => Ok(via),
            None => return,
        };
        for (end, open) in std::mem::take(&mut found.waiting) {
            match way.clone().and_then(|via| self.check_room(via).map(|()| via)) {
                Ok(via) => self.join(end, via, &open),
                Err(reason) => self.hang_up(end, &reason),
            }
        }
    }

    fn join(&mut self, end: End, via: PartyId, open: &Note) {
        let Some(party) = self.parties.all.get_mut(&via) else { return };
        party.last_number += 2;
        let number = party.last_number;
        party.streams.insert(number, Stream { across: Across::Joined(end), held_bytes: 0 });
        if let Some(stream) = self.stream(end) {
            stream.across = Across::Joined((via, number));
        }
        self.parties.tell(via, number, open);
    }

    /// A flood of these is cut like a flood of data.
    pub(super) fn handle_opened(&mut self, end: End) {
        if let Some((to, number)) = self.way_across(end, 0) {
            self.parties.tell(to, number, &Note::Opened);
        }
    }

    pub(super) fn handle_data(&mut self, end: End, bytes: &Bytes) {
        if let Some(other) = self.way_across(end, bytes.len()) {
            self.parties.send_data(other, bytes);
        }
    }

    /// The other end, if it has room for `bytes` more. If it has none, the stream is cut.
    fn way_across(&mut self, end: End, bytes: usize) -> Option<End> {
        let Across::Joined(other) = self.stream(end)?.across else { return None };
        let reason = if self.stream(other)?.held_bytes + bytes > STREAM_LIMIT_BYTES {
            "the stream was cut: its sender went past the window"
        } else if self.parties.all.get(&other.0)?.outbox.bytes() > BACKLOG_LIMIT_BYTES {
            "the stream was cut: too much waits for its receiver"
        } else {
            return Some(other);
        };
        self.hang_up(end, reason);
        self.hang_up(other, reason);
        None
    }

    /// The party at `end` has closed its stream.
    pub(super) fn end_stream(&mut self, end: End, reason: &str) {
        if let Some(stream) = self.take_stream(end) {
            self.end_across(end, &stream.across, shortened(reason));
        }
    }

    pub(super) fn end_across(&mut self, end: End, across: &Across, reason: &str) {
        match *across {
            Across::Waiting(rank) => _ = self.ranks[rank as usize].waiting.remove(&end),
            Across::Joined(other) => self.hang_up(other, reason),
        }
    }

    fn hang_up(&mut self, end: End, reason: &str) {
        if self.take_stream(end).is_some() {
            self.parties.tell(end.0, end.1, &Note::Close { reason: reason.into() });
        }
    }

    fn stream(&mut self, (id, number): End) -> Option<&mut Stream> {
        self.parties.all.get_mut(&id)?.streams.get_mut(&number)
    }

    fn take_stream(&mut self, (id, number): End) -> Option<Stream> {
        self.parties.all.get_mut(&id)?.streams.remove(&number)
    }
}
