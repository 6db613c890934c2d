//! A ring whose peer writes anything into it, at any time.
//!
//! The input is the power of two that is its capacity, and then steps: a write, a read, or a word
//! that is overwritten.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, BytesMut};

use super::protocol::{CURSOR_WORD, SLOTS_OFFSET};
use super::{RingReader, RingWriter};

/// Until a word is overwritten, packets must come out as they went in. After that each must still
/// lie within the ring. Says whether neither end refused.
pub fn check(mut input: &[u8]) -> bool {
    let capacity = 256 << (input.try_get_u8().unwrap_or(0) % 9);
    let (mut writer, file) = RingWriter::create(capacity).unwrap();
    let mut reader = RingReader::open(file.as_fd()).unwrap();
    let (mut queued, mut is_honest, mut is_sound) = (VecDeque::new(), true, true);
    while let (Ok(step), Ok(size)) = (input.try_get_u8(), input.try_get_u16_le()) {
        let done = match step % 4 {
            0 => {
                let size = usize::from(size) % (writer.producer.max_packet_bytes() + 1);
                let packet: Vec<_> = (0..size).map(|at| step ^ (at % 251) as u8).collect();
                writer.write(step, [], &packet).map(|taken| {
                    assert!(taken || !queued.is_empty() || !is_honest, "an empty ring was full");
                    queued.extend(taken.then(|| (step, packet.clone())));
                })
            }
            1 => read(&mut reader, capacity).map(|packet| {
                assert!(packet == queued.pop_front() || !is_honest, "a packet changed");
            }),
            _ => {
                is_honest = false;
                let word =
                    if step % 4 == 2 { CURSOR_WORD } else { reader.consumer.next_offset() / 8 };
                let change = (i64::from(size as i16) << (step / 4)) as u64;
                reader.mapping.words()[word].fetch_add(change, Relaxed);
                Ok(())
            }
        };
        if let Err(error) = done {
            assert!(!is_honest && error.kind() == io::ErrorKind::InvalidData, "{error}");
            is_sound = false;
        }
    }
    assert!(File::from(file).set_len(0).is_err(), "shrinking it would turn a read into SIGBUS");
    is_sound
}

fn read(reader: &mut RingReader, capacity: usize) -> io::Result<Option<(u8, Vec<u8>)>> {
    let mut copy = BytesMut::new();
    let Some((kind, bytes)) = reader.peek()? else { return Ok(None) };
    bytes.append_to(&mut copy);
    let slot = reader.current.unwrap();
    assert!((SLOTS_OFFSET..=SLOTS_OFFSET + capacity - slot.bytes).contains(&slot.offset()));
    reader.consume();
    reader.publish([0; 2]);
    Ok(Some((kind, copy.into())))
}

/// Honest traffic through small and large rings, and a lie that is possible.
pub fn samples() -> Vec<Vec<u8>> {
    let traffic = b"\0\x09\0\x01\x05\0\x04\0\x90\x01\xff\xff\x08\0\xa0\x01\0\x01".repeat(3);
    let with_lie = [&traffic[..], b"\0\x09\0\x03\x01\0\x01\x09\0"].concat();
    [0, 1, 4, 8].map(|power| [&[power], &with_lie[..]].concat()).into()
}

#[test]
fn whatever_the_peer_writes_each_end_stays_within_the_ring() {
    ferrow_testkit::check_mutants(&samples(), 300, check);
}
