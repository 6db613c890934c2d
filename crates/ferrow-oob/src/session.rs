use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use ferrow_core::Address;

use crate::{Error, JobId};

const RENDEZVOUS: &str = "daemon.sock";

/// The private directory that holds the sockets of one daemon and its processes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session(PathBuf);

impl Session {
    /// The session of `job` under `root`, an absolute path. A daemon makes it when it binds.
    pub fn new(root: &Path, job: &JobId) -> Self {
        Self(root.join(format!("job-{job}")))
    }

    pub(crate) fn at(directory: PathBuf) -> Self {
        Self(directory)
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where `rank` may listen. A socket that it leaves there is removed with the session.
    #[doc(hidden)]
    pub fn socket_of(&self, rank: u32) -> PathBuf {
        self.0.join(format!("rank-{rank}.sock"))
    }

    pub(crate) fn rendezvous(&self) -> Address {
        Address::unix(self.0.join(RENDEZVOUS))
    }

    /// Makes the directory, or checks that it is private. Returns whether it was made.
    pub(crate) fn create(&self) -> Result<bool, Error> {
        let existed = self.0.exists();
        ferrow_os::ensure_private_directory(&self.0).map(|()| !existed).map_err(|cause| {
            Error::NotAvailable(format!("cannot keep a session in {:?}: {cause}", self.0))
        })
    }

    /// Removes the sockets that a daemon and its ranks left behind, and then the directory if
    /// nothing else is in it. This is for whoever outlives a daemon that was killed.
    pub fn remove(&self) {
        if fs::remove_dir(&self.0).is_ok() {
            return;
        }
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let is_ours = entry.file_name().to_str().is_some_and(is_socket_name)
                && entry.file_type().is_ok_and(|kind| kind.is_socket());
            if is_ours {
                _ = fs::remove_file(entry.path());
            }
        }
        _ = fs::remove_dir(&self.0);
    }
}

fn is_socket_name(name: &str) -> bool {
    let rank = name.strip_prefix("rank-").and_then(|rest| rest.strip_suffix(".sock"));
    name == RENDEZVOUS || rank.is_some_and(|rank| rank.parse::<u16>().is_ok())
}
