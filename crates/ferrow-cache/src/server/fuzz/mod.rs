//! The harnesses that the fuzzer and the tests share.

pub mod disk;
mod inline;
pub mod requests;
