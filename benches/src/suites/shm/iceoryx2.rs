//! iceoryx2 as a contender. Its package is outside the workspace, and is built when it first runs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::suites::messaging::job::Job;
use crate::suites::messaging::program;
use crate::{Missing, Sample};

pub(super) fn contender(job: Job) -> impl FnMut() -> Result<Sample> {
    let mut built = None;
    move || {
        let path = built.take().map_or_else(build, Ok)?;
        program::turn(built.insert(path), job, true)
    }
}

fn build() -> Result<PathBuf> {
    let benches = Path::new(env!("CARGO_MANIFEST_DIR"));
    let target = benches.with_file_name("target").join("iceoryx2");
    let program = target.join("release/iceoryx2-peer");
    if !program.exists() {
        eprintln!("building iceoryx2, which takes a minute or two");
    }
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "--locked", "--quiet", "--manifest-path"]);
    cargo.arg(benches.join("iceoryx2/Cargo.toml")).arg("--target-dir").arg(target);
    let cause = match ferrow_os::die_with_parent(&mut cargo).output() {
        Ok(output) if output.status.success() => return Ok(program),
        Ok(output) => {
            let log = String::from_utf8_lossy(&output.stderr);
            log.lines().find(|line| line.starts_with("error")).unwrap_or("its build failed").into()
        }
        Err(error) => format!("cannot run cargo: {error}"),
    };
    let install = "cargo build --manifest-path benches/iceoryx2/Cargo.toml";
    Err(Missing { what: format!("iceoryx2 ({cause})"), install: install.into() }.into())
}
