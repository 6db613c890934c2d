//! Where the checks work.

use std::env;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::toolchain;

pub(super) struct Place {
    /// The same on every run, since Cargo would rebuild whatever moved.
    home: PathBuf,
    /// A fresh clone of the last commit.
    pub(super) clone: PathBuf,
    /// The clone's URL.
    pub(super) url: String,
    _lock: File,
}

impl Place {
    pub(super) fn prepare() -> Result<Self> {
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let cache = cache.or(env::home_dir().map(|home| home.join(".cache")));
        let shell = crate::shell()?;
        let home = shell.create_dir(cache.context("HOME is not set")?.join("ferrow/outside"))?;
        let lock = File::create(home.join("lock"))?;
        lock.try_lock().with_context(|| format!("another run is using {home:?}"))?;

        if !cmd!(shell, "git status --porcelain").read()?.is_empty() {
            eprintln!("warning: what is not committed is not checked");
        }
        let clone = home.join("clone");
        shell.remove_path(&clone)?;
        cmd!(shell, "git clone --quiet . {clone}").run()?;
        Ok(Self { url: format!("file://{}", clone.display()), home, clone, _lock: lock })
    }

    /// A shell in an empty directory called `name`, which cannot reach the user's cache server.
    pub(super) fn enter(&self, name: &str) -> Result<Shell> {
        let (shell, directory) = (Shell::new()?, self.home.join(name));
        shell.remove_path(&directory)?;
        shell.change_dir(shell.create_dir(&directory)?);
        shell.set_var("CARGO_TARGET_DIR", self.home.join("target"));
        shell.set_var("CARGO_TERM_QUIET", "true");
        shell.set_var("FERROW_DIR", directory.join("sockets"));
        shell.set_var("FERROW_SERVER", "");
        toolchain::build_cheaply(&shell);
        Ok(shell)
    }

    /// A target directory that no other commit has used. `cargo install --git` takes whatever it
    /// built from an earlier one for fresh.
    pub(super) fn target_of_this_commit(&self, shell: &Shell) -> Result<PathBuf> {
        let (clone, all) = (&self.clone, self.home.join("targets-by-commit"));
        let target = all.join(cmd!(shell, "git -C {clone} rev-parse HEAD").read()?);
        if !target.exists() {
            shell.remove_path(all)?;
        }
        Ok(target)
    }
}
