//! What the trials share with other crates' tests.

#![forbid(unsafe_code)]

mod hosts;
#[cfg(doctest)]
mod manual;

pub use hosts::Hosts;
