//! The cache as its users meet it, over real sockets.

mod admission;
mod bad_requests;
mod fixture;
mod lifetime;
mod loading;
mod reading;
