//! Safe wrappers over the Linux calls that Ferrow's other crates need.
//!
//! ```
//! let bell = ferrow_os::Bell::new()?;
//! bell.ring();
//! assert!(bell.wait(None, None)?, "a ring is kept until somebody waits");
//! # Ok::<(), std::io::Error>(())
//! ```

mod bell;
mod directory;
mod fork;
mod stream;

pub use bell::{Bell, wait_readable};
pub use directory::ensure_private_directory;
pub use fork::{CloseOnFork, Process};
pub use stream::{Received, receive, send};
