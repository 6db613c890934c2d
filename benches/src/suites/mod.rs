//! One module for each suite, and `messaging` for what the transports' suites share.

mod cache;
mod fabric;
mod layers;
mod memory;
mod messaging;
mod oob;
mod python;
mod shm;
mod socket;
mod sweep;

use crate::Suite;

/// Every suite, in the order in which they run.
pub(crate) const ALL: &[Suite] = &[
    socket::SUITE,
    shm::SUITE,
    fabric::SUITE,
    layers::SUITE,
    memory::SUITE,
    oob::SUITE,
    cache::SUITE,
    cache::pool::SUITE,
    python::SUITE,
    sweep::SUITE,
];
