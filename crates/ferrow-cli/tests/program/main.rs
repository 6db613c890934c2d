//! The `ferrow` program, run as its users run it.

mod archives;
mod arrays;
mod cache;
mod daemon;
mod demo;
mod doctor;
mod encryption;
mod folders;
mod jobs;
mod launching;
mod memory;
mod mpiexec;
mod perf;
mod pipe;
mod pool;
mod removal;
mod samples;
mod sandbox;
mod serving;
mod spilling;
mod usage;
