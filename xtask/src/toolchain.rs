//! Other versions of Rust than the machine's.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// Whether `shell` runs some release of Rust `version`, which is like `1.95`.
pub(crate) fn is_current(shell: &Shell, version: &str) -> Result<bool> {
    Ok(cmd!(shell, "rustc --version").read()?.starts_with(&format!("rustc {version}.")))
}

/// Has `shell` run conda-forge's Rust `version` and its `extras`, in an environment called `name`.
/// Returns the directory under `target` in which it then builds.
pub(crate) fn switch(
    shell: &Shell,
    target: &Path,
    name: &str,
    version: &str,
    extras: &[&str],
) -> Result<PathBuf> {
    let prefix =
        PathBuf::from(cmd!(shell, "ci/conda.sh {name} rust={version} {extras...}").read()?);
    let path = shell.var_os("PATH").unwrap_or_default();
    let path = [prefix.join("bin")].into_iter().chain(env::split_paths(&path));
    shell.set_var("PATH", env::join_paths(path)?);
    shell.set_var("RUSTC", prefix.join("bin/rustc"));
    ensure!(is_current(shell, version)?, "{prefix:?} has no Rust {version}; remove it");

    let target = target.join(name);
    shell.set_var("CARGO_TARGET_DIR", &target);
    build_cheaply(shell);
    Ok(target)
}

/// For builds that nobody will edit or debug.
pub(crate) fn build_cheaply(shell: &Shell) {
    shell.set_var("CARGO_INCREMENTAL", "0");
    shell.set_var("CARGO_PROFILE_DEV_DEBUG", "0");
}
