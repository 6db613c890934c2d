//! What a reactor tells its owner.

use std::ops::Deref;
use std::time::Instant;
use std::{fmt, io, mem};

use bytes::Bytes;
use ferrow_core::Address;

use super::{ChannelId, EntryId, Reactor};
use crate::channel::{Channel, ChannelEvent, Next};

/// What has happened on a channel.
#[derive(Debug)]
#[non_exhaustive]
pub enum ReactorEvent<'a> {
    /// A listener has a new channel, which is open.
    #[non_exhaustive]
    Accepted {
        /// Where it came from.
        from: Address,
    },
    /// A channel that this side started is open.
    Connected,
    /// A message has arrived.
    #[non_exhaustive]
    Received {
        /// The message.
        data: Data<'a>,
        /// The immediate data that was sent with it.
        immediate: Option<u32>,
    },
    /// A send is over, and its buffer is released. Each key comes back once.
    #[non_exhaustive]
    Sent {
        /// What the send was given.
        key: u64,
        /// False if the channel ended first. The message may then have arrived or not.
        completed: bool,
    },
    /// A send that answered `WouldBlock` may be tried again.
    Writable,
    /// The channel's last event. Every key has come back.
    #[non_exhaustive]
    Closed {
        /// `None` if either side closed it. Operations that this cancelled are no fault.
        fault: Option<io::Error>,
    },
}

/// A message where it was received. Its buffer is posted again when this is dropped.
pub struct Data<'a>(Place<'a>);

enum Place<'a> {
    /// The channel's next packet, until it is kept.
    Packet(Option<&'a mut Channel>),
    Pulled(Bytes),
}

impl Data<'_> {
    /// Keeps the message in its buffer, which is posted again only once the last clone of the
    /// result is dropped. A channel has 16 such buffers. Up to half may be kept for long; past
    /// that the sender may have to wait.
    pub fn keep(mut self) -> Bytes {
        match &mut self.0 {
            Place::Packet(channel) => channel.take().map(Channel::keep_packet).unwrap_or_default(),
            Place::Pulled(bytes) => mem::take(bytes),
        }
    }
}

impl Deref for Data<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Place::Packet(channel) => match channel.as_deref().map(Channel::peek) {
                Some(Next::Packet(bytes, _)) => bytes,
                _ => &[],
            },
            Place::Pulled(bytes) => bytes,
        }
    }
}

impl Drop for Data<'_> {
    fn drop(&mut self) {
        let length = self.len();
        if let Place::Packet(Some(channel)) = &mut self.0 {
            channel.advance(length);
        }
    }
}

impl fmt::Debug for Data<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Data({} bytes)", self.len())
    }
}

/// The most messages of one channel in one poll.
const MESSAGES_PER_POLL: usize = 32;

impl Reactor {
    /// Does a bounded amount of work, and calls `handle` with what has happened. Nothing moves
    /// unless the owner polls.
    ///
    /// # Errors
    /// Only when the whole reactor is unusable, as in a forked child.
    pub fn poll(&mut self, mut handle: impl FnMut(ChannelId, ReactorEvent<'_>)) -> io::Result<()> {
        let mut readable = mem::take(&mut self.readable);
        self.turn(Instant::now(), |id| readable.push(id))?;
        let mut all = mem::take(&mut self.events);
        for (id, event) in all.drain(..) {
            if matches!(event, ChannelEvent::Accepted(_) | ChannelEvent::Connected) {
                _ = self.channel(id).map(Channel::allow_pulls);
            }
            let event = match event {
                ChannelEvent::Accepted(from) => ReactorEvent::Accepted { from },
                ChannelEvent::Connected => ReactorEvent::Connected,
                ChannelEvent::Writable => ReactorEvent::Writable,
                ChannelEvent::Sent { key, completed } => ReactorEvent::Sent { key, completed },
                ChannelEvent::Failed(cause) => ReactorEvent::Closed { fault: Some(cause) },
                ChannelEvent::Gone(fault) => ReactorEvent::Closed { fault },
                ChannelEvent::Transferred(..) | ChannelEvent::Withdrawn(_) => continue,
            };
            handle(ChannelId(id), event);
        }
        self.events = all;
        for id in readable.drain(..) {
            self.deliver(id, |event| handle(ChannelId(id), event));
        }
        self.readable = readable;
        Ok(())
    }

    fn deliver(&mut self, id: EntryId, mut handle: impl FnMut(ReactorEvent<'_>)) {
        for _ in 0..MESSAGES_PER_POLL {
            let Ok(channel) = self.channel(id) else { return };
            let (place, immediate) = match channel.peek() {
                Next::Nothing => return,
                Next::Packet(_, immediate) => (Place::Packet(Some(channel)), immediate),
                Next::Pulled => match channel.take_pulled() {
                    Some((data, immediate)) => (Place::Pulled(data.freeze()), immediate),
                    None => return,
                },
                Next::End => {
                    self.entries[id].fault = channel.fault();
                    return self.close(ChannelId(id));
                }
            };
            handle(ReactorEvent::Received { data: Data(place), immediate });
        }
    }
}
