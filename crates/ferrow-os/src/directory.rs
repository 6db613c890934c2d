use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use nix::unistd::geteuid;

/// Where local sockets are to live: `FERROW_DIR`, or else the [`default_directory`].
pub fn local_directory() -> PathBuf {
    env::var_os("FERROW_DIR").filter(|it| !it.is_empty()).map_or_else(default_directory, Into::into)
}

/// `/tmp/ferrow-UID`. Not `XDG_RUNTIME_DIR` or `TMPDIR`: a login, a cron job and a batch job each
/// see another.
pub fn default_directory() -> PathBuf {
    format!("/tmp/ferrow-{}", geteuid()).into()
}

/// Makes `path` a directory that only this user can enter, or checks that an existing one is
/// this user's and that nobody else can write to it.
///
/// # Errors
/// [`io::ErrorKind::PermissionDenied`], with the reason, when another user could put a socket of
/// their own there.
pub fn ensure_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let refuse = |problem: String| Err(io::Error::new(io::ErrorKind::PermissionDenied, problem));
    let user = geteuid().as_raw();
    let (link, directory) = (fs::symlink_metadata(path)?, fs::metadata(path)?);
    if directory.uid() != user {
        return refuse(format!("it belongs to user {}, not to user {user}", directory.uid()));
    }
    if link.uid() != user && link.uid() != 0 {
        return refuse(format!("it is a link that user {} can change", link.uid()));
    }
    if directory.mode() & 0o022 != 0 {
        return refuse("other users can write to it; choose a directory of your own".into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn a_new_directory_is_private_and_an_open_one_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("a/b");
        ensure_private_directory(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o700);

        fs::set_permissions(&path, fs::Permissions::from_mode(0o777)).unwrap();
        let error = ensure_private_directory(&path).unwrap_err();
        assert!(error.to_string().contains("other users can write"));
    }
}
