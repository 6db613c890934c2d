//! The memory of large rows and batches, which is used again once Python has let go of it.
//!
//! `malloc` gives that much back to the kernel after each batch, and faulting it in again takes
//! longer than copying the rows.

use std::collections::VecDeque;
use std::mem;

use ferrow::cache::ElementType;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::{Block, Dense};

/// Batches of smaller rows stay within what `malloc` keeps.
const MIN_BYTES: u64 = 64 << 10;
const MAX_BYTES: u64 = 512 << 20;
const MAX_BLOCKS: usize = 1024;

/// Locked only under the GIL, which a fork holds too, and never while Python's code may run.
static POOL: Mutex<Pool> = Mutex::new(Pool { blocks: VecDeque::new(), bytes: 0 });

#[derive(Default)]
pub(crate) struct Pool {
    /// Those of the latest arrays, oldest first, each with its size.
    blocks: VecDeque<(u64, Block)>,
    bytes: u64,
}

/// A new array, not yet filled.
pub(crate) fn array<'py>(
    py: Python<'py>,
    element: ElementType,
    shape: &[u64],
) -> PyResult<Dense<'py>> {
    let bytes = shape.iter().fold(element.bytes() as u64, |size, &n| size.saturating_mul(n));
    if !(MIN_BYTES..=MAX_BYTES / 2).contains(&bytes) {
        return Dense::empty(py, element, shape);
    }
    let spare = POOL.lock().take(py, bytes);
    let (size, block) = match spare {
        Some(spare) => spare,
        None => (bytes, Block::new(py, bytes)?),
    };
    let array = Dense::within(py, (&block, 0), element, shape)?;
    let _oldest = POOL.lock().keep((size, block), (MAX_BLOCKS, MAX_BYTES));
    Ok(array)
}

/// Lets go of every block. Those that arrays lie on are freed with them.
pub(crate) fn clear(_: Python<'_>) {
    let _all = mem::take(&mut *POOL.lock());
}

impl Pool {
    /// The newest that fits, so that a loop touches no more memory than it holds at once.
    pub(crate) fn take(&mut self, py: Python<'_>, bytes: u64) -> Option<(u64, Block)> {
        let fits =
            |(size, block): &(u64, Block)| (bytes..2 * bytes).contains(size) && block.is_unused(py);
        let spare = self.blocks.remove(self.blocks.iter().rposition(fits)?)?;
        self.bytes -= spare.0;
        Some(spare)
    }

    /// Returns those that are then past the limits, to be dropped outside the lock.
    pub(crate) fn keep(
        &mut self,
        (size, block): (u64, Block),
        (most_blocks, most_bytes): (usize, u64),
    ) -> Vec<Block> {
        self.blocks.push_back((size, block));
        self.bytes += size;
        let mut oldest = Vec::new();
        while (self.blocks.len() > most_blocks || self.bytes > most_bytes)
            && let Some((size, block)) = self.blocks.pop_front()
        {
            self.bytes -= size;
            oldest.push(block);
        }
        oldest
    }
}
