//! Calls, topics, the urgent lane and the C interface. No process is pinned.

mod calls;
mod in_c;
mod topics;
mod urgent;

use crate::suites::messaging::ours;
use crate::{Effort, Suite, Work};

pub(crate) const SUITE: Suite = Suite {
    name: "layers",
    works,
    roles: &[
        ("serve", calls::serve),
        ("call", calls::call),
        ("topic", topics::side),
        ("ping", urgent::ping),
        ("pong", urgent::pong),
        ("perf", ours::perf),
    ],
};

fn works(effort: Effort) -> Vec<Work> {
    [calls::works, topics::works, urgent::works, in_c::works]
        .into_iter()
        .flat_map(|works| works(effort))
        .collect()
}
