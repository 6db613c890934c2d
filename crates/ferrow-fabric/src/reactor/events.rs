//! What a reactor tells its owner.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io, mem};

use bytes::Bytes;
use ferrow_core::Address;
use ferrow_os::Notifier;

use super::{ChannelId, Reactor, Window};
use crate::channel::{ChannelEvent, Next};
use crate::watch::EntryId;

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

/// A message where it was received. The sender gets its room back when this is dropped.
pub struct Data<'a>(Place<'a>);

enum Place<'a> {
    Packet { bytes: &'a [u8], window: &'a Window, notifier: &'a Arc<Notifier> },
    Pulled(Bytes),
}

impl Data<'_> {
    /// Keeps the message. If it came in a packet, the sender gets its room back only once the last
    /// clone of the result is dropped. A channel has room for 16 messages. Up to half may be kept
    /// for long; past that the sender may have to wait.
    pub fn keep(self) -> Bytes {
        match self.0 {
            Place::Packet { bytes, window, notifier } => {
                Bytes::from_owner(window.keep(bytes, notifier))
            }
            Place::Pulled(bytes) => bytes,
        }
    }
}

impl Deref for Data<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Place::Packet { bytes, .. } => bytes,
            Place::Pulled(bytes) => bytes,
        }
    }
}

impl fmt::Debug for Data<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Data({} bytes)", self.len())
    }
}

/// Immediate data travels in a message's tag, under a bit that says that there is some.
pub(super) fn tag_for(immediate: Option<u32>) -> u64 {
    immediate.map_or(0, |data| 1 << 32 | u64::from(data))
}

fn immediate_in(tag: u64) -> Option<u32> {
    (tag >> 32 != 0).then_some(tag as u32)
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
        self.turn(Instant::now())?;
        let mut all = mem::take(&mut self.reports.events);
        for (id, event) in all.drain(..) {
            if matches!(event, ChannelEvent::Accepted(_) | ChannelEvent::Connected)
                && let Some(group) = self.select(id)
            {
                group.selected().0.is_attached = true;
                self.windows.insert(id, Window::default());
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
        self.reports.events = all;
        while let Some(id) = self.reports.readable.pop() {
            self.deliver(id, |event| handle(ChannelId(id), event));
            self.settle_window(id);
        }
        Ok(())
    }

    fn deliver(&mut self, id: EntryId, mut handle: impl FnMut(ReactorEvent<'_>)) {
        let notifier = &self.notifier.clone();
        for _ in 0..MESSAGES_PER_POLL {
            let Some((window, group)) = self.window(id) else { return };
            let (channel, queue) = group.selected();
            let mut receive = |place: Place<'_>, tag| {
                handle(ReactorEvent::Received { data: Data(place), immediate: immediate_in(tag) })
            };
            match channel.peek(queue) {
                Next::Nothing => return,
                Next::Message(tag, bytes) => {
                    window.count_delivery();
                    receive(Place::Packet { bytes, window, notifier }, tag);
                    channel.advance(queue, usize::MAX);
                }
                Next::Pulled(_) => {
                    let Some((data, tag)) = channel.take_pulled() else { return };
                    window.count_delivery();
                    receive(Place::Pulled(data.freeze()), tag);
                }
                Next::Written(_) | Next::Signal(_) => drop(channel.reject_next(queue)),
                Next::End => return self.close(ChannelId(id)),
            }
        }
    }

    pub(super) fn settle_window(&mut self, id: EntryId) {
        if self.window(id).is_some_and(|(window, group)| window.settle(group.selected().0)) {
            self.reports.events.push((id, ChannelEvent::Writable));
        }
    }
}
