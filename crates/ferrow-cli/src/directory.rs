//! Where local sockets live.

use std::env;
use std::path::{self, PathBuf};

use anyhow::{Context, Result};

use crate::failure::Help;

/// `FERROW_DIR` or its default, made if need be. No other user can put a socket there.
pub(crate) fn private() -> Result<PathBuf> {
    // Not `XDG_RUNTIME_DIR` or `TMPDIR`: a login, a cron job and a batch job each see another.
    let default = || PathBuf::from(format!("/tmp/ferrow-{}", nix::unistd::geteuid()));
    let directory = env::var_os("FERROW_DIR").filter(|it| !it.is_empty());
    let directory = path::absolute(directory.map_or_else(default, PathBuf::from))?;
    ferrow_os::ensure_private_directory(&directory)
        .with_context(|| format!("cannot keep sockets in {directory:?}"))
        .help("set FERROW_DIR to a directory of your own")?;
    Ok(directory)
}
