//! Round trips and streams between two processes, for the suite of any transport.

pub(super) mod compiled;
pub(super) mod job;
pub(super) mod ours;
pub(super) mod package;
pub(super) mod program;
pub(super) mod scratch;
pub(super) mod ucx;
pub(super) mod zenoh;
