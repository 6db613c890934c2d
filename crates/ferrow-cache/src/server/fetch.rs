//! A batch on its way to a remote client.

use bytes::Bytes;
use ferrow_core::Message;

use crate::lookahead::Lookahead;
use crate::protocol::{self, MAX_FETCH_IDS, Refusal, Reply};
use crate::row_stream::{PART_BYTES, Packer};
use crate::view::View;

/// From this size on a row is sent from where it lies. Smaller ones are copied together.
const IN_PLACE_BYTES: usize = 32 << 10;

/// Makes its parts one at a time, as the connection takes them, so a slow client costs only the
/// connection's queue.
#[derive(Debug)]
pub(super) struct Fetch {
    pub(super) number: u64,
    pub(super) generation: u64,
    ids: Vec<u64>,
    /// How many of the rows have begun.
    begun: usize,
    /// What is left of a row that is being sent in place.
    unsent: Bytes,
}

impl Fetch {
    pub(super) fn new(
        number: u64,
        generation: u64,
        count: u32,
        ids: &[u8],
    ) -> Result<Self, Refusal> {
        let count = count as usize;
        if !(1..=MAX_FETCH_IDS).contains(&count) || ids.len() != count * size_of::<u64>() {
            return Err(Refusal::Invalid(format!("a fetch takes 1 to {MAX_FETCH_IDS} whole ids")));
        }
        let ids = ids.as_chunks().0.iter().map(|&id| u64::from_le_bytes(id)).collect();
        Ok(Self { number, generation, ids, begun: 0, unsent: Bytes::new() })
    }

    pub(super) fn is_done(&self) -> bool {
        self.begun == self.ids.len() && self.unsent.is_empty()
    }

    pub(super) fn next_part(
        &mut self,
        view: &View,
        packer: &mut Packer,
    ) -> Result<Message, Refusal> {
        let packed = if self.unsent.is_empty() { self.pack(view, packer) } else { Ok(()) };
        // The packer serves every client, so it is emptied even after a failure.
        let (runs, mut payload) = packer.take();
        packed?;
        if !self.unsent.is_empty() {
            payload = self.unsent.split_to(self.unsent.len().min(PART_BYTES));
        }
        Ok(Message::new(payload).with_metadata(protocol::encode(&Reply::Rows(runs))))
    }

    /// Begins either as many small rows as fit, or one large row.
    fn pack(&mut self, view: &View, packer: &mut Packer) -> Result<(), Refusal> {
        for record in Lookahead::new(view, &self.ids[self.begun..]) {
            let record = record?;
            let bytes = record.map_or(&[][..], |record| record.bytes);
            let in_place = bytes.len() >= IN_PLACE_BYTES;
            let fits = match in_place {
                true => packer.payload.is_empty(),
                false => bytes.len() <= packer.room_for_bytes(),
            };
            if !fits || packer.room_for_rows() == 0 {
                break;
            }
            packer.begin(record.map(|record| record.encoded_layout), 1);
            self.begun += 1;
            if let Some(record) = record.filter(|_| in_place) {
                self.unsent = Bytes::from_owner(record.pin());
                break;
            }
            packer.payload.extend_from_slice(bytes);
        }
        Ok(())
    }
}
