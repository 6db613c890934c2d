//! Streams from one connection to another.
//!
//! The two ends give each other credit, so a daemon holds at most a window of an honest stream,
//! and can cut one that goes past it. It never has to hold up a sender for a slow receiver.

use ferrow_core::Bytes;

use super::connections::{ConnectionKey, Kind, OtherEnd, Side, Stream, StreamEnd};
use super::ranks::truncated;
use super::state::{State, Violation};
use crate::protocol::{Control, MAX_STREAMS, PeerState, STREAM_LIMIT_BYTES, out_of_range};

/// The most that waits for one connection, on all its streams.
pub(super) const BACKLOG_LIMIT_BYTES: usize = 256 << 20;
/// The most streams over one link.
const MAX_LINK_STREAMS: usize = 1 << 20;

impl State {
    pub(super) fn handle_open(
        &mut self,
        end: StreamEnd,
        to: u32,
        caller: Option<u32>,
        probe: bool,
    ) -> Result<(), Violation> {
        let (id, number) = end;
        let refusal = self.check_destination(id, to).and_then(|()| self.check_room(id)).err();
        let Some(connection) = self.connections.all.get_mut(&id) else { return Ok(()) };
        if number == 0
            || number % 2 == connection.last_number % 2
            || connection.streams.contains_key(&number)
        {
            return Err("a stream number that is not its to use".into());
        }
        if let Some(reason) = refusal {
            self.connections.send_control(id, number, &Control::Close { reason });
            return Ok(());
        }
        // A process is known by the rank that it holds, whatever it says.
        let from = match &connection.kind {
            Kind::Application(held) => held.first().copied(),
            Kind::Daemon => None,
            Kind::Link(_) => caller,
        };
        connection
            .streams
            .insert(number, Stream { other_end: OtherEnd::Waiting(to), held_bytes: 0 });
        self.ranks[to as usize].waiting.insert(end, Control::Open { to, from, probe });
        self.release_waiting(to);
        Ok(())
    }

    fn check_destination(&self, from: ConnectionKey, to: u32) -> Result<(), String> {
        let rank = self.ranks.get(to as usize).ok_or_else(|| out_of_range(to, self.info.size))?;
        let is_application = |id| matches!(self.connections.all[id].kind, Kind::Application(_));
        if self.info.local.contains(&to)
            || is_application(&from) && rank.state != PeerState::Unserved
        {
            return Ok(());
        }
        Err(format!("rank {to} {}; try the next transport", PeerState::Unserved))
    }

    fn check_room(&self, id: ConnectionKey) -> Result<(), String> {
        let limit = if id.0 == Side::Links { MAX_LINK_STREAMS } else { MAX_STREAMS };
        match self.connections.all.get(&id) {
            Some(connection) if connection.streams.len() >= limit => {
                Err(format!("one end has reached its limit of {limit} streams"))
            }
            Some(connection) if connection.outbox.bytes() > BACKLOG_LIMIT_BYTES => {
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
                Err(reason) => self.close_stream(end, &reason),
            }
        }
    }

    fn join(&mut self, end: StreamEnd, via: ConnectionKey, open: &Control) {
        let Some(connection) = self.connections.all.get_mut(&via) else { return };
        connection.last_number += 2;
        let number = connection.last_number;
        connection
            .streams
            .insert(number, Stream { other_end: OtherEnd::Joined(end), held_bytes: 0 });
        if let Some(stream) = self.stream(end) {
            stream.other_end = OtherEnd::Joined((via, number));
        }
        self.connections.send_control(via, number, open);
    }

    /// A flood of these is cut like a flood of data.
    pub(super) fn handle_opened(&mut self, end: StreamEnd) {
        if let Some((to, number)) = self.other_end_with_room(end, 0) {
            self.connections.send_control(to, number, &Control::Opened);
        }
    }

    pub(super) fn handle_data(&mut self, end: StreamEnd, bytes: &Bytes) {
        if let Some(other) = self.other_end_with_room(end, bytes.len()) {
            self.connections.send_data(other, bytes);
        }
    }

    /// The other end, if it has room for `bytes` more. If it has none, the stream is cut.
    fn other_end_with_room(&mut self, end: StreamEnd, bytes: usize) -> Option<StreamEnd> {
        let OtherEnd::Joined(other) = self.stream(end)?.other_end else { return None };
        let reason = if self.stream(other)?.held_bytes + bytes > STREAM_LIMIT_BYTES {
            "the stream was cut: its sender went past the window"
        } else if self.connections.all.get(&other.0)?.outbox.bytes() > BACKLOG_LIMIT_BYTES {
            "the stream was cut: too much waits for its receiver"
        } else {
            return Some(other);
        };
        self.close_stream(end, reason);
        self.close_stream(other, reason);
        None
    }

    /// The connection at `end` has closed its stream.
    pub(super) fn handle_close(&mut self, end: StreamEnd, reason: &str) {
        if let Some(stream) = self.take_stream(end) {
            self.close_other_end(end, &stream.other_end, truncated(reason));
        }
    }

    pub(super) fn close_other_end(&mut self, end: StreamEnd, other_end: &OtherEnd, reason: &str) {
        match *other_end {
            OtherEnd::Waiting(rank) => _ = self.ranks[rank as usize].waiting.remove(&end),
            OtherEnd::Joined(other) => self.close_stream(other, reason),
        }
    }

    fn close_stream(&mut self, end: StreamEnd, reason: &str) {
        if self.take_stream(end).is_some() {
            self.connections.send_control(end.0, end.1, &Control::Close { reason: reason.into() });
        }
    }

    fn stream(&mut self, (id, number): StreamEnd) -> Option<&mut Stream> {
        self.connections.all.get_mut(&id)?.streams.get_mut(&number)
    }

    fn take_stream(&mut self, (id, number): StreamEnd) -> Option<Stream> {
        self.connections.all.get_mut(&id)?.streams.remove(&number)
    }
}
