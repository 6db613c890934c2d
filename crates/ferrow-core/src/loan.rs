use std::fmt;
use std::ops::{Deref, DerefMut, Range};

use bytes::Bytes;
use zerocopy::FromZeros;

use crate::error::Error;
use crate::message::Message;
use crate::support::copy;

/// A buffer that a transport has [lent](crate::Transport::loan), to fill in place and then send.
///
/// It starts at a multiple of 64 bytes. Its first contents are zeros, or whatever an earlier loan
/// of the same transport held. It goes back when it, or the last clone of its message, is dropped.
///
/// ```
/// # let mut loan = ferrow_core::Loan::private(4)?;
/// loan.copy_from_slice(b"rows");
/// let message = ferrow_core::Message::new(loan);
/// assert_eq!(message.payload(), "rows");
/// # Ok::<(), ferrow_core::Error>(())
/// ```
pub struct Loan(Box<dyn Memory>);

trait Memory: AsRef<[u8]> + AsMut<[u8]> + Send + Sync {
    fn freeze(self: Box<Self>) -> Bytes;
}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Into<Bytes> + Send + Sync> Memory for T {
    fn freeze(self: Box<Self>) -> Bytes {
        (*self).into()
    }
}

impl Loan {
    /// For a transport: lends `memory`, which becomes a payload once it is filled.
    pub fn new(
        memory: impl AsRef<[u8]> + AsMut<[u8]> + Into<Bytes> + Send + Sync + 'static,
    ) -> Self {
        Self(Box::new(memory))
    }

    /// For a transport with no memory of its own to lend: `bytes` zeros on the heap.
    ///
    /// # Errors
    /// [`Error::Limit`] when the memory cannot be had.
    pub fn private(bytes: usize) -> Result<Self, Error> {
        let heap = u8::new_vec_zeroed(bytes.saturating_add(Message::LARGE_ALIGNMENT - 1))
            .map_err(|_| Error::Limit(format!("there is no memory for a loan of {bytes} bytes")))?;
        let start = heap.as_ptr().addr().wrapping_neg() % Message::LARGE_ALIGNMENT;
        Ok(Self::new(Private { heap, lent: start..start + bytes }))
    }
}

impl Message {
    /// Copies the payload to `buffer`, behind what [`receive_into`](crate::Transport::receive_into)
    /// has put there, if anything. Returns the length of the whole.
    ///
    /// # Errors
    /// [`Error::BufferTooSmall`], which copies nothing.
    pub fn copy_into(&self, buffer: &mut [u8]) -> Result<usize, Error> {
        let (needed, given) = (self.payload_offset() + self.payload.len(), buffer.len());
        let place = buffer.get_mut(self.payload_offset()..needed);
        copy(place.ok_or(Error::BufferTooSmall { needed, given })?, &self.payload);
        Ok(needed)
    }

    /// Replaces a payload that [is in place](Self::is_in_place) with a copy in this process's
    /// own memory.
    ///
    /// # Errors
    /// [`Error::Limit`] when the memory cannot be had. The message is then unchanged.
    pub fn make_private(&mut self) -> Result<(), Error> {
        if self.in_place {
            let mut private = Loan::private(self.payload.len())?;
            copy(&mut private, &self.payload);
            (self.payload, self.in_place) = (private.into(), false);
        }
        Ok(())
    }
}

struct Private {
    heap: Vec<u8>,
    lent: Range<usize>,
}

impl AsRef<[u8]> for Private {
    fn as_ref(&self) -> &[u8] {
        &self.heap[self.lent.clone()]
    }
}

impl AsMut<[u8]> for Private {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.heap[self.lent.clone()]
    }
}

impl From<Private> for Bytes {
    fn from(private: Private) -> Self {
        Self::from_owner(private)
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        (*self.0).as_mut()
    }
}

impl From<Loan> for Bytes {
    /// Ends the filling, without a copy.
    fn from(loan: Loan) -> Self {
        loan.0.freeze()
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("bytes", &self.len()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_loan_is_aligned_and_becomes_a_payload_where_it_lies() {
        for bytes in [0, 1, 100, 1 << 20] {
            let loan = Loan::private(bytes).unwrap();
            let place = loan.as_ptr();
            assert_eq!((place.addr() % 64, loan.len()), (0, bytes));
            assert_eq!(Message::new(loan).payload().as_ptr(), place);
        }
        assert!(matches!(Loan::private(usize::MAX), Err(Error::Limit(_))));
    }
}
