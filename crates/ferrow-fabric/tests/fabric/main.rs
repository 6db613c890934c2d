//! The reactor and the transport, on real providers.

mod conformance;
