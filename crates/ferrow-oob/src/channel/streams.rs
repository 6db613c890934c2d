//! This process's ends of the streams that its daemon relays.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;

use ferrow_core::Address;
use ferrow_wire::{Origin, ReadBuffers, StreamEvent, StreamId};

use crate::protocol::STREAM_LIMIT_BYTES;

/// The daemons vouch for every process of the job.
const ORIGIN: Origin = Origin::Local { passes_descriptors: false };

#[derive(Default)]
struct Stream {
    is_open: bool,
    input: VecDeque<u8>,
    /// Why it is over: empty if the other end closed it.
    end: Option<String>,
}

#[derive(Default)]
pub(super) struct Streams {
    all: BTreeMap<u64, Stream>,
    readable: BTreeSet<u64>,
    blocked: BTreeSet<u64>,
    /// Streams that have come, and that the transport has yet to hear of.
    incoming: BTreeMap<u64, Address>,
    events: Vec<StreamEvent>,
    abandoned: bool,
}

impl Streams {
    pub(super) fn dial(&mut self, number: u64) {
        self.all.insert(number, Stream::default());
    }

    /// Returns false if there is no transport to take it.
    pub(super) fn accept(&mut self, number: u64, from: Address) -> bool {
        if !self.abandoned {
            self.all.insert(number, Stream { is_open: true, ..Stream::default() });
            self.incoming.insert(number, from);
        }
        !self.abandoned
    }

    pub(super) fn handle_opened(&mut self, number: u64) {
        if let Some(stream) = self.all.get_mut(&number).filter(|stream| !stream.is_open) {
            stream.is_open = true;
            self.events.push(StreamEvent::Connected { stream: StreamId(number), origin: ORIGIN });
        }
    }

    /// The error is why the stream was cut.
    pub(super) fn handle_data(&mut self, number: u64, bytes: &[u8]) -> Result<(), &'static str> {
        let Some(stream) = self.all.get_mut(&number).filter(|it| it.is_open && it.end.is_none())
        else {
            return Ok(());
        };
        if stream.input.len() + bytes.len() > STREAM_LIMIT_BYTES {
            let reason = "the stream was cut: its sender went past the window";
            self.handle_close(number, reason.into());
            return Err(reason);
        }
        stream.input.extend(bytes);
        self.readable.insert(number);
        Ok(())
    }

    pub(super) fn handle_close(&mut self, number: u64, reason: String) {
        if self.incoming.contains_key(&number) {
            // It was never answered, so it holds no message.
            self.remove(number);
        }
        let Some(stream) = self.all.get_mut(&number).filter(|it| it.end.is_none()) else { return };
        if stream.is_open {
            self.readable.insert(number);
        } else {
            let cause = io::Error::new(io::ErrorKind::ConnectionRefused, reason.clone());
            self.events.push(StreamEvent::Failed { stream: StreamId(number), cause });
        }
        stream.end = Some(reason);
    }

    pub(super) fn end_all(&mut self, reason: &str) {
        for number in Vec::from_iter(self.all.keys().copied()) {
            self.handle_close(number, reason.into());
        }
    }

    pub(super) fn is_live(&self, number: u64) -> bool {
        self.all.get(&number).is_some_and(|stream| stream.end.is_none())
    }

    pub(super) fn mark_blocked(&mut self, number: u64) {
        self.blocked.insert(number);
    }

    pub(super) fn handle_writable(&mut self) {
        let blocked = std::mem::take(&mut self.blocked);
        self.events.extend(blocked.into_iter().map(StreamId).map(StreamEvent::Writable));
    }

    pub(super) fn read(&mut self, number: u64, buffers: ReadBuffers<'_>) -> io::Result<usize> {
        let stream = self.all.get_mut(&number).ok_or(io::ErrorKind::NotConnected)?;
        if stream.input.is_empty() {
            return match stream.end.as_deref() {
                None => Err(io::ErrorKind::WouldBlock.into()),
                Some("") => Ok(0),
                Some(reason) => Err(io::Error::other(reason)),
            };
        }
        let before = stream.input.len();
        for (buffer, most) in buffers {
            let count = most.min(stream.input.len());
            let (front, back) = stream.input.as_slices();
            let of_front = count.min(front.len());
            buffer.extend_from_slice(&front[..of_front]);
            buffer.extend_from_slice(&back[..count - of_front]);
            stream.input.drain(..count);
        }
        if stream.input.is_empty() && stream.end.is_none() {
            self.readable.remove(&number);
        }
        Ok(before - stream.input.len())
    }

    /// Forgets a stream. Returns whether the daemon still knows it.
    pub(super) fn remove(&mut self, number: u64) -> bool {
        self.readable.remove(&number);
        self.blocked.remove(&number);
        self.incoming.remove(&number);
        self.all.remove(&number).is_some_and(|stream| stream.end.is_none())
    }

    /// Forgets every stream, and takes no more. Returns those that the daemon still knows.
    pub(super) fn abandon(&mut self) -> Vec<u64> {
        let all = std::mem::replace(self, Self { abandoned: true, ..Self::default() }).all;
        all.into_iter().filter(|(_, it)| it.end.is_none()).map(|(number, _)| number).collect()
    }

    pub(super) fn has_events(&self) -> bool {
        !(self.events.is_empty() && self.readable.is_empty() && self.incoming.is_empty())
    }

    pub(super) fn report(&mut self, events: &mut Vec<StreamEvent>) {
        while let Some((number, from)) = self.incoming.pop_first() {
            events.push(StreamEvent::Accepted { stream: StreamId(number), from, origin: ORIGIN });
        }
        events.append(&mut self.events);
        events.extend(self.readable.iter().map(|number| StreamEvent::Readable(StreamId(*number))));
    }
}
