//! Giving a running server more room.

use std::os::unix::ffi::OsStringExt;
use std::path::{self, PathBuf};

use super::Client;
use super::connection::expect_done;
use crate::model::{Directory, Error, Result, ServerInfo};
use crate::protocol::Request;

/// What [`Client::configure`] asks of a server. Each is as in [`ServerBuilder`](crate::ServerBuilder).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Room {
    memory_bytes: Option<u64>,
    spill_directory: Option<PathBuf>,
    disk_bytes: Option<u64>,
}

impl Room {
    /// No more than the server has.
    pub fn new() -> Self {
        Self::default()
    }

    /// At least this much memory.
    pub fn memory_budget(self, bytes: u64) -> Self {
        Self { memory_bytes: Some(bytes), ..self }
    }

    /// This spill directory, unless the server has one. Only a local client can name it.
    pub fn spill_directory(self, directory: impl Into<PathBuf>) -> Self {
        Self { spill_directory: Some(directory.into()), ..self }
    }

    /// At least this much of the spill directory, if there is one.
    pub fn disk_budget(self, bytes: u64) -> Self {
        Self { disk_bytes: Some(bytes), ..self }
    }
}

impl Client {
    /// Gives the server, or each member of a pool, more room, and describes it as it is then. No
    /// budget shrinks. A first spill directory brings back the caches that it holds, and gets those
    /// that the server has, as far as they fit.
    ///
    /// # Errors
    /// [`Error::Rejected`] unless the caller is the server's owner. [`Error::Io`] when the directory
    /// cannot be used, as when it holds a cache under a key that the server has too.
    pub fn configure(&self, room: Room) -> Result<ServerInfo> {
        let Room { memory_bytes, spill_directory, disk_bytes } = room;
        let absolute = |path: PathBuf| match path::absolute(&path) {
            Ok(path) => Ok(path.into_os_string().into_vec()),
            Err(cause) => Err(Error::directory(Directory::Spill, &path, cause)),
        };
        let spill_directory = spill_directory.map(absolute).transpose()?;
        let request = Request::Configure { memory_bytes, spill_directory, disk_bytes };
        self.pool.broadcast(|server| expect_done(server.request(&request)?))?;
        self.server_info()
    }
}
