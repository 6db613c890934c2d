//! The contenders in C. They are compiled when they run, so the workspace needs none of them.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::Result;
use tempfile::TempDir;

use super::job::Job;
use super::program;
use crate::{Child, Missing, Sample};

const INSTALL_COMPILER: &str = "apt install build-essential";

#[derive(Clone, Copy)]
pub(crate) struct Peer {
    source: &'static str,
    library: Option<Library>,
    spins: bool,
}

#[derive(Clone, Copy)]
struct Library {
    header: &'static str,
    flag: &'static str,
    package: &'static str,
}

impl Peer {
    /// A peer that sleeps, and needs no library. `source` defines what `c/peer.h` declares.
    pub(crate) const fn new(source: &'static str) -> Self {
        Self { source, library: None, spins: false }
    }

    pub(crate) const fn spinning(self) -> Self {
        Self { spins: true, ..self }
    }

    /// Links it with `flag`. Without `header` it is missing, and needs the Debian `package`.
    pub(crate) const fn linking(
        self,
        flag: &'static str,
        header: &'static str,
        package: &'static str,
    ) -> Self {
        Self { library: Some(Library { header, flag, package }), ..self }
    }

    pub(crate) fn contender(self, job: Job) -> impl FnMut() -> Result<Sample> {
        let mut built = None;
        move || {
            let folder = built.take().map_or_else(|| self.compile(), Ok)?;
            program::turn(&built.insert(folder).path().join("peer"), job, self.spins)
        }
    }

    fn compile(&self) -> Result<TempDir> {
        let folder = TempDir::new()?;
        let sources = [
            ("peer.h", include_str!("c/peer.h")),
            ("segment.h", include_str!("c/segment.h")),
            ("loops.c", include_str!("c/loops.c")),
            ("peer.c", self.source),
        ];
        sources.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text))?;
        let mut compile = Command::new("cc");
        compile.args(["-O3", "-flto", "-o", "peer", "loops.c", "peer.c"]).current_dir(&folder);
        if let Some(Library { header, flag, package }) = self.library {
            let mut probe = Command::new("cc");
            probe.args(["-fsyntax-only", "-include", header, "-xc", "-"]).stderr(Stdio::null());
            Child::program(&mut probe, INSTALL_COMPILER)?.finish().map_err(|_| Missing {
                what: header.into(),
                install: format!("apt install {package}"),
            })?;
            compile.arg(flag);
        }
        Child::program(&mut compile, INSTALL_COMPILER)?.finish()?;
        Ok(folder)
    }
}
