use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;
use zerocopy::FromZeros;

use super::owner::{Number, Writable};
use super::{RegionHandle, RmaError};

/// What peers may do to a [`Region`]. It does not restrict the region's own process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only read it.
    Read,
    /// Only write it.
    Write,
    /// Both.
    ReadWrite,
}

impl Access {
    /// Whether peers may read.
    pub fn reads(self) -> bool {
        self != Self::Write
    }

    /// Whether peers may write.
    pub fn writes(self) -> bool {
        self != Self::Read
    }
}

/// Memory that peers can reach once it is [registered](crate::Rma::register). Clones share it.
///
/// A peer may write at any moment, so it is never lent as a slice: it is read and written by copy.
/// A copy that overlaps a write gets some of each, so let a notice say when the bytes are whole.
///
/// ```
/// use ferrow_core::{Access, Region};
///
/// let region = Region::new(8, Access::Read)?;
/// region.write(2, b"row")?;
/// assert_eq!(region.into_bytes().unwrap(), b"\0\0row\0\0\0"[..]);
/// # Ok::<(), ferrow_core::RmaError>(())
/// ```
#[derive(Clone)]
pub struct Region(Arc<Shared>);

struct Shared {
    /// The caller's type is out of reach in there, so no panic can leave it half changed.
    memory: AssertUnwindSafe<Memory>,
    size: usize,
    access: Access,
    handle: RegionHandle,
}

enum Memory {
    Writable(Writable),
    /// Its access is always [`Access::Read`].
    ReadOnly(Bytes),
}

impl Region {
    /// A region of `size` zero bytes, with a handle that no other has. Its owner is a `Vec<u8>`.
    ///
    /// # Errors
    /// [`RmaError::Limit`] when the memory cannot be had.
    pub fn new(size: usize, access: Access) -> Result<Self, RmaError> {
        let zeros = u8::new_vec_zeroed(size).map_err(|_| {
            RmaError::Limit(format!("there is no memory for a region of {size} bytes"))
        })?;
        Self::from_owner(zeros, access)
    }

    /// A region of the memory of `owner`, without a copy. That may be a `Vec` of bytes or of other
    /// [numbers](Number), a writable mapping, or anything else that lends such a slice. Sizes and
    /// offsets count bytes. [`into_owner`](Self::into_owner) gives it back.
    ///
    /// Otherwise the owner is dropped with the last clone, which may be on any thread and under an
    /// endpoint's lock. So dropping it must not use or drop a handle.
    ///
    /// ```
    /// use ferrow_core::{Access, Region};
    ///
    /// let region = Region::from_owner(vec![0.5_f32; 3], Access::Write)?;
    /// region.write(4, &2_f32.to_ne_bytes())?;
    /// assert_eq!(region.into_owner::<Vec<f32>>().unwrap(), [0.5, 2.0, 0.5]);
    /// # Ok::<(), ferrow_core::RmaError>(())
    /// ```
    ///
    /// # Errors
    /// [`RmaError::Limit`] when the system gives no random bytes for the handle.
    pub fn from_owner<N: Number>(
        owner: impl AsRef<[N]> + AsMut<[N]> + Send + 'static,
        access: Access,
    ) -> Result<Self, RmaError> {
        let memory = Writable::new(owner);
        Self::with_memory(memory.bytes().len(), Memory::Writable(memory), access)
    }

    /// A region of `bytes`, without a copy, that nobody can write. For a read-only mapping, pass
    /// `Bytes::from_owner(mapping)`.
    ///
    /// # Errors
    /// As for [`from_owner`](Self::from_owner).
    pub fn read_only(bytes: impl Into<Bytes>) -> Result<Self, RmaError> {
        let bytes = bytes.into();
        Self::with_memory(bytes.len(), Memory::ReadOnly(bytes), Access::Read)
    }

    fn with_memory(size: usize, memory: Memory, access: Access) -> Result<Self, RmaError> {
        let mut key = [0; 16];
        getrandom::fill(&mut key)
            .map_err(|cause| RmaError::Limit(format!("cannot make a region's key: {cause}")))?;
        let (memory, handle) = (AssertUnwindSafe(memory), RegionHandle::new(size, key));
        Ok(Self(Arc::new(Shared { memory, size, access, handle })))
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// What peers may do.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// The name to give to peers.
    pub fn handle(&self) -> RegionHandle {
        self.0.handle
    }

    /// Fills `into` with the bytes at `offset`.
    ///
    /// # Errors
    /// [`RmaError::OutOfBounds`].
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), RmaError> {
        self.check(offset, into.len())?;
        match &*self.0.memory {
            Memory::Writable(memory) => memory.bytes().read(offset, into),
            Memory::ReadOnly(bytes) => into.copy_from_slice(&bytes[offset..][..into.len()]),
        }
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Errors
    /// [`RmaError::OutOfBounds`], [`RmaError::ReadOnly`].
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), RmaError> {
        let Memory::Writable(memory) = &*self.0.memory else { return Err(RmaError::ReadOnly) };
        self.check(offset, bytes.len())?;
        memory.bytes().write(offset, bytes);
        Ok(())
    }

    fn check(&self, offset: usize, bytes: usize) -> Result<(), RmaError> {
        let end = offset.checked_add(bytes).filter(|end| *end <= self.size());
        end.map(drop).ok_or(RmaError::OutOfBounds)
    }

    /// The memory of a [read-only](Self::read_only) region, and `None` for any other.
    pub fn read_only_bytes(&self) -> Option<&Bytes> {
        if let Memory::ReadOnly(bytes) = &*self.0.memory { Some(bytes) } else { None }
    }

    /// The first byte, for a transport whose provider reaches the memory itself. For as long as a
    /// clone lives it may be read through, and written unless the region is
    /// [read-only](Self::read_only_bytes).
    pub fn as_ptr(&self) -> *mut u8 {
        match &*self.0.memory {
            Memory::Writable(memory) => memory.bytes().as_ptr(),
            Memory::ReadOnly(bytes) => bytes.as_ptr().cast_mut(),
        }
    }

    /// The memory itself, without a copy.
    ///
    /// # Errors
    /// The region, while it is registered or has another clone. A [`Transfer`](crate::Transfer)
    /// that names it holds one, and so does the transport until that transfer is over.
    pub fn into_bytes(self) -> Result<Bytes, Self> {
        Ok(match Arc::try_unwrap(self.0).map_err(Self)?.memory.0 {
            Memory::Writable(memory) => memory.into_bytes(),
            Memory::ReadOnly(bytes) => bytes,
        })
    }

    /// What was given to [`from_owner`](Self::from_owner), without a copy.
    ///
    /// # Errors
    /// As for [`into_bytes`](Self::into_bytes), and when the owner is not an `O`.
    pub fn into_owner<O: 'static>(self) -> Result<O, Self> {
        match Arc::try_unwrap(self.0).map_err(Self)? {
            Shared { memory: AssertUnwindSafe(Memory::Writable(memory)), .. }
                if memory.is_owned_by::<O>() =>
            {
                Ok(*memory.into_any().downcast().expect("the type was checked"))
            }
            other => Err(Self(Arc::new(other))),
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { size, access, .. } = &*self.0;
        f.debug_struct("Region").field("size", size).field("access", access).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_is_used_and_given_back_in_place_and_only_as_its_own_type() {
        let weights = vec![1.5_f32; 1001];
        let place = weights.as_ptr();
        let region = Region::from_owner(weights, Access::ReadWrite).unwrap();
        assert_eq!((region.size(), region.as_ptr().addr()), (4004, place.addr()));
        region.write(4000, &7_f32.to_ne_bytes()).unwrap();

        let clone = region.clone();
        let region = region.into_owner::<Vec<f32>>().unwrap_err();
        drop(clone);
        let region = region.into_owner::<Vec<u8>>().unwrap_err();
        let weights: Vec<f32> = region.into_owner().unwrap();
        assert_eq!((weights.as_ptr(), &weights[999..]), (place, &[1.5, 7.0][..]));
    }

    #[test]
    fn an_owner_that_holds_its_bytes_inline_stays_where_it_was_lent() {
        let region = Region::from_owner(*b"weights", Access::Read).unwrap();
        let moved = std::thread::spawn(move || region.write(0, b"h").map(|()| region));
        assert_eq!(moved.join().unwrap().unwrap().into_owner().ok(), Some(*b"heights"));
    }

    #[test]
    fn read_only_memory_is_read_in_place_and_never_written() {
        let region = Region::read_only("weights").unwrap();
        let (mut read, place) = ([0; 5], region.as_ptr());
        region.read(1, &mut read).unwrap();
        assert_eq!((&read, region.access()), (b"eight", Access::Read));
        assert_eq!(region.read(3, &mut read), Err(RmaError::OutOfBounds));
        assert_eq!(region.write(0, b"h"), Err(RmaError::ReadOnly));
        assert_eq!(region.into_bytes().unwrap().as_ptr(), place);
    }

    #[test]
    fn a_range_past_the_end_is_refused_even_within_the_last_word() {
        let region = Region::new(5, Access::Read).unwrap();
        for offset in [4, 6, usize::MAX] {
            assert_eq!(region.write(offset, b"ab"), Err(RmaError::OutOfBounds));
            assert_eq!(region.read(offset, &mut [0; 2]), Err(RmaError::OutOfBounds));
        }
    }

    #[test]
    fn the_memory_comes_back_in_place_once_no_clone_is_left() {
        let region = Region::new(4096, Access::Write).unwrap();
        let (clone, place) = (region.clone(), region.as_ptr());
        let region = region.into_bytes().unwrap_err();
        drop(clone);
        assert_eq!(region.into_bytes().unwrap().as_ptr(), place);
    }

    #[test]
    fn a_size_that_cannot_be_had_is_an_error() {
        assert!(matches!(Region::new(usize::MAX, Access::Read), Err(RmaError::Limit(_))));
    }

    #[test]
    fn a_handle_survives_as_bytes_and_nothing_else_passes_for_one() {
        let handle = Region::new(300, Access::Read).unwrap().handle();
        let bytes = handle.to_bytes();
        assert_eq!(bytes[..16], *b"\x01\x00FRWRMA\x2c\x01\0\0\0\0\0\0");
        assert_eq!(RegionHandle::from_bytes(&bytes), Ok(handle));
        for wrong in [&bytes[..31], &[&bytes[..], &[0]].concat(), &[2; 32]] {
            assert_eq!(RegionHandle::from_bytes(wrong), Err(RmaError::MalformedHandle));
        }
    }
}
