//! The ring, with an honest peer.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::AsFd;

use bytes::BytesMut;
use ferrow_shm::{RingReader, RingWriter, SegmentWriter};

fn ring(capacity: usize) -> (RingWriter, RingReader) {
    let (writer, file) = RingWriter::create(capacity).unwrap();
    (writer, RingReader::open(file.as_fd()).unwrap())
}

#[test]
fn bytes_come_out_as_they_went_in_however_they_are_cut() {
    for (seed, capacity) in [(1, 1), (2, 64), (3, 4096), (4, 256 << 10)] {
        let (mut writer, mut reader) = ring(capacity);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sent = vec![0; capacity * 40];
        random.fill(&mut sent);
        let (mut at, mut received) = (0, BytesMut::with_capacity(sent.len()));
        while received.len() < sent.len() {
            let offered = &sent[at..sent.len().min(at + random.usize(..=2 * capacity))];
            let (first, second) = offered.split_at(random.usize(..=offered.len()));
            at += writer.write(&[IoSlice::new(first), IoSlice::new(second)]).unwrap();
            assert_eq!(reader.is_ready(), at > received.len());
            reader.read(&mut received, random.usize(..=capacity)).unwrap();
        }
        assert!(received == sent);
    }
}

#[test]
fn a_side_is_woken_once_and_only_if_it_sleeps() {
    let (mut writer, mut reader) = ring(4);
    assert!(reader.may_sleep());
    assert_eq!(writer.write(&[IoSlice::new(b"abcdef")]).unwrap(), 4);
    assert_eq!([writer.take_sleeper(), writer.take_sleeper()], [true, false]);

    assert!(writer.may_sleep());
    reader.read(&mut BytesMut::with_capacity(1), 1).unwrap();
    assert!(reader.take_sleeper() && writer.is_ready());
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
