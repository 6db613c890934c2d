//! Sending each message to all who have subscribed to its topic.
//!
//! Each subscriber has a connection of its own, and a backlog here for what that cannot take yet.
//! One that holds the publisher says how much it has taken, so its queue is exact wherever the
//! samples are. One that keeps the newest drops the oldest, in its mailbox and in its backlog.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_core::support::copy;
use ferrow_core::{Bytes, ConnectionId, Error, Message, Outgoing, SendError};

use super::Endpoint;
use super::alarms::time_until;
use super::envelope::{Envelope, Kind, borrowed, with_head};
use super::state::{Attempt, FOREVER, State};
use super::subscriber::{MAX_QUEUE_BYTES, Subscription, topic_length};

/// From this size on, borrowed bytes are copied once into a loan that all subscribers share.
const LOAN_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Publishing {
    is_on: bool,
    outlets: Vec<Outlet>,
    /// Those that came before the publisher.
    waiting: Vec<(ConnectionId, Subscription)>,
}

/// The way to one subscriber.
struct Outlet {
    id: ConnectionId,
    subscription: Subscription,
    backlog: VecDeque<Message>,
    backlog_bytes: usize,
    /// How many samples it has been due, and how many of those it has taken or will never get.
    due: u64,
    taken: u64,
    dropped: u64,
    told_dropped: u64,
}

impl Outlet {
    fn wants(&self, topic: &str) -> bool {
        let prefixes = &self.subscription.prefixes;
        prefixes.is_empty() || prefixes.iter().any(|prefix| topic.starts_with(prefix))
    }

    fn holds(&self) -> bool {
        let queue = self.subscription.queue;
        let unread = self.due.saturating_sub(self.taken.saturating_add(self.dropped));
        !queue.keeps_newest
            && (unread >= queue.samples as u64 || self.backlog_bytes >= MAX_QUEUE_BYTES)
    }

    fn is_drained(&self) -> bool {
        self.backlog.is_empty() && self.dropped == self.told_dropped
    }

    fn push(&mut self, message: Message) {
        self.backlog_bytes += message.footprint();
        self.backlog.push_back(message);
        let queue = self.subscription.queue;
        while queue.keeps_newest
            && (self.backlog.len() > queue.samples
                || self.backlog.len() > 1 && self.backlog_bytes > MAX_QUEUE_BYTES)
        {
            self.pop();
            self.dropped += 1;
        }
    }

    fn pop(&mut self) {
        self.backlog_bytes -= self.backlog.pop_front().map_or(0, |it| it.footprint());
    }
}

/// Publishes to the subscribers that come to an endpoint's addresses. Clones share it.
///
/// Dropping the last delivers what is queued, for at most the endpoint's
/// [linger](crate::EndpointBuilder::linger), and then ends every subscription.
#[derive(Clone, Debug)]
pub struct Publisher(Arc<Inner>);

#[derive(Debug)]
struct Inner(Endpoint);

impl Endpoint {
    /// Starts to accept [subscribers](Self::subscribe), wherever the endpoint listens.
    ///
    /// # Errors
    /// [`Error::Limit`] if the endpoint has a publisher already.
    pub fn publisher(&self) -> Result<Publisher, Error> {
        let mut state = self.0.driver.lock()?;
        if std::mem::replace(&mut state.publishing.is_on, true) {
            return Err(Error::Limit("an endpoint has one publisher; clone that".into()));
        }
        for (id, subscription) in std::mem::take(&mut state.publishing.waiting) {
            state.add_subscriber(id, subscription);
        }
        Ok(Publisher(Inner(self.clone()).into()))
    }
}

impl Publisher {
    /// Sends `message` to every subscriber that wants `topic`, which has at most 255 bytes. It
    /// waits while one that [holds](Subscription::holding) has a full queue. A message made of a
    /// [loan](Endpoint::loan) reaches those on shared memory without a copy.
    ///
    /// # Errors
    /// [`Error::Send`] if it is too large for a subscriber, for which it counts as dropped. The
    /// end of a subscriber is no error.
    pub fn publish<'a>(&self, topic: &str, message: impl Into<Outgoing<'a>>) -> Result<(), Error> {
        self.publish_timeout(topic, message, FOREVER)
    }

    /// [`publish`](Self::publish), or [`Error::TimedOut`] if it has gone to nobody.
    pub fn publish_timeout<'a>(
        &self,
        topic: &str,
        message: impl Into<Outgoing<'a>>,
        timeout: Duration,
    ) -> Result<(), Error> {
        let (message, length) = (message.into(), topic_length(topic)?);
        let driver = &self.0.0.0.driver;
        if is_worth_a_loan(message) {
            return driver.block(
                None,
                timeout,
                try_publish(topic, length, (&self.lent(message)?).into()),
            );
        }
        driver.block(None, timeout, try_publish(topic, length, message))
    }

    /// [`publish`](Self::publish), as a future.
    pub async fn publish_async<'a>(
        &self,
        topic: &str,
        message: impl Into<Outgoing<'a>>,
    ) -> Result<(), Error> {
        let (message, length) = (message.into(), topic_length(topic)?);
        let lent = is_worth_a_loan(message).then(|| self.lent(message)).transpose()?;
        let attempt = try_publish(topic, length, lent.as_ref().map_or(message, Into::into));
        self.0.0.0.driver.block_async(None, attempt).await
    }

    /// Waits until there are at least `count` subscribers, and says how many there are. What is
    /// published before a subscriber has come does not reach it.
    ///
    /// # Errors
    /// [`Error::TimedOut`].
    pub fn wait_for_subscribers(&self, count: usize, timeout: Duration) -> Result<usize, Error> {
        self.0.0.0.driver.block(None, timeout, |state: &mut State| {
            Some(Ok(state.publishing.outlets.len()))
                .filter(|_| state.publishing.outlets.len() >= count)
                .or_else(|| state.failure())
        })
    }

    fn lent(&self, message: Outgoing<'_>) -> Result<Message, Error> {
        let it = borrowed(message);
        let mut loan = self.0.0.loan(it.payload.len())?;
        copy(&mut loan, it.payload);
        Ok(Message::new(loan).with_tag(it.tag).with_metadata(Bytes::copy_from_slice(it.metadata)))
    }
}

#[inline]
fn is_worth_a_loan(message: Outgoing<'_>) -> bool {
    matches!(message, Outgoing::Copied(it) if it.payload.len() >= LOAN_BYTES)
}

fn try_publish(topic: &str, length: u8, message: Outgoing<'_>) -> impl Attempt<()> {
    move |state: &mut State| {
        if borrowed(message).is_urgent {
            return Some(Err(Error::Limit("a sample cannot be urgent".into())));
        } else if state.publishing.outlets.iter().any(|it| it.holds() && it.wants(topic)) {
            return None;
        }
        let (tag, head) = (borrowed(message).tag, [&[length], topic.as_bytes()]);
        Some(with_head(message, tag, &head, |message| state.send_to_outlets(topic, message)))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let (driver, deadline) = (&self.0.0.driver, Instant::now().checked_add(self.0.0.linger));
        _ = driver.block(None, time_until(deadline), |state: &mut State| {
            state.publishing.outlets.iter().all(Outlet::is_drained).then_some(Ok::<_, Error>(()))
        });
        let Ok(mut state) = driver.lock() else { return };
        state.publishing.is_on = false;
        for outlet in std::mem::take(&mut state.publishing.outlets) {
            // An end in good order would hide what is left.
            state.abandon(
                outlet.id,
                if outlet.is_drained() { time_until(deadline) } else { Duration::ZERO },
            );
        }
    }
}

impl State {
    pub(super) fn add_subscriber(&mut self, id: ConnectionId, subscription: Subscription) {
        if !self.publishing.is_on {
            return self.publishing.waiting.push((id, subscription));
        }
        self.waiters.unflushed = true;
        if let (Ok(()), Some(mailbox)) = (self.accept(id), self.mailboxes.get_mut(&id)) {
            (mailbox.kept, mailbox.is_hidden) = (true, true);
            let (backlog, backlog_bytes, due, taken, dropped, told_dropped) = Default::default();
            let outlet = Outlet {
                id,
                subscription,
                backlog,
                backlog_bytes,
                due,
                taken,
                dropped,
                told_dropped,
            };
            self.publishing.outlets.push(outlet);
            self.waiters.wake(None);
        }
    }

    pub(super) fn remove_subscriber(&mut self, id: ConnectionId) {
        self.publishing.waiting.retain(|it| it.0 != id);
        self.publishing.outlets.retain(|it| it.id != id);
    }

    fn send_to_outlets(&mut self, topic: &str, message: Outgoing<'_>) -> Result<(), Error> {
        let (mut kept, mut outcome, mut bytes) = (None, Ok(()), 0);
        for outlet in self.publishing.outlets.iter_mut().filter(|it| it.wants(topic)) {
            outlet.due += 1;
            bytes += borrowed(message).payload.len() + topic.len();
            let sent = match message {
                _ if !outlet.backlog.is_empty() => Err(SendError::Full),
                Outgoing::Copied(it) => self.transport.send(outlet.id, it, None),
                Outgoing::Owned(it) => self.transport.send_owned(outlet.id, it, None),
            };
            match sent {
                Ok(()) | Err(SendError::Closed) => {}
                Err(SendError::Full) => {
                    outlet.push(kept.get_or_insert_with(|| owned(message)).clone())
                }
                Err(error) => (outlet.dropped, outcome) = (outlet.dropped + 1, Err(error.into())),
            }
        }
        if outcome.is_err() {
            (0..self.publishing.outlets.len()).for_each(|at| self.drain_outlet(at));
        }
        if let Some(first) = self.publishing.outlets.first() {
            self.after_send(first.id, bytes);
        }
        outcome
    }

    /// Gives the subscriber on `id`, if that is one, as much of its backlog as there is room for.
    pub(super) fn drain_backlog(&mut self, id: ConnectionId) {
        if let Some(at) = self.publishing.outlets.iter().position(|it| it.id == id) {
            self.drain_outlet(at);
            self.waiters.wake(None);
        }
    }

    fn drain_outlet(&mut self, at: usize) {
        let outlet = &mut self.publishing.outlets[at];
        while let Some(message) = outlet.backlog.front() {
            match self.transport.send_owned(outlet.id, message, None) {
                Err(SendError::Full) => break,
                sent => outlet.dropped += u64::from(sent.is_err()),
            }
            outlet.pop();
        }
        // Not through `send_in`, which may poll while a poll's events are being handled.
        let notice = Envelope::new(Kind::Dropped, outlet.dropped).alone();
        if outlet.dropped > outlet.told_dropped
            && self.transport.send_owned(outlet.id, &notice, None) != Err(SendError::Full)
        {
            outlet.told_dropped = outlet.dropped;
        }
        self.waiters.unflushed = true;
    }

    pub(super) fn handle_taken(&mut self, id: ConnectionId, total: u64) {
        if let Some(outlet) = self.publishing.outlets.iter_mut().find(|it| it.id == id) {
            outlet.taken = total;
            self.waiters.wake(None);
        }
    }
}

fn owned(message: Outgoing<'_>) -> Message {
    match message {
        Outgoing::Owned(it) => it.clone(),
        Outgoing::Copied(it) => Message::new(Bytes::copy_from_slice(it.payload))
            .with_tag(it.tag)
            .with_metadata(Bytes::copy_from_slice(it.metadata)),
    }
}
