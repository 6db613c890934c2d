//! A cache of training data. A server keeps one copy of the rows in shared memory; processes on
//! its machine read them in place, and others fetch them through any transport.
//!
//! ```
//! use ferrow_cache::{Client, Column, ElementType, Layout, Server};
//! use ferrow_core::{Address, Transport};
//! use ferrow_socket::SocketTransport;
//!
//! let transports = || Ok(Box::new(SocketTransport::new()?) as Box<dyn Transport>);
//! let directory = tempfile::tempdir()?;
//! let mut server = Server::builder(transports()?).memory_budget(64 << 20).build()?;
//! let address = server.listen(&Address::unix(directory.path().join("cache")))?;
//! std::thread::spawn(|| server.run());
//!
//! let client = Client::connect(transports, &address)?;
//! let layout = Layout::new([Column::new("image", ElementType::U8, [2, 2])])?;
//! let mut loader = client.load("train")?;
//! loader.push_rows(&layout, 3, b"aaaabbbbcccc")?;
//! loader.finish()?;
//!
//! let mut batch = [0; 8];
//! client.open("train")?.gather(&[2, 0], &mut batch)?;
//! assert_eq!(&batch, b"ccccaaaa");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod client;
mod format;
mod model;
mod protocol;
mod server;
mod store;

pub use client::*;
pub use model::*;
#[cfg(any(test, fuzzing))]
pub use server::fuzz;
pub use server::{Server, ServerBuilder, StopHandle};
