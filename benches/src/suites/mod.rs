//! One module for each suite.

mod cache;
mod socket;

use crate::Suite;

/// Every suite, in the order in which they run.
pub(crate) const ALL: &[Suite] = &[socket::SUITE, cache::SUITE];
