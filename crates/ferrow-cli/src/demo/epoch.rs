//! One shuffled pass over the rows, the same for the plain array and for the cache.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

const BATCH_ROWS: usize = 256;
/// A batch has fewer rows where that many of the largest would take more than this.
const BATCH_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Plan {
    rows: u64,
    largest_row: usize,
    pub(super) batch_rows: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Epoch {
    /// Of every byte that was read, in order.
    pub(super) digest: [u8; 32],
    /// Spent gathering. Shuffling and checking are left out.
    pub(super) time: Duration,
}

impl Plan {
    pub(super) fn new(rows: u64, largest_row: usize) -> Self {
        let most = rows.clamp(1, BATCH_ROWS as u64) as usize;
        Self { rows, largest_row, batch_rows: (BATCH_BYTES / largest_row.max(1)).clamp(1, most) }
    }

    /// `gather` puts rows end to end in a buffer, and returns their length.
    pub(super) fn run(
        self,
        seed: u64,
        mut gather: impl FnMut(&[u64], &mut [u8]) -> Result<usize>,
    ) -> Result<Epoch> {
        let mut ids: Vec<u64> = (0..self.rows).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut ids);
        // Not zeros, whose pages would be faulted in while the clock runs.
        let mut buffer = vec![0xff; self.batch_rows * self.largest_row];
        let (mut hasher, mut time) = (blake3::Hasher::new(), Duration::ZERO);
        for batch in ids.chunks(self.batch_rows) {
            let start = Instant::now();
            let length = gather(batch, &mut buffer)?;
            time += start.elapsed();
            hasher.update(&buffer[..length]);
        }
        Ok(Epoch { digest: hasher.finalize().into(), time })
    }
}
