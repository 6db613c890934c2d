//! Where a job's sockets are, and how a process finds them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use ferrow_core::Address;

use super::{Error, JobId};

pub(crate) const DIRECTORY_VARIABLE: &str = "FERROW_JOB_DIR";
pub(crate) const RANK_VARIABLE: &str = "FERROW_RANK";
const DAEMON_SOCKET: &str = "daemon.sock";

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
    pub fn socket_of(&self, rank: u32) -> PathBuf {
        self.0.join(format!("rank-{rank}.sock"))
    }

    pub(crate) fn daemon_address(&self) -> Address {
        Address::unix(self.0.join(DAEMON_SOCKET))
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

    /// [Removes](Self::remove) the sessions under `root` whose daemons have died, of the jobs whose
    /// names start with `prefix`. That must pick only this machine's, since a live socket of
    /// another that shares the directory looks dead from here.
    pub fn remove_dead(root: &Path, prefix: &str) {
        let start = format!("job-{prefix}");
        let entries = fs::read_dir(root).into_iter().flatten().flatten();
        for entry in entries.filter(|it| it.file_name().to_string_lossy().starts_with(&start)) {
            let session = Self(entry.path());
            // A listener holds this lock until its socket answers.
            if let Ok(directory) = File::open(&session.0)
                && directory.try_lock().is_ok()
            {
                // A socket address holds only 107 bytes.
                let short = format!("/proc/self/fd/{}/{DAEMON_SOCKET}", directory.as_raw_fd());
                let call = UnixStream::connect(short);
                if call.is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused) {
                    session.remove();
                }
                _ = directory.unlock();
            }
        }
    }
}

fn is_socket_name(name: &str) -> bool {
    let rank = name.strip_prefix("rank-").and_then(|rest| rest.strip_suffix(".sock"));
    name == DAEMON_SOCKET || rank.is_some_and(|rank| rank.parse::<u16>().is_ok())
}
