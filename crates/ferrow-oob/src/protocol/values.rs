//! What ranks put, as it travels and as a process keeps it.
//!
//! A rank's *entry* is a run of fields, by turns a key and its value. What a fence hands out is a
//! run of ranks, each four bytes and followed by its entry as one field. A field is a length of
//! four bytes and then that many bytes. Numbers are little-endian.

use std::collections::HashMap;
use std::iter;

use bytes::{Buf, BufMut, Bytes};

/// What a key and a value take beyond their own bytes.
pub(crate) const PAIR_OVERHEAD_BYTES: usize = 8;
const SEARCHES_BEFORE_INDEX: u32 = 32;

pub(crate) fn append_pair(entry: &mut Vec<u8>, key: impl AsRef<[u8]>, value: &[u8]) {
    append_field(entry, key.as_ref());
    append_field(entry, value);
}

pub(crate) fn append_entry(values: &mut Vec<u8>, rank: u32, entry: &[u8]) {
    values.put_u32_le(rank);
    append_field(values, entry);
}

fn append_field(to: &mut Vec<u8>, field: &[u8]) {
    to.put_u32_le(field.len() as u32);
    to.put_slice(field);
}

fn take_field<'a>(from: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = from.try_get_u32_le().ok()? as usize;
    from.split_off(..length)
}

/// Each rank's entry in `values`.
fn entries(mut values: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    iter::from_fn(move || Some((values.try_get_u32_le().ok()?, take_field(&mut values)?)))
}

/// A malformed entry loses only its own rank's values.
pub(crate) fn pairs(mut entry: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    iter::from_fn(move || Some((take_field(&mut entry)?, take_field(&mut entry)?)))
}

/// The values of every fence so far.
#[derive(Debug, Default)]
pub(crate) struct Values {
    by_key: HashMap<(u32, Bytes), Bytes>,
    /// The last that came. Most ranks ask for a few neighbours, and a search costs those far less
    /// than an index does.
    fresh: Vec<Bytes>,
    searches: u32,
}

impl Values {
    pub(crate) fn add_fence(&mut self, values: Vec<Bytes>) {
        if !values.is_empty() {
            self.index();
            (self.fresh, self.searches) = (values, 0);
        }
    }

    pub(crate) fn get(&mut self, rank: u32, key: &str) -> Option<Bytes> {
        self.searches = self.searches.saturating_add(1);
        if self.searches > SEARCHES_BEFORE_INDEX {
            self.index();
        }
        let search = |values: &Bytes| {
            let (_, entry) = entries(values).find(|(owner, _)| *owner == rank)?;
            let (_, value) = pairs(entry).filter(|(found, _)| *found == key.as_bytes()).last()?;
            Some(values.slice_ref(value))
        };
        let older = || self.by_key.get(&(rank, Bytes::copy_from_slice(key.as_bytes()))).cloned();
        self.fresh.iter().find_map(search).or_else(older)
    }

    fn index(&mut self) {
        for values in self.fresh.drain(..) {
            for (rank, entry) in entries(&values) {
                for (key, value) in pairs(entry) {
                    // A key of its own, since the map keeps the first, which would pin its fence.
                    self.by_key
                        .insert((rank, Bytes::copy_from_slice(key)), values.slice_ref(value));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_have_the_documented_bytes_and_a_bad_entry_spoils_no_other() {
        let (mut entry, mut fence) = (Vec::new(), Vec::new());
        append_pair(&mut entry, "k", b"vv");
        append_entry(&mut fence, 2, &entry);
        assert_eq!(fence, b"\x02\0\0\0\x0b\0\0\0\x01\0\0\0k\x02\0\0\0vv");

        append_entry(&mut fence, 3, b"\xff\xff\xff\xffk");
        append_entry(&mut fence, 4, &entry);
        let mut values = Values::default();
        values.add_fence(vec![fence.into()]);
        for _ in 0..SEARCHES_BEFORE_INDEX {
            let found = [2, 3, 4].map(|rank| values.get(rank, "k"));
            assert_eq!(found, [Some("vv".into()), None, Some("vv".into())]);
        }
    }
}
