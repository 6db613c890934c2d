//! The buffered sender, which copies into packets, and the zero-copy one, which makes offers.

use std::io::ErrorKind::{NotConnected, Unsupported, WouldBlock};
use std::io::{self, IoSlice};

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::header::{BARE, DATA, GOODBYE, Header, OFFER, Offer, VERSION};
use super::{Channel, OperationContext, Phase};
use crate::raw::{BUFFER_BYTES, Memory};

/// The most bytes in a packet, beside the headers.
pub(crate) const MAX_PACKET_BYTES: usize = BUFFER_BYTES - size_of::<(Header, Offer)>();
pub(crate) const MAX_OFFER_BYTES: usize = 128 << 20;
/// The most offers that the peer has yet to pull.
pub(super) const MAX_OFFERS: usize = 16;

impl Channel {
    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        self.phase == Phase::Open && self.end.is_none() && self.suspected_loss.is_none()
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.is_usable()
            && self.credits.allow_data()
            && self.endpoint.has_send_buffer()
            && self.offers.len() < MAX_OFFERS
    }

    #[inline]
    fn check_room(&mut self) -> io::Result<()> {
        if self.has_room() {
            return Ok(());
        }
        self.owes_writable = self.is_usable();
        Err(if self.owes_writable { WouldBlock } else { NotConnected }.into())
    }

    /// Copies as much of `parts` as fits into one packet, and returns how much that was.
    #[inline]
    pub(crate) fn send(
        &mut self,
        parts: &[IoSlice<'_>],
        immediate: Option<u32>,
        key: Option<u64>,
    ) -> io::Result<usize> {
        self.check_room()?;
        let sent = self.post(
            DATA,
            &[],
            parts,
            immediate,
            key.map(|key| OperationContext::Send(Some(key))),
        );
        sent.inspect_err(|_| self.owes_writable = true)
    }

    /// Sends `prefix`, which must fit into a packet, and then offers `bytes`, which must not be
    /// empty. The peer lays the next `following` bytes that are offered right behind them.
    pub(crate) fn offer(
        &mut self,
        prefix: &[IoSlice<'_>],
        bytes: Bytes,
        following: usize,
        immediate: Option<u32>,
        key: Option<u64>,
    ) -> io::Result<()> {
        self.check_room()?;
        self.provider.check_lending()?;
        let length = bytes.len() as u32;
        let (exposure, window) =
            self.endpoint.expose(Memory::Source(bytes), OperationContext::Send(key))?;
        let offer = Offer {
            key: window.key.into(),
            address: window.address.into(),
            bytes: length.into(),
            following: (following.min(MAX_OFFER_BYTES) as u32).into(),
        };
        if let Err(error) = self.post(OFFER, offer.as_bytes(), prefix, immediate, None) {
            self.endpoint.retract(exposure);
            self.owes_writable = true;
            return Err(error);
        }
        self.offers.push_back(exposure);
        Ok(())
    }

    /// Posts receive buffers again, and tells the peer what it should not have to wait for.
    ///
    /// This is left to the next poll, so that a reply can leave first and carry the counts.
    #[inline]
    pub(super) fn return_credits(&mut self) {
        match self.endpoint.post_receives() {
            Ok(buffers) => self.credits.posted(buffers),
            Err(cause) => self.suspect_peer(cause),
        }
        if self.revocations.is_busy() {
            self.advance_revocations();
        }
        if (self.credits.are_due() || self.arrivals.unreported() > 0 || self.endpoint.needs_send())
            && self.credits.allow_bare()
            && self.suspected_loss.is_none()
            && !matches!(self.phase, Phase::Closing { sent_goodbye: true, .. })
        {
            self.send_credits();
        }
    }

    /// Sends only the counts. If they do not go now, they are still due on the next poll.
    pub(super) fn send_credits(&mut self) {
        _ = self.post(BARE, &[], &[], None, None);
    }

    /// Returns whether it went. Its completion shows that all before it has left too.
    pub(super) fn send_goodbye(&mut self) -> bool {
        self.post(GOODBYE, &[], &[], None, Some(OperationContext::Send(None))).is_ok()
    }

    #[inline]
    pub(super) fn post(
        &mut self,
        kind: u8,
        offer: &[u8],
        parts: &[IoSlice<'_>],
        immediate: Option<u32>,
        tag: Option<OperationContext>,
    ) -> io::Result<usize> {
        let (credits, pulled) = (self.credits.owed(), self.arrivals.unreported());
        let header =
            Header { version: VERSION, kind, credits, pulled, token: self.tokens[1].into() };
        let (start, mut copied) = (size_of::<Header>() + offer.len(), 0);
        let fill = |buffer: &mut [u8]| {
            buffer[..size_of::<Header>()].copy_from_slice(header.as_bytes());
            buffer[size_of::<Header>()..start].copy_from_slice(offer);
            for part in parts {
                let fitting = part.len().min(MAX_PACKET_BYTES - copied);
                buffer[start + copied..][..fitting].copy_from_slice(&part[..fitting]);
                copied += fitting;
            }
            start + copied
        };
        match self.endpoint.send(fill, immediate, tag) {
            Ok(true) => {
                if kind != GOODBYE {
                    self.credits.spend();
                }
                self.arrivals.report(pulled);
                Ok(copied)
            }
            Ok(false) => {
                self.is_stalled = self.endpoint.has_send_buffer();
                Err(WouldBlock.into())
            }
            Err(cause) if cause.kind() == Unsupported && immediate.is_some() => Err(cause),
            Err(cause) => {
                self.suspect_peer(cause);
                Err(NotConnected.into())
            }
        }
    }
}
