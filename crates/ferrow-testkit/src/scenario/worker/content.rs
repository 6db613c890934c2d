//! The bytes that workers send each other. They follow from a number, so the receiver can check
//! them.

use ferrow_core::{Bytes, Message, RegionHandle};

use crate::scenario::text::{Number, Span};

/// What a message is, as the upper half of its tag says. The lower half is its number.
pub(super) enum Content {
    Pattern,
    Handle(RegionHandle),
    Written(Span),
    Read(Span),
}

/// The kind of a message with the payload of an earlier one, whose number leads its metadata.
const FORWARDED: u64 = 4;

pub(super) fn pattern(number: Number, bytes: usize) -> Vec<u8> {
    crate::pattern(number.into(), bytes)
}

/// Fails with the place of the first byte that is not of the pattern.
pub(super) fn check_pattern(what: &str, number: Number, found: &[u8]) -> Result<(), String> {
    let expected = pattern(number, found.len());
    if found == expected {
        return Ok(());
    }
    let at = found.iter().zip(&expected).take_while(|(found, expected)| found == expected).count();
    Err(format!("{what} {number} is wrong from byte {at} of {}", found.len()))
}

fn metadata(number: Number) -> Vec<u8> {
    pattern(!number, if number.is_multiple_of(3) { number as usize % 41 } else { 0 })
}

fn tagged(kind: u64, number: Number, payload: impl Into<Bytes>) -> Message {
    Message::new(payload).with_tag(kind << 32 | u64::from(number)).with_metadata(metadata(number))
}

pub(super) fn patterned(number: Number, bytes: usize) -> Message {
    tagged(0, number, pattern(number, bytes))
}

pub(super) fn lent(number: Number, payload: Bytes) -> Message {
    tagged(0, number, payload)
}

pub(super) fn forwarded(number: Number, held: &Message) -> Message {
    let metadata = [&origin(held).0.to_le_bytes()[..], &metadata(number)].concat();
    held.clone().with_tag(FORWARDED << 32 | u64::from(number)).with_metadata(metadata)
}

/// The number whose pattern the payload has, and the rest of the metadata.
fn origin(message: &Message) -> (Number, &[u8]) {
    match message.metadata().split_first_chunk() {
        Some((first, rest)) if message.tag() >> 32 == FORWARDED => {
            (Number::from_le_bytes(*first), rest)
        }
        _ => (message.tag() as Number, message.metadata()),
    }
}

pub(super) fn handle(number: Number, handle: RegionHandle) -> Message {
    tagged(1, number, handle.to_bytes().to_vec())
}

pub(super) fn notice(span: Span, writes: bool) -> Message {
    let place = [span.offset, span.bytes].map(|count| (count as u32).to_le_bytes());
    tagged(if writes { 2 } else { 3 }, span.number, place.concat())
}

/// What `message` is, if it is intact.
pub(super) fn open(message: &Message) -> Result<(Number, Content), String> {
    let (number, payload) = (message.tag() as Number, message.payload());
    let damaged = |part| format!("the {part} of message {number} is wrong");
    let span = || match payload.as_chunks() {
        (&[offset, bytes], []) => {
            let [offset, bytes] = [offset, bytes].map(|count| u32::from_le_bytes(count) as usize);
            let span = Span { number, offset, bytes, fenced: false };
            (offset + bytes <= Span::REGION_BYTES).then_some(span)
        }
        _ => None,
    };
    let (origin, found) = origin(message);
    if found != metadata(number) {
        return Err(damaged("metadata"));
    }
    let content = match message.tag() >> 32 {
        0 | FORWARDED => {
            check_pattern("message", origin, payload).map(|()| Some(Content::Pattern))?
        }
        1 => RegionHandle::from_bytes(payload).ok().map(Content::Handle),
        2 => span().map(Content::Written),
        3 => span().map(Content::Read),
        _ => return Err(damaged("tag")),
    };
    Ok((number, content.ok_or_else(|| damaged("payload"))?))
}
