//! Buffers that one process fills and others read where they lie.
//!
//! Each buffer is a sealed memfd of its own. Its creator is the only one who can write it, and
//! nobody can shrink it. A [`Lender`] passes its descriptor to a peer once, and from then on only
//! names ranges of it. With each range goes a *ticket*, a word in the ring that the peer clears
//! when it is done.
//!
//! # Why a view is sound
//!
//! A `&[u8]` must not change while it lives, and only the lender's process can change it. There:
//!
//! - A buffer is written only through a [`Loan`](ferrow_core::Loan), and a `Loan` is made only of a
//!   buffer to which nothing else in the process refers.
//! - A range is lent only once its `Loan` has been given up for a `Bytes`. The lender then keeps a reference to
//!   the buffer until the ticket is cleared, which the drop of the last view does.
//! - Where the ticket cannot tell, the buffer is *retired*: it is never written again, and the kernel
//!   frees it with its last mapping. That is so when the connection ends, whether or not the holder
//!   is alive, and when either process forks, since a child keeps the parent's views.
//!
//! So a view trusts the lender's process to use this crate. A process of the same user could attach
//! a debugger anyway, and no other user is lent anything. [`Borrowed::bytes`] needs no such trust.

mod borrower;
mod lender;
mod pool;

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;

pub use self::borrower::{Borrowed, Borrower};
pub use self::lender::Lender;
pub use self::pool::LoanPool;
use crate::mapping::{Format, Mapping, Writers};
use crate::ring::TICKET_WORDS;

const FORMAT: Format =
    Format { name: c"ferrow-loan", signature: *b"\x01\x00FRWLON", writers: Writers::Creator };
/// The most buffers in a pool. Each holds a descriptor open.
const MAX_BUFFERS: usize = 64;
const TICKETS: usize = TICKET_WORDS.end - TICKET_WORDS.start;

/// What a ticket says.
const RELEASED: u64 = 0;
const HELD: u64 = 1;
const HELD_FOR_GOOD: u64 = 2;

fn ticket(ring: &Mapping, number: usize) -> &AtomicU64 {
    &ring.words()[TICKET_WORDS][number]
}

/// What a lender tells its borrower beside the ring, in order.
#[derive(Clone, Copy, Debug)]
pub enum Notice<'a> {
    /// The buffer with this number, which is below 64, is now that file.
    Map(u8, BorrowedFd<'a>),
    /// The buffer with this number is gone.
    Unmap(u8),
}

/// What a lender tells its borrower in the ring: five numbers.
#[derive(Clone, Copy, Debug)]
pub struct LentRange {
    /// How many [`Notice::Map`]s the borrower must have had.
    maps: u64,
    buffer: u64,
    ticket: u64,
    offset: u64,
    bytes: u64,
}

impl LentRange {
    /// Its length in a packet.
    pub const BYTES: usize = 40;

    fn to_bytes(self) -> [[u8; 8]; 5] {
        [self.maps, self.buffer, self.ticket, self.offset, self.bytes].map(u64::to_le_bytes)
    }

    /// The range in a packet. Whether it is possible shows when it is borrowed.
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        Self { maps: word(0), buffer: word(1), ticket: word(2), offset: word(3), bytes: word(4) }
    }
}
