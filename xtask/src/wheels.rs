//! The files that would go to PyPI. Nothing is published.
//!
//! Zig links against an old glibc for either processor, so this needs no container.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::portability::{AARCH64, OLDEST_RUST};
use crate::workspace::Workspace;
use crate::{notices, toolchain};

/// As for PyTorch's own wheels.
const PLATFORM: &str = "manylinux_2_28";
const X86_64: &str = "x86_64-unknown-linux-gnu";
const NOTICES: &str = "LICENSE-THIRD-PARTY.txt";
/// The stable ABI does not cover such a build, so it gets wheels of its own.
const FREE_THREADED: &str = "python3.14t";
/// The oldest and the newest Python, and the free-threaded one, each with a NumPy.
const TESTED: [(&str, &str); 4] = [
    ("python=3.10", "numpy==1.23.*"),
    ("python=3.10", "numpy==1.26.*"),
    ("python=3.15", "numpy>=2"),
    ("python-freethreading=3.14", "numpy>=2"),
];
/// The tests that need nothing but NumPy.
const TESTS: [&str; 3] = ["jobs", "loaded_rows", "wheel"];

#[derive(clap::Args)]
pub(crate) struct Wheels {
    /// Test the wheels that are in dist/ already
    #[arg(long)]
    no_build: bool,
}

impl Wheels {
    pub(crate) fn run(self) -> Result<()> {
        let dist = crate::shell()?.current_dir().join("dist");
        if !self.no_build {
            build(&dist)?;
        }
        TESTED.into_iter().try_for_each(|(python, numpy)| {
            test(&dist, python, numpy).with_context(|| format!("with {python} and {numpy}"))
        })
    }
}

fn build(dist: &Path) -> Result<()> {
    let (shell, target) = (crate::shell()?, Workspace::read()?.target_directory);
    cmd!(shell, "ci/install.sh --build cmake=cmake nasm=nasm bzip2=bzip2").run()?;
    let notices = notices::of_python_package(&shell)?;
    let extras = [&format!("rust-std-{AARCH64}={OLDEST_RUST}"), "python=3.12"];
    let tools = toolchain::switch(&shell, &target, "wheels", OLDEST_RUST, &extras)?.join("tools");
    cmd!(shell, "python -m venv {tools}").run()?;
    cmd!(shell, "{tools}/bin/pip install --quiet maturin[zig] twine").run()?;
    shell.set_var("PATH", format!("{}/bin:{}", tools.display(), shell.var("PATH")?));

    shell.remove_path(dist)?;
    shell.write_file(NOTICES, notices)?;
    let built = cmd!(shell, "maturin sdist --out {dist}").run().and_then(|()| {
        let kinds =
            [X86_64, AARCH64].map(|it| ["python3.12", FREE_THREADED].map(|python| (it, python)));
        kinds.into_iter().flatten().try_for_each(|(target, python)| {
            cmd!(shell, "maturin build --quiet --locked --release --strip --zig --out {dist}")
                .args(["--compatibility", PLATFORM, "--target", target, "--interpreter", python])
                .run()
        })
    });
    shell.remove_path(NOTICES)?;
    built?;
    let files = shell.read_dir(dist)?;
    Ok(cmd!(shell, "twine check --strict {files...}").run()?)
}

/// Lets pip choose the wheel, in a new environment outside the checkout.
fn test(dist: &Path, python: &str, numpy: &str) -> Result<()> {
    let (checkout, shell) = (crate::shell()?, Shell::new()?);
    let name = python.replace('=', "-");
    let base = PathBuf::from(cmd!(checkout, "ci/conda.sh {name} {python} pip").read()?);
    let place = shell.create_temp_dir()?;
    shell.change_dir(place.path());
    cmd!(shell, "{base}/bin/python -m venv environment").run()?;
    let bin = place.path().join("environment/bin");
    cmd!(shell, "{bin}/pip install --quiet --only-binary :all: pytest pillow {numpy}").run()?;
    cmd!(
        shell,
        "{bin}/pip install --quiet --only-binary :all: --no-index --find-links {dist} ferrow"
    )
    .run()?;
    let folder = checkout.current_dir().join("crates/ferrow-python/tests");
    let tests = TESTS.map(|it| folder.join(format!("test_{it}.py")));
    cmd!(shell, "{bin}/pytest --quiet -p no:cacheprovider {tests...}")
        .env("FROM_DIST", "1")
        .run()?;
    Ok(())
}
