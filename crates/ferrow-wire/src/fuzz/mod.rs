//! The harnesses that the fuzzer and the tests share. Each drives a whole transport.

mod channel;
pub mod frames;
pub mod handshake;
mod reading;
pub mod records;
mod rig;
