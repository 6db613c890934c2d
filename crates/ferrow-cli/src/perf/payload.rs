//! The bytes that a test sends, and how they are checked.

use anyhow::Result;
use ferrow::Message;

use super::channel::Channel;
use super::protocol::TIMED;

/// Payloads repeat this. Its length is prime, so bytes that land a buffer away do not match.
const PATTERN: [u8; 251] = {
    let (mut pattern, mut at) = ([0; 251], 0);
    while at < pattern.len() {
        (pattern[at], at) = (at as u8, at + 1);
    }
    pattern
};

pub(super) fn write_pattern(payload: &mut [u8]) {
    for chunk in payload.chunks_mut(PATTERN.len()) {
        chunk.copy_from_slice(&PATTERN[..chunk.len()]);
    }
}

/// Takes a loan, writes every byte of it, and sends it. A timed one repeats the low byte of its
/// `number`, which is as fast as memory can be written.
#[inline]
pub(super) fn send_loan(
    channel: &mut impl Channel,
    size: usize,
    tag: u64,
    number: u64,
) -> Result<()> {
    let mut loan = channel.loan(size)?;
    if tag == TIMED {
        loan.fill(number as u8);
    } else {
        write_pattern(&mut loan);
    }
    channel.send(&Message::new(loan).with_tag(tag))
}

/// Reads every byte, unless the message is timed and is no loan. A loan comes with its `number`.
#[inline]
pub(super) fn is_intact(message: &Message, number: Option<u64>) -> bool {
    let payload = message.payload();
    if message.tag() != TIMED {
        return payload.chunks(PATTERN.len()).all(|chunk| PATTERN.starts_with(chunk));
    }
    number.is_none_or(|it| payload.iter().fold(0, |wrong, byte| wrong | (byte ^ it as u8)) == 0)
}
