//! The Python package against NumPy, LMDB, Redis, MindSpore's cache, FFCV, SPDL and DALI.
//!
//! The contenders are the scripts beside this file, which `harness.py` connects to a [`Child`].

mod batches;
mod dataloader;
mod loader;
mod messages;
mod warm_start;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use serde::Serialize;

use crate::{Child, Effort, Metric, Missing, Suite, Work};

pub(super) const SUITE: Suite = Suite { name: "python", works, roles: &[] };

/// What the contenders need and the tests do not.
const PEERS: [&str; 2] = ["pyzmq", "redis[hiredis]"];

const SECONDS: Metric = Metric::new("seconds");

fn works(effort: Effort) -> Vec<Work> {
    [batches::works, dataloader::works, loader::works, messages::works, warm_start::works]
        .into_iter()
        .flat_map(|works| works(effort))
        .collect()
}

/// A script that prepares once, says so, and then measures whenever it is told to.
#[derive(Default)]
struct Kept(Option<Child>);

impl Kept {
    /// The first call starts the script, and later ones keep it.
    fn ask(&mut self, request: &str, start: impl FnOnce() -> Result<Child>) -> Result<f64> {
        let child = match &mut self.0 {
            Some(child) => child,
            none => {
                let child = none.insert(start()?);
                child.hear::<String>().map(|_| child)?
            }
        };
        child.tell(&request)?;
        child.hear()
    }
}

impl Drop for Kept {
    /// Killed, it could not stop its server.
    fn drop(&mut self) {
        _ = self.0.take().map(Child::finish);
    }
}

/// Starts the script `name`, whose first `hear()` returns `settings`.
fn script(name: &str, settings: &impl Serialize) -> Result<Child> {
    script_in(interpreter()?, name, settings)
}

fn script_in(interpreter: &OsString, name: &str, settings: &impl Serialize) -> Result<Child> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/suites/python").join(name);
    let mut child = Child::program(Command::new(interpreter).arg(path), "ci/python.sh")?;
    child.tell(settings).map(|()| child)
}

/// `FERROW_PYTHON`, or else an environment into which this checkout has just been installed.
fn interpreter() -> Result<&'static OsString> {
    static FOUND: OnceLock<Result<OsString, String>> = OnceLock::new();
    installed(&FOUND, "FERROW_PYTHON", "python.sh", &PEERS)
}

/// The interpreter that `variable` names, or else the one that `script` in `ci/` installs.
fn installed(
    found: &'static OnceLock<Result<OsString, String>>,
    variable: &str,
    script: &str,
    arguments: &[&str],
) -> Result<&'static OsString> {
    let install = || {
        let mut command =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../ci").join(script));
        let output = command.args(arguments).stderr(Stdio::inherit()).output();
        let output =
            output.ok().filter(|it| it.status.success()).ok_or(format!("ci/{script} failed"))?;
        Ok(format!("{}/bin/python", String::from_utf8_lossy(&output.stdout).trim_end()).into())
    };
    let found = found.get_or_init(|| env::var_os(variable).map_or_else(install, Ok));
    found.as_ref().map_err(|cause| anyhow!("there is no Python to run it with: {cause}"))
}

/// Fails with [`Missing`] unless `interpreter` has `module`.
fn require(interpreter: &OsString, module: &str, install: &str) -> Result<()> {
    let probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))";
    let found = Child::program(Command::new(interpreter).args(["-c", probe, module]), install)?;
    found.finish().map_err(|_| Missing { what: module.into(), install: install.into() })?;
    Ok(())
}
