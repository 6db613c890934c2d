//! The contenders in C. They are compiled when they run, so the workspace needs none of them.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::Result;
use tempfile::TempDir;

use super::job::Job;
use crate::{Child, Missing, Sample};

const INSTALL_COMPILER: &str = "apt install build-essential";

#[derive(Clone, Copy)]
pub(super) struct Peer {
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
    pub(super) const SLEEPING_SOCKET: Self =
        Self { source: include_str!("c/bare.c"), library: None, spins: false };
    pub(super) const SPINNING_SOCKET: Self = Self { spins: true, ..Self::SLEEPING_SOCKET };
    pub(super) const ZEROMQ: Self = Self {
        source: include_str!("c/zeromq.c"),
        library: Some(Library { header: "zmq.h", flag: "-lzmq", package: "libzmq3-dev" }),
        spins: false,
    };
    pub(super) const NNG: Self = Self {
        source: include_str!("c/nng.c"),
        library: Some(Library { header: "nng/nng.h", flag: "-lnng", package: "libnng-dev" }),
        spins: false,
    };

    pub(super) fn contender(self, job: Job) -> impl FnMut() -> Result<Sample> {
        let mut built = None;
        move || {
            let folder = built.take().map_or_else(|| self.compile(), Ok)?;
            let program = built.insert(folder).path().join("peer");
            let start = |more: &[String]| {
                let mut command = Command::new(&program);
                command.arg(job.test.name()).arg(job.size.to_string());
                command.arg(if self.spins { "spin" } else { "sleep" }).args(more);
                Child::program(&mut command, INSTALL_COMPILER)
            };
            let mut listener = start(&[])?;
            let connector = start(&[listener.line()?, job.duration.as_secs_f64().to_string()])?;
            Ok(job.sample(connector.result()?, self.spins))
        }
    }

    fn compile(&self) -> Result<TempDir> {
        let folder = TempDir::new()?;
        let sources = [
            ("peer.h", include_str!("c/peer.h")),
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
