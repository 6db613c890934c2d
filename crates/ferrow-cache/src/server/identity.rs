//! An identity that outlives restarts, for a server without a spill directory.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use twox_hash::XxHash3_64;

use crate::protocol::encode;

/// Tells `directory` from any other, without leaving a file in it. Machines may share a name, or
/// start from one image with the directory in it, and hardly do both.
pub(super) fn of(directory: &Path) -> io::Result<u64> {
    let (metadata, host) = (directory.metadata()?, nix::unistd::gethostname()?);
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok(XxHash3_64::oneshot(&encode(&(host.as_bytes(), metadata.ino(), born))))
}
