//! The reactor as the network under a transport.

mod builder;
mod network;

pub use self::builder::FabricBuilder;
