//! Daemons on threads of their own, and processes' channels to them, over real sockets.

mod bad_input;
mod failure;
mod fence;
mod fixture;
mod links;
mod messages;
