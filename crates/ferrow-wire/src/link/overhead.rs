//! How much of what arrives is no message.
//!
//! A view pins its whole buffer, while limits on unread messages count only the messages. So small
//! ones among many acknowledgements, heartbeats or records of RMA are copied instead.

use super::buffer::{LARGE_BUFFER_BYTES, SMALL_BUFFER_BYTES};

/// Each byte of a message makes up for this many others, and so pins no more on average.
const ALLOWANCE: usize = 4;

/// The bytes that no message has made up for yet.
#[derive(Debug, Default)]
pub(super) struct Overhead(usize);

impl Overhead {
    pub(super) fn add(&mut self, bytes: usize) {
        self.0 = self.0.saturating_add(bytes).min(2 * ALLOWANCE * LARGE_BUFFER_BYTES);
    }

    /// A record lies in the sequence, so this also takes back what it would make up for.
    pub(super) fn add_record(&mut self, bytes: usize) {
        self.add((1 + ALLOWANCE) * bytes);
    }

    pub(super) fn credit_payload(&mut self, sequence_bytes: usize) {
        self.0 = self.0.saturating_sub(ALLOWANCE * sequence_bytes);
    }

    #[inline]
    pub(super) fn is_excessive(&self) -> bool {
        self.0 > SMALL_BUFFER_BYTES
    }
}
