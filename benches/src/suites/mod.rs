//! One module for each suite.

use crate::Suite;

/// Every suite, in the order in which they run.
pub(crate) const ALL: &[Suite] = &[];
