//! Records: the pieces in which an encrypted stream is sealed.
//!
//! A record is a header, and then one transport message of Noise. The header has that message's
//! length twice, the second time inverted, so a flipped bit does not leave the reader waiting.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

pub(crate) const RECORD_HEADER_BYTES: usize = 4;
pub(super) const TAG_BYTES: usize = 16;
pub(crate) const RECORD_OVERHEAD_BYTES: usize = RECORD_HEADER_BYTES + TAG_BYTES;
/// The most that a record is given to hold: Noise's limit, rounded down to whole cache lines.
pub(crate) const MAX_RECORD_BYTES: usize = (u16::MAX as usize - TAG_BYTES) / 64 * 64;
/// That is at most 4 GiB under one key, a hundredth of what TLS 1.3 allows this cipher.
const RECORDS_PER_KEY: u64 = 1 << 16;

/// A record is not what the peer sent next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("encrypted bytes were altered on their way")]
pub(crate) struct Altered;

/// The two directions of a stream.
#[derive(Debug)]
pub(crate) struct Ciphers {
    pub(crate) sending: Cipher,
    pub(crate) receiving: Cipher,
}

/// The key of one direction, and the number of its next record.
#[derive(Debug)]
pub(crate) struct Cipher {
    key: LessSafeKey,
    records: u64,
}

/// The length of the record that `bytes` start with, or `None` before its header is whole.
#[inline]
pub(crate) fn sealed_bytes(bytes: &[u8]) -> Result<Option<usize>, Altered> {
    let Some(&[a, b, c, d]) = bytes.first_chunk() else { return Ok(None) };
    let (length, inverted) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
    let is_intact = length == !inverted && usize::from(length) > TAG_BYTES;
    is_intact.then_some(Some(RECORD_HEADER_BYTES + usize::from(length))).ok_or(Altered)
}

fn expand(key: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has 32 bytes"))
}

fn nonce(number: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

impl Cipher {
    pub(super) fn new(key: &[u8; 32]) -> Self {
        Self { key: expand(key), records: 0 }
    }

    /// Appends a record to `output`, which holds from one byte to [`MAX_RECORD_BYTES`].
    #[inline]
    pub(crate) fn seal(&mut self, bytes: &[u8], output: &mut Vec<u8>) {
        let length = u16::try_from(bytes.len() + TAG_BYTES).expect("a record is within its limit");
        output.extend_from_slice([length, !length].map(u16::to_le_bytes).as_flattened());
        (self.key.seal_out_of_place_append(nonce(self.records), Aad::empty(), bytes, &[], output))
            .expect("a record is within its limit");
        self.count_record();
    }

    /// Opens a whole record where it lies, and returns what it holds.
    #[inline]
    pub(crate) fn open<'a>(&mut self, record: &'a mut [u8]) -> Result<&'a [u8], Altered> {
        let (sealed, tag) =
            record[RECORD_HEADER_BYTES..].split_last_chunk_mut::<TAG_BYTES>().ok_or(Altered)?;
        let opened =
            self.key.open_in_place_separate_tag(nonce(self.records), Aad::empty(), tag, sealed);
        let opened = opened.map_err(|_| Altered)?;
        self.count_record();
        Ok(opened)
    }

    #[inline]
    fn count_record(&mut self) {
        self.records += 1;
        if self.records.is_multiple_of(RECORDS_PER_KEY) {
            self.rekey();
        }
    }

    /// Noise's `REKEY`. The count of records never reaches the nonce that it takes.
    #[cold]
    fn rekey(&mut self) {
        let mut next = [0; 32];
        let tag = self.key.seal_in_place_separate_tag(nonce(u64::MAX), Aad::empty(), &mut next);
        _ = tag.expect("32 bytes are within the limit");
        self.key = expand(&next);
    }
}

#[cfg(test)]
mod tests {
    use super::super::noise::{KeyExchange, builder};
    use super::*;

    #[test]
    fn records_are_snows_transport_messages_also_after_a_new_key() {
        let mut ours = KeyExchange::new(true, &[1; 32], b"", [2; 32]);
        let theirs = builder("NNpsk0", [3; 32]).psk(0, &[1; 32]).unwrap().build_responder();
        let (mut theirs, mut message) = (theirs.unwrap(), [0; 64]);
        theirs.read_message(&ours.write(b"").unwrap(), &mut []).unwrap();
        let count = theirs.write_message(b"", &mut message).unwrap();
        ours.read::<0>(&message[..count]).unwrap();
        let (mut ours, mut theirs) = (ours.finish(), theirs.into_transport_mode().unwrap());

        for number in 0..RECORDS_PER_KEY + 2 {
            if number == RECORDS_PER_KEY {
                theirs.rekey_incoming();
                theirs.rekey_outgoing();
            }
            let mut record = Vec::new();
            ours.sending.seal(b"row", &mut record);
            assert_eq!(record[..4], [19, 0, !19, !0]);
            let count = theirs.read_message(&record[4..], &mut message).unwrap();
            assert_eq!(message[..count], *b"row");
            theirs.write_message(b"end", &mut record[4..]).unwrap();
            assert_eq!(ours.receiving.open(&mut record), Ok(&b"end"[..]));
        }
    }
}
