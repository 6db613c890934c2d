//! A ring whose peer writes anything into it, at any time.
//!
//! The input is the power of two that is its capacity, and then steps: a write, a read, or a word
//! that is overwritten.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use bytes::{Buf, BytesMut};

use super::{DATA_OFFSET, READ_WORD, RingReader, RingWriter, WRITTEN_WORD};

/// Holds both ends to a model of the shared memory, and says whether neither refused.
pub fn check(mut input: &[u8]) -> bool {
    let capacity = 1 << (input.try_get_u8().unwrap_or(0) % 17);
    let (mut writer, file) = RingWriter::create(capacity).unwrap();
    let (mut reader, file) = (RingReader::open(file.as_fd()).unwrap(), File::from(file));
    let mut model = Model { bytes: vec![0; capacity], ..Model::default() };
    let mut is_sound = true;
    while let (Ok(step), Ok(size)) = (input.try_get_u8(), input.try_get_u16_le()) {
        let size = usize::from(size);
        is_sound &= match step % 4 {
            0 => model.write(&mut writer, step, size),
            1 => model.read(&mut reader, size),
            _ => {
                model.was_overwritten = true;
                let (word, position) = match step % 4 {
                    2 => (WRITTEN_WORD, &mut model.shown_written),
                    _ => (READ_WORD, &mut model.shown_read),
                };
                *position = position.wrapping_add_signed(i64::from(size as i16) << (step / 4));
                file.write_all_at(&position.to_ne_bytes(), 8 * word as u64).is_ok()
            }
        };
    }
    let mut data = vec![0; capacity];
    file.read_exact_at(&mut data, DATA_OFFSET as u64).unwrap();
    assert!(data == model.bytes, "the writer wrote where it did not say");
    assert!(file.set_len(0).is_err(), "shrinking it would turn a read into SIGBUS");
    is_sound
}

/// Honest traffic through small and large rings, and a lie that is possible.
pub fn samples() -> Vec<Vec<u8>> {
    let traffic = b"\0\x09\0\x01\x05\0\x04\0\x90\x01\xff\xff\x08\0\xa0\x01\0\x01";
    let with_lie = [&traffic[..], b"\x01\xff\xff\x02\x01\0\x01\x09\0"].concat();
    [0, 4, 12, 16].map(|power| [&[power], &with_lie[..]].concat()).into()
}

#[derive(Default)]
struct Model {
    bytes: Vec<u8>,
    /// What each end has really done.
    written: u64,
    read: u64,
    /// What the shared words say.
    shown_written: u64,
    shown_read: u64,
    was_overwritten: bool,
}

impl Model {
    fn write(&mut self, writer: &mut RingWriter, first: u8, size: usize) -> bool {
        let capacity = self.bytes.len();
        let offered: Vec<_> =
            (0..size.min(2 * capacity)).map(|n| first ^ (n % 251) as u8).collect();
        let (head, tail) = offered.split_at(offered.len() / 3);
        let outcome = writer.write(&[IoSlice::new(head), IoSlice::new(tail)]);
        let taken = writer.written.wrapping_sub(self.written) as usize;
        for &byte in &offered[..taken] {
            self.bytes[self.written as usize % capacity] = byte;
            self.written += 1;
        }
        let Some(said) = unless_refused(outcome) else {
            assert!(self.was_overwritten, "an honest reader was refused");
            self.shown_written = writer.ring.cursor(WRITTEN_WORD).get();
            return false;
        };
        assert_eq!(said, taken);
        let is_full = self.written.wrapping_sub(self.shown_read) == capacity as u64;
        assert!(taken == offered.len() || is_full, "there was room for more");
        self.shown_written = self.written;
        true
    }

    fn read(&mut self, reader: &mut RingReader, most: usize) -> bool {
        let (capacity, mut buffer) = (self.bytes.len(), BytesMut::with_capacity(most));
        let held = self.shown_written.wrapping_sub(self.read);
        let due = (held <= capacity as u64).then_some(most.min(held as usize));
        assert_eq!(unless_refused(reader.read(&mut buffer, most)), due);
        assert_eq!(buffer.len(), due.unwrap_or(0));
        for byte in buffer {
            assert_eq!(byte, self.bytes[self.read as usize % capacity]);
            self.read += 1;
            self.shown_read = self.read;
        }
        due.is_some()
    }
}

fn unless_refused(outcome: io::Result<usize>) -> Option<usize> {
    outcome.inspect_err(|error| assert_eq!(error.kind(), io::ErrorKind::InvalidData)).ok()
}

#[test]
fn whatever_the_peer_writes_each_end_copies_just_what_the_positions_allow() {
    ferrow_testkit::check_mutants(&samples(), 300, check);
}
