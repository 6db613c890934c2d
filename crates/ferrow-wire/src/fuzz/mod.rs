//! The harnesses that the fuzzer and the tests share. Each drives a whole transport.

pub mod frames;
pub mod handshake;
mod rig;
