//! One module for each suite.

mod cache;
mod oob;
mod socket;

use crate::Suite;

/// Every suite, in the order in which they run.
pub(crate) const ALL: &[Suite] = &[socket::SUITE, oob::SUITE, cache::SUITE];
