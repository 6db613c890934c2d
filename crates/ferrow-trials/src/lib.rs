//! What the trials share with other crates' tests, and with the benchmarks.

#![forbid(unsafe_code)]

mod hosts;

pub use hosts::Hosts;
