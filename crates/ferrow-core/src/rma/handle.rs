use std::fmt;

use super::RmaError;

/// The version, and then six letters.
const MAGIC: [u8; 8] = *b"\x01\x00FRWRMA";

/// Names a [`Region`](crate::Region) to a peer, as plain bytes that travel in any message.
///
/// It cannot be guessed, and whoever has it and a connection has the region's access.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RegionHandle {
    size: u64,
    key: [u8; 16],
}

impl RegionHandle {
    /// The length of a handle.
    pub const BYTES: usize = 32;

    pub(super) fn new(size: usize, key: [u8; 16]) -> Self {
        Self { size: size as u64, key }
    }

    /// The handle, for sending.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let [low, high]: [[u8; 8]; 2] = zerocopy::transmute!(self.key);
        zerocopy::transmute!([MAGIC, self.size.to_le_bytes(), low, high])
    }

    /// A handle that a peer sent. Whether it names a region shows when it is used.
    ///
    /// # Errors
    /// [`RmaError::MalformedHandle`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, RmaError> {
        match bytes.as_chunks() {
            (&[MAGIC, size, low, high], []) => {
                Ok(Self { size: u64::from_le_bytes(size), key: zerocopy::transmute!([low, high]) })
            }
            _ => Err(RmaError::MalformedHandle),
        }
    }

    /// The region's size in bytes.
    pub fn size(self) -> u64 {
        self.size
    }
}

impl fmt::Debug for RegionHandle {
    /// Leaves out the key, which would let a log's reader in.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegionHandle").field("size", &self.size).finish_non_exhaustive()
    }
}
