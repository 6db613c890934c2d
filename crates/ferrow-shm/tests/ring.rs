//! The ring, with an honest peer.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsFd;

use bytes::BytesMut;
use ferrow_shm::{RingReader, RingWriter, SegmentWriter};

fn ring(capacity: usize) -> (RingWriter, RingReader) {
    let (writer, file) = RingWriter::create(capacity).unwrap();
    (writer, RingReader::open(file.as_fd()).unwrap())
}

fn read(reader: &mut RingReader) -> Option<(u8, Vec<u8>)> {
    let (mut copy, (kind, bytes)) = (BytesMut::new(), reader.peek().unwrap()?);
    bytes.append_to(&mut copy);
    reader.consume();
    reader.publish([0; 2]);
    Some((kind, copy.into()))
}

#[test]
fn packets_of_every_size_come_out_as_they_went_in() {
    for (seed, capacity) in [(1, 256), (2, 1024), (3, 4096), (4, 64 << 10)] {
        let (mut writer, mut reader) = ring(capacity);
        let (mut random, mut queued) = (fastrand::Rng::with_seed(seed), VecDeque::new());
        for _ in 0..2000 {
            let (kind, mut packet) = (random.u8(..), vec![0; random.usize(..=capacity / 2 - 72)]);
            random.fill(&mut packet);
            while !writer.write(kind, [], &packet).unwrap() {
                assert_eq!(read(&mut reader).unwrap(), queued.pop_front().unwrap());
            }
            queued.push_back((kind, packet));
            for _ in 0..random.usize(..2) {
                assert_eq!(read(&mut reader), queued.pop_front());
            }
        }
    }
}

#[test]
fn a_payload_that_looks_like_a_later_header_is_not_taken_for_one() {
    let (mut writer, mut reader) = ring(512);
    // This lies at the start of the second line, where the tenth line of the next lap will start.
    let forged = (10_u64 << 32).to_le_bytes();
    assert!(writer.write(0, [0; 56], &forged).unwrap());
    for _ in 0..7 {
        read(&mut reader).unwrap();
        assert!(writer.write(0, [], b"one line").unwrap());
    }
    read(&mut reader).unwrap();
    assert_eq!(read(&mut reader), None);
}

#[test]
fn a_side_is_woken_once_and_only_if_it_sleeps() {
    let (mut writer, reader) = ring(256);
    assert!(!writer.take_sleeper() && reader.may_sleep());
    assert!(writer.write(0, [], b"row").unwrap());
    assert_eq!([writer.take_sleeper(), writer.take_sleeper()], [true, false]);
    assert!(!reader.may_sleep());

    assert!(writer.may_sleep());
    reader.publish([3, 7]);
    assert!(reader.take_sleeper() && !writer.may_sleep());
    assert_eq!(writer.receipt().unwrap(), [3, 7]);
    assert!(writer.may_sleep());
}

#[test]
fn only_a_sealed_ring_is_opened() {
    let segment = SegmentWriter::create(1024 + 4096).unwrap();
    let plain = File::open(std::env::current_exe().unwrap()).unwrap();
    assert!(
        RingReader::open(segment.descriptor()).is_err() && RingReader::open(plain.as_fd()).is_err()
    );
    assert!(RingWriter::create(1000).is_err());
}
