use std::os::fd::OwnedFd;
use std::sync::Arc;

use bytes::Bytes;

/// A tag, metadata and a payload, any of which may be empty. Cloning copies no bytes.
///
/// A payload that Ferrow's transports deliver is [aligned](Self::alignment), so it can be viewed as
/// numbers where it lies.
///
/// ```
/// let message = ferrow_core::Message::new(vec![0; 1024]).with_tag(7).with_metadata("layer 3");
/// assert_eq!(message.payload().len(), 1024);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Message {
    tag: u64,
    /// Most messages have none, and then there is nothing to fill in or to drop.
    metadata: Option<Bytes>,
    pub(crate) payload: Bytes,
    /// A thin pointer, since a stream of small messages pays for every word of this struct.
    descriptors: Option<Arc<Vec<OwnedFd>>>,
    pub(crate) in_place: bool,
    is_urgent: bool,
    payload_offset: u32,
}

impl Message {
    /// The longest metadata, in bytes.
    pub const MAX_METADATA_BYTES: usize = u16::MAX as usize;
    /// The most bytes of payload and metadata together in an [urgent](Self::urgent) message.
    pub const MAX_URGENT_BYTES: usize = 2 << 10;
    /// The most descriptors on one message.
    pub const MAX_DESCRIPTORS: usize = 64;
    /// The [`alignment`](Self::alignment) of a payload of 4 KiB or more.
    pub const LARGE_ALIGNMENT: usize = 64;

    /// The number of which the address of a received payload of `bytes` is a multiple: 8, and 64
    /// from 4 KiB on.
    #[inline]
    pub const fn alignment(bytes: usize) -> usize {
        if bytes < 4 << 10 { 8 } else { Self::LARGE_ALIGNMENT }
    }

    /// A message with tag 0 and no metadata.
    #[inline]
    pub fn new(payload: impl Into<Bytes>) -> Self {
        Self {
            tag: 0,
            metadata: None,
            payload: payload.into(),
            descriptors: None,
            in_place: false,
            is_urgent: false,
            payload_offset: 0,
        }
    }

    /// For a transport: a message whose payload [lies in its sender's memory](Self::is_in_place).
    pub fn in_place(payload: Bytes) -> Self {
        Self { in_place: true, ..Self::new(payload) }
    }

    /// Sets the tag, a number that means nothing to the transport.
    #[inline]
    pub fn with_tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// Sets the metadata.
    #[inline]
    pub fn with_metadata(mut self, metadata: impl Into<Bytes>) -> Self {
        self.metadata = Some(metadata.into());
        self
    }

    /// Lets the message overtake those that were sent before it, even through a full queue or a
    /// paused connection. Urgent messages keep their order among themselves, and arrive once.
    ///
    /// It has at most [`MAX_URGENT_BYTES`](Self::MAX_URGENT_BYTES), and no descriptors. On an
    /// unreliable connection, or a transport without such a lane, it is an ordinary message.
    pub fn urgent(mut self) -> Self {
        self.is_urgent = true;
        self
    }

    /// Whether it is [urgent](Self::urgent).
    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    /// Replaces the payload.
    pub fn with_payload(self, payload: impl Into<Bytes>) -> Self {
        Self { payload: payload.into(), in_place: false, payload_offset: 0, ..self }
    }

    /// For a transport: sets the [`payload_offset`](Self::payload_offset).
    #[inline]
    pub fn with_payload_offset(mut self, bytes: u32) -> Self {
        self.payload_offset = bytes;
        self
    }

    /// Attaches descriptors, for a connection that
    /// [passes them](crate::PeerInfo::passes_descriptors). The peer gets duplicates.
    pub fn with_descriptors(mut self, descriptors: Vec<OwnedFd>) -> Self {
        self.descriptors = (!descriptors.is_empty()).then(|| descriptors.into());
        self
    }

    /// The tag.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The metadata.
    #[inline]
    pub fn metadata(&self) -> &Bytes {
        static EMPTY: Bytes = Bytes::new();
        self.metadata.as_ref().unwrap_or(&EMPTY)
    }

    /// The payload.
    #[inline]
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// How many bytes of the payload that was sent come before [`payload`](Self::payload). It is
    /// zero unless [`receive_into`](crate::Transport::receive_into) has taken them.
    #[inline]
    pub fn payload_offset(&self) -> usize {
        self.payload_offset as usize
    }

    /// The attached descriptors. They close with the last clone of the message.
    #[inline]
    pub fn descriptors(&self) -> &[OwnedFd] {
        self.descriptors.as_deref().map_or(&[], Vec::as_slice)
    }

    /// Whether the payload lies in its sender's [`Loan`](crate::Loan), which stays pinned until the last view of
    /// the payload is dropped. See [`set_in_place`](crate::Transport::set_in_place).
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.in_place
    }

    /// The bytes that the message counts for in a bounded queue. An empty one counts too, by an
    /// amount that may differ between releases.
    #[inline]
    pub fn footprint(&self) -> usize {
        size_of::<Self>() + self.metadata().len() + self.payload.len()
    }

    /// Borrows the tag, metadata and payload.
    #[inline]
    pub fn borrowed(&self) -> MessageRef<'_> {
        let (tag, is_urgent) = (self.tag, self.is_urgent);
        MessageRef { tag, metadata: self.metadata(), payload: &self.payload, is_urgent }
    }
}

/// A message whose bytes are borrowed, for a send that copies them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MessageRef<'a> {
    /// A number that means nothing to the transport.
    pub tag: u64,
    /// The metadata.
    pub metadata: &'a [u8],
    /// The payload.
    pub payload: &'a [u8],
    /// Whether it is [urgent](Message::urgent).
    pub is_urgent: bool,
}

impl<'a> MessageRef<'a> {
    /// A message with tag 0 and no metadata.
    #[inline]
    pub fn new(payload: &'a [u8]) -> Self {
        Self { tag: 0, metadata: &[], payload, is_urgent: false }
    }

    /// Sets the tag.
    #[inline]
    pub fn with_tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// Sets the metadata.
    #[inline]
    pub fn with_metadata(self, metadata: &'a [u8]) -> Self {
        Self { metadata, ..self }
    }

    /// Makes it [urgent](Message::urgent).
    pub fn urgent(self) -> Self {
        Self { is_urgent: true, ..self }
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for MessageRef<'a> {
    #[inline]
    fn from(payload: &'a T) -> Self {
        Self::new(payload.as_ref())
    }
}

/// What a handle's `send` takes: borrowed bytes or text, a [`MessageRef`], or a `&Message`.
#[derive(Clone, Copy, Debug)]
pub enum Outgoing<'a> {
    /// Goes to [`Transport::send`](crate::Transport::send), which copies it.
    Copied(MessageRef<'a>),
    /// Goes to [`Transport::send_owned`](crate::Transport::send_owned), with its descriptors.
    Owned(&'a Message),
}

impl<'a, T: Into<MessageRef<'a>>> From<T> for Outgoing<'a> {
    #[inline]
    fn from(message: T) -> Self {
        Self::Copied(message.into())
    }
}

impl<'a> From<&'a Message> for Outgoing<'a> {
    #[inline]
    fn from(message: &'a Message) -> Self {
        Self::Owned(message)
    }
}

/// The caller's name for one send or transfer. It comes back in
/// [`Completed`](crate::Event::Completed) or [`Transferred`](crate::Event::Transferred).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u64);

/// Why a message was not queued. Nothing of it was sent, and its token will not come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// The peer is behind. Try again after [`Event::Writable`](crate::Event::Writable).
    #[error("the send queue is full")]
    Full,
    /// A part of the message is over this side's limit, or the peer's.
    #[error("the message's {part} is too large: {size}, where the limit is {limit}")]
    TooLarge {
        /// Which part, with its unit, in words for a person.
        part: &'static str,
        /// Its size.
        size: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// The message carries descriptors, which this connection cannot pass.
    #[error("descriptors travel only over unix:// addresses, and not in urgent messages")]
    CannotPassDescriptors,
    /// The connection is closing, has ended, or never was.
    #[error("the connection is closed")]
    Closed,
}
