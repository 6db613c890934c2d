//! What the trials share with other crates' tests, and with the benchmarks.

#![forbid(unsafe_code)]

mod hosts;
#[cfg(doctest)]
mod manual;

pub use hosts::Hosts;
