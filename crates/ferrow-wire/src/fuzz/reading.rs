//! A second reading of what a peer sent on its streams. It follows `docs/formats/wire-protocol.md`,
//! and checks nothing.

use ferrow_core::Message;

const COPY: u8 = 4;

pub(super) fn number(bytes: &[u8]) -> usize {
    bytes.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

/// Each frame's kind, and what has come of its body.
fn frames(streams: &[Vec<u8>]) -> Vec<(u8, &[u8])> {
    let mut frames = Vec::new();
    for mut stream in streams.iter().map(Vec::as_slice) {
        while let Some(header) = stream.split_off(..32) {
            let body = stream.split_off(..number(&header[4..8]).min(stream.len()));
            frames.push((header[0], body.unwrap()));
        }
    }
    frames
}

/// The frames' slices, end to end.
pub(super) fn sequence(streams: &[Vec<u8>]) -> Vec<u8> {
    frames(streams).iter().filter(|it| it.0 != COPY).flat_map(|it| it.1).copied().collect()
}

/// The copies of urgent messages, with their numbers.
pub(super) fn copies(streams: &[Vec<u8>]) -> Vec<(usize, Message)> {
    let read = |(_, mut copy): (u8, &[u8])| {
        let header = copy.split_off(..20)?;
        let metadata = copy.split_off(..number(&header[16..18]))?;
        let payload = copy.split_off(..number(&header[18..20]))?;
        Some((number(&header[..8]), message(&header[8..16], metadata, payload)))
    };
    frames(streams).into_iter().filter(|it| it.0 == COPY).filter_map(read).collect()
}

/// The sends, the records, the notices and the urgent sends.
pub(super) fn messages(mut sequence: &[u8]) -> [Vec<Message>; 4] {
    let mut kinds: [Vec<_>; 4] = Default::default();
    while let Some(header) = sequence.split_off(..16)
        && let Some(metadata) = sequence.split_off(..number(&header[12..14]))
        && let Some(_padding) = sequence.split_off(..usize::from(header[15] >> 2))
        && let Some(payload) = sequence.split_off(..number(&header[8..12]))
    {
        kinds[usize::from(header[15] & 3)].push(message(&header[..8], metadata, payload));
    }
    kinds
}

fn message(tag: &[u8], metadata: &[u8], payload: &[u8]) -> Message {
    Message::new(payload.to_vec()).with_metadata(metadata.to_vec()).with_tag(number(tag) as u64)
}
