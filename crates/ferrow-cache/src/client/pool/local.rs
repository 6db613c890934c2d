//! Where the local server is.

use std::os::unix::fs::MetadataExt;
use std::path::{self, PathBuf};
use std::{fs, io};

use ferrow_core::Address;
use nix::unistd::geteuid;

use crate::model::{Directory, Error, Result};

/// The directory of the local server's socket: `FERROW_DIR`, or else `/tmp/ferrow-UID`. It is
/// made if it is missing.
///
/// # Errors
/// [`Error::Io`] when it is another user's, or others can write to it.
pub fn local_directory() -> Result<PathBuf> {
    let path = ferrow_os::local_directory();
    let checked = path::absolute(&path)
        .and_then(|path| ferrow_os::ensure_private_directory(&path).map(|()| path));
    checked.map_err(|cause| Error::directory(Directory::Socket, &path, cause))
}

/// Where the local server listens: `cache.sock` in `FERROW_DIR`, or else in `/tmp/ferrow-UID`. The
/// directory is made if it is missing.
///
/// `FERROW_DIR` may also name the directory of a server that another user shares. The transport
/// then decides whether to trust it.
///
/// # Errors
/// [`Error::Io`] when any other directory is another user's, or others can write to it.
pub fn local_address() -> Result<Address> {
    let named = ferrow_os::local_directory();
    let is_shared = |cause: &io::Error| {
        cause.kind() == io::ErrorKind::PermissionDenied
            && named != ferrow_os::default_directory()
            && fs::metadata(&named).is_ok_and(|it| it.uid() != geteuid().as_raw())
    };
    let directory = match local_directory() {
        Err(Error::Io { source, .. }) if is_shared(&source) => named,
        own => own?,
    };
    Ok(Address::unix(directory.join("cache.sock")))
}
