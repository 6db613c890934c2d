//! Receiving what a [`Publisher`](crate::Publisher) sends.

use std::time::Duration;

use ferrow_core::{Address, Bytes, ConnectOptions, ConnectionId, EndReason, Error, Message};

use super::envelope::Kind;
use super::state::{Attempt, FOREVER, State};
use super::{Connection, Endpoint};

/// Starts the payload of a request to connect that is a subscription. Its last byte is the version.
const MAGIC: &[u8] = b"FERROW topics\x01";
/// A queue is also full with this many bytes, unless it has only one sample.
pub(super) const MAX_QUEUE_BYTES: usize = 256 << 20;

/// Which topics a subscriber wants, how long its queue is, and what happens when that is full.
#[derive(Clone, Debug)]
#[must_use]
pub struct Subscription {
    pub(super) prefixes: Vec<String>,
    pub(super) queue: Queue,
    in_place: bool,
    options: ConnectOptions,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Queue {
    pub(super) samples: usize,
    pub(super) keeps_newest: bool,
}

impl Subscription {
    /// Every sample, in order. With so many unread, the publisher waits.
    pub fn holding(samples: u32) -> Self {
        Self::new(samples, false)
    }

    /// The newest so many samples. Older ones are [dropped](Subscriber::dropped), and the
    /// publisher never waits.
    pub fn newest(samples: u32) -> Self {
        Self::new(samples, true)
    }

    fn new(samples: u32, keeps_newest: bool) -> Self {
        let queue = Queue { samples: samples as usize, keeps_newest };
        let options = ConnectOptions::default().waiting_for_listener();
        Self { prefixes: Vec::new(), queue, in_place: false, options }
    }

    /// Asks for the topics that start with `prefix`, besides those of earlier calls. Without any
    /// call, it gets all topics.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefixes.push(prefix.into());
        self
    }

    /// Reads large samples on shared memory where they lie, as [`Connection::recv_in_place`] does.
    pub fn in_place(self) -> Self {
        Self { in_place: true, ..self }
    }

    /// How long to wait for the publisher to be there: 10 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { options: self.options.with_timeout(timeout), ..self }
    }

    fn options(&self) -> Result<ConnectOptions, Error> {
        if self.queue.samples == 0 {
            return Err(Error::Limit("a subscriber's queue must hold at least one sample".into()));
        }
        let mut payload =
            [MAGIC, &[self.queue.keeps_newest.into()], &(self.queue.samples as u32).to_le_bytes()]
                .concat();
        for prefix in &self.prefixes {
            payload.push(topic_length(prefix)?);
            payload.extend(prefix.bytes());
        }
        Ok(self.options.clone().with_payload(payload))
    }

    pub(super) fn decode(payload: &[u8]) -> Option<Self> {
        let (&[keeps_newest @ 0..=1, a, b, c, d], mut rest) =
            payload.strip_prefix(MAGIC)?.split_first_chunk()?
        else {
            return None;
        };
        let mut subscription =
            Self::new(u32::from_le_bytes([a, b, c, d]).max(1), keeps_newest == 1);
        while !rest.is_empty() {
            subscription.prefixes.push(split_topic(&mut rest)?.into());
        }
        Some(subscription)
    }
}

pub(super) fn topic_length(topic: &str) -> Result<u8, Error> {
    let too_long =
        |_| Error::Limit(format!("a topic has at most 255 bytes, and this has {}", topic.len()));
    u8::try_from(topic.len()).map_err(too_long)
}

fn split_topic<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
    let length = usize::from(*bytes.split_off_first()?);
    str::from_utf8(bytes.split_off(..length)?).ok()
}

/// What a subscriber's mailbox has besides.
#[derive(Debug)]
pub(super) struct Subscribed {
    pub(super) queue: Queue,
    pub(super) dropped_here: u64,
    dropped_there: u64,
    /// How many samples have been taken, and how many of those the publisher has been told of.
    taken: u64,
    told: u64,
}

/// One published message, with its topic.
#[derive(Clone, Debug)]
pub struct Sample {
    topic: Bytes,
    message: Message,
}

impl Sample {
    /// The topic.
    pub fn topic(&self) -> &str {
        str::from_utf8(&self.topic).unwrap_or_default()
    }

    /// The message.
    pub fn message(&self) -> &Message {
        &self.message
    }
}

/// A subscription to one publisher. Clones share its queue. Dropping the last ends it.
#[derive(Clone, Debug)]
pub struct Subscriber(Connection);

impl Endpoint {
    /// Subscribes to the publisher at `address`. It gets what is published once this has returned.
    ///
    /// # Errors
    /// As [`connect`](Self::connect). It times out if nothing is published there.
    pub fn subscribe(
        &self,
        address: &Address,
        subscription: &Subscription,
    ) -> Result<Subscriber, Error> {
        self.dial_publisher(address, subscription)?.opened().map(Subscriber)
    }

    /// [`subscribe`](Self::subscribe), as a future.
    pub async fn subscribe_async(
        &self,
        address: &Address,
        subscription: &Subscription,
    ) -> Result<Subscriber, Error> {
        self.dial_publisher(address, subscription)?.opened_async().await.map(Subscriber)
    }

    fn dial_publisher(
        &self,
        address: &Address,
        subscription: &Subscription,
    ) -> Result<Connection, Error> {
        let options = subscription.options()?;
        let mut state = self.0.driver.lock()?;
        let id = state.dial(|transport| transport.connect(address, &options))?;
        if let Some(mailbox) = state.mailboxes.get_mut(&id) {
            let queue = subscription.queue;
            let subscribed =
                Subscribed { queue, dropped_here: 0, dropped_there: 0, taken: 0, told: 0 };
            (mailbox.subscribed, mailbox.is_hidden) = (Some(subscribed.into()), true);
        }
        _ = state.transport.set_in_place(id, subscription.in_place);
        Ok(Connection::new(&self.0, &mut state, id))
    }
}

impl Subscriber {
    /// Waits for the next sample.
    ///
    /// # Errors
    /// [`Error::Ended`] after the last one. It [is closed](Error::is_closed) if the publisher
    /// ended in good order.
    pub fn recv(&self) -> Result<Sample, Error> {
        self.recv_timeout(FOREVER)
    }

    /// [`recv`](Self::recv), or [`Error::TimedOut`].
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Sample, Error> {
        // Not only an attempt, through whose result the message would be moved several times.
        if let Some(message) = self.0.owner.driver.lock()?.take_sample(self.0.id) {
            return sample(message);
        }
        self.0.block(timeout, self.try_recv()).and_then(sample)
    }

    /// [`recv`](Self::recv), as a future. It is cancel-safe.
    pub async fn recv_async(&self) -> Result<Sample, Error> {
        self.0.block_async(self.try_recv()).await.and_then(sample)
    }

    /// How many samples have been dropped for this subscriber, on either side. Once the publisher
    /// has ended in good order, these and the received ones are all that it was due.
    pub fn dropped(&self) -> u64 {
        let Ok(state) = self.0.owner.driver.lock_quietly() else { return 0 };
        let subscribed = state.mailboxes.get(&self.0.id).and_then(|it| it.subscribed.as_ref());
        subscribed.map_or(0, |it| it.dropped_here.saturating_add(it.dropped_there))
    }

    fn try_recv(&self) -> impl Attempt<Message> {
        let id = self.0.id;
        move |state: &mut State| state.take_sample(id).map(Ok).or_else(|| state.end(id).map(Err))
    }
}

#[inline(always)]
fn sample(message: Message) -> Result<Sample, Error> {
    let metadata = message.metadata();
    let Some(length) = split_topic(&mut &metadata[..]).map(str::len) else {
        let reason = EndReason::Protocol("the peer sent a sample without a topic".into());
        return Err(Error::Ended { reason, outcomes: Default::default() });
    };
    let (topic, rest) = (metadata.slice(1..=length), metadata.slice(1 + length..));
    Ok(Sample { topic, message: message.with_metadata(rest) })
}

impl State {
    /// Tells a publisher that is held of the room, whenever half of the queue has been taken.
    #[inline(always)]
    fn take_sample(&mut self, id: ConnectionId) -> Option<Message> {
        let mailbox = self.mailboxes.get_mut(&id).filter(|it| !it.is_empty())?;
        let it = mailbox.subscribed.as_mut()?;
        it.taken += 1;
        let tells = !it.queue.keeps_newest && 2 * (it.taken - it.told) >= it.queue.samples as u64;
        if !(tells || mailbox.is_paused()) {
            return mailbox.pop();
        }
        let message = self.take_message(id);
        if tells {
            self.tell_taken(id);
        }
        message
    }

    #[cold]
    fn tell_taken(&mut self, id: ConnectionId) {
        let Some(taken) = self.subscribed(id).map(|it| it.taken) else { return };
        if self.notify(id, Kind::Taken, taken, "")
            && let Some(it) = self.subscribed(id)
        {
            it.told = taken;
        }
    }

    fn subscribed(&mut self, id: ConnectionId) -> Option<&mut Subscribed> {
        self.mailboxes.get_mut(&id)?.subscribed.as_deref_mut()
    }

    pub(super) fn handle_dropped(&mut self, id: ConnectionId, total: u64) {
        if let Some(it) = self.subscribed(id) {
            it.dropped_there = total;
        }
    }
}
