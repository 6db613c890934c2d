//! The memory of large batches, which is used again once Python has let go of it.
//!
//! `malloc` maps a large block afresh each time, and the kernel then takes as long to clear its
//! pages as we take to copy the rows.

use std::collections::VecDeque;

use ferrow::cache::ElementType;
use pyo3::prelude::*;

use crate::array::{Block, Dense};

/// `malloc` reuses smaller blocks by itself.
const SMALLEST_BYTES: u64 = 1 << 20;
const MOST_BYTES: u64 = 512 << 20;
/// A loop holds one batch while it reads the next, and each may have several fields.
const MOST_BLOCKS: usize = 8;

/// The blocks of the latest batches, oldest first, each with its size.
#[derive(Default)]
pub(crate) struct Spares(VecDeque<(u64, Block)>);

impl Spares {
    /// A new array, not yet filled.
    pub(crate) fn array<'py>(
        &mut self,
        py: Python<'py>,
        element: ElementType,
        shape: &[u64],
    ) -> PyResult<Dense<'py>> {
        let bytes = shape.iter().fold(element.bytes() as u64, |size, &n| size.saturating_mul(n));
        if !(SMALLEST_BYTES..=MOST_BYTES / 2).contains(&bytes) {
            return Dense::empty(py, element, shape);
        }
        let fits =
            |(size, block): &(u64, Block)| (bytes..2 * bytes).contains(size) && block.is_unused(py);
        let (size, block) = match self.0.iter().position(fits).and_then(|at| self.0.remove(at)) {
            Some(spare) => spare,
            None => (bytes, Block::new(py, bytes)?),
        };
        let array = Dense::within(py, &block, element, shape)?;
        self.0.push_back((size, block));
        while self.0.len() > MOST_BLOCKS || self.0.iter().map(|it| it.0).sum::<u64>() > MOST_BYTES {
            self.0.pop_front();
        }
        Ok(array)
    }
}
