//! The contenders in Rust. Their packages are in `benches/peers`, and are built when they first run.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::Result;

use super::job::Job;
use super::program;
use crate::{Missing, Sample};

pub(crate) struct Package {
    library: &'static str,
    /// The program, or why there is none.
    built: OnceLock<Result<PathBuf, String>>,
}

impl Package {
    /// The package is called `library` with `-peer` behind it.
    pub(crate) const fn new(library: &'static str) -> Self {
        Self { library, built: OnceLock::new() }
    }

    /// Runs it on both sides, with `settings` in its environment.
    pub(crate) fn turn(
        &self,
        settings: &[(&str, String)],
        job: Job,
        spins: bool,
    ) -> Result<Sample> {
        program::turn_with(self.program()?, settings, job, spins)
    }

    pub(crate) fn program(&self) -> Result<&Path> {
        self.built.get_or_init(|| self.build()).as_deref().map_err(|cause| {
            let install = "cargo build --manifest-path benches/peers/Cargo.toml".into();
            Missing { what: format!("{} ({cause})", self.library), install }.into()
        })
    }

    fn build(&self) -> Result<PathBuf, String> {
        let benches = Path::new(env!("CARGO_MANIFEST_DIR"));
        let target = benches.with_file_name("target").join("peers");
        let program = target.join(format!("release/{}-peer", self.library));
        if !program.exists() {
            eprintln!(
                "building iceoryx2, rustls, tonic and Zenoh, which can take ten minutes or more"
            );
        }
        // Built one by one, they would compile their common dependencies with other features.
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--release", "--locked", "--quiet", "--manifest-path"]);
        cargo.arg(benches.join("peers/Cargo.toml")).arg("--target-dir").arg(target);
        let output = ferrow_os::die_with_parent(&mut cargo).output();
        let output = output.map_err(|error| format!("cannot run cargo: {error}"))?;
        if output.status.success() {
            return Ok(program);
        }
        let log = String::from_utf8_lossy(&output.stderr);
        Err(log.lines().find(|line| line.starts_with("error")).unwrap_or("its build failed").into())
    }
}
