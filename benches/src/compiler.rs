//! Contenders in C are compiled when they run, so the workspace needs none of their libraries.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::Result;
use tempfile::TempDir;

use crate::{Child, Missing};

pub(crate) const INSTALL_COMPILER: &str = "apt install build-essential";

/// Linked with `flag`. Without `header` it is missing, and needs the Debian `package`.
#[derive(Clone, Copy)]
pub(crate) struct Library {
    pub(crate) header: &'static str,
    pub(crate) flag: &'static str,
    pub(crate) package: &'static str,
}

/// Builds `sources`, each a name and a text, into a program called `peer` in a new folder.
pub(crate) fn compile(sources: &[(&str, &str)], library: Option<Library>) -> Result<TempDir> {
    let folder = TempDir::new()?;
    sources.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
    let mut compile = Command::new("cc");
    compile.args(["-O3", "-flto", "-o", "peer"]).current_dir(&folder);
    compile.args(sources.iter().map(|(name, _)| name).filter(|name| name.ends_with(".c")));
    if let Some(Library { header, flag, package }) = library {
        let mut probe = Command::new("cc");
        probe.args(["-fsyntax-only", "-include", header, "-xc", "-"]).stderr(Stdio::null());
        Child::program(&mut probe, INSTALL_COMPILER)?.finish().map_err(|_| Missing {
            what: header.into(),
            install: format!("apt install {package}"),
        })?;
        compile.args([flag, "-lm"]);
    }
    Child::program(&mut compile, INSTALL_COMPILER)?.finish()?;
    Ok(folder)
}
