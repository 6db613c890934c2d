//! One module for each suite.

mod cache;

use crate::Suite;

/// Every suite, in the order in which they run.
pub(crate) const ALL: &[Suite] = &[cache::SUITE];
