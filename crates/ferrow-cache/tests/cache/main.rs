//! The cache as its users meet it, over real sockets.

mod admission;
mod bad_requests;
mod claims;
mod companions;
mod damage;
mod fixture;
mod format_1;
mod lifetime;
mod loading;
mod memory;
mod metrics;
mod pool;
mod pool_generations;
mod pool_owners;
mod pool_weights;
mod prefetching;
mod pruning;
mod putting;
mod reading;
mod room;
mod sessions;
mod spilling;
mod usage;
