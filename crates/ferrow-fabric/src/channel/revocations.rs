//! Taking a window back from a peer that may not be done with it, whatever it says.
//!
//! A software provider checks the key of a write when it begins, and may take long over the rest.
//! But it works in order. So once the peer has echoed a number that was made up after the key was
//! revoked, every write with that key is over.

use std::mem;

use super::header::{ECHO, PROBE};
use super::{Channel, Queue};
use crate::raw::Exposure;

type Nonce = [u8; 8];

#[derive(Default)]
pub(super) struct Revocations {
    /// Windows that are revoked: with no probe yet, under the one in flight, and past its echo.
    unprobed: Vec<Exposure>,
    probe: Option<(Nonce, Vec<Exposure>)>,
    cleared: Vec<Exposure>,
    owed_echo: Option<Nonce>,
}

impl Revocations {
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.owed_echo.is_some() || !self.unprobed.is_empty() || !self.cleared.is_empty()
    }

    /// Takes a probe or an echo. `None` if it is wrong.
    pub(super) fn receive(&mut self, kind: u8, body: &[u8]) -> Option<()> {
        let nonce = body.try_into().ok()?;
        match kind {
            PROBE => self.owed_echo = Some(nonce),
            _ => self.cleared.extend(self.probe.take_if(|(sent, _)| *sent == nonce)?.1),
        }
        Some(())
    }
}

impl Channel {
    /// Starts to take a window back. On a channel that is not usable, its end does that.
    pub(crate) fn withdraw(&mut self, queue: &mut Queue, exposure: Exposure) {
        if self.provider.quirks.close_ends_access {
            queue.withdraw(exposure);
        } else if self.is_usable() && queue.revoke(exposure) {
            self.revocations.unprobed.push(exposure);
        }
    }

    pub(super) fn advance_revocations(&mut self, queue: &mut Queue) {
        self.revocations.cleared.drain(..).for_each(|exposure| queue.withdraw(exposure));
        if let Some(nonce) = self.revocations.owed_echo
            && self.send_nonce(queue, ECHO, nonce)
        {
            self.revocations.owed_echo = None;
        }
        if self.revocations.probe.is_none()
            && !self.revocations.unprobed.is_empty()
            && let Ok(nonce) = getrandom::u64().map(u64::to_ne_bytes)
            && self.send_nonce(queue, PROBE, nonce)
        {
            self.revocations.probe = Some((nonce, mem::take(&mut self.revocations.unprobed)));
        }
    }

    fn send_nonce(&mut self, queue: &mut Queue, kind: u8, nonce: Nonce) -> bool {
        self.is_usable() && self.post(queue, kind, [&nonce, &[]], None)
    }
}
