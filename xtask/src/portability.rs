//! The libraries and programs compile with the oldest supported Rust, and for aarch64.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::toolchain;
use crate::workspace::Workspace;

pub(crate) const OLDEST_RUST: &str = env!("CARGO_PKG_RUST_VERSION");
pub(crate) const AARCH64: &str = "aarch64-unknown-linux-gnu";
const AARCH64_COMPILER: &str = "aarch64-conda-linux-gnu-gcc";

pub(crate) fn check_with_oldest_rust() -> Result<()> {
    let shell = with_oldest_rust()?;
    cmd!(shell, "cargo check --locked --workspace --all-features").run()?;
    println!("the workspace compiles with {}", cmd!(shell, "rustc --version").read()?);
    Ok(())
}

/// A whole build, since a check would look at neither assembly nor symbols.
pub(crate) fn build_for_aarch64() -> Result<()> {
    let shell = with_oldest_rust()?;
    cmd!(
        shell,
        "cargo build --locked --workspace --exclude xtask --all-features --target {AARCH64}"
    )
    .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", AARCH64_COMPILER)
    .env("CC_aarch64_unknown_linux_gnu", AARCH64_COMPILER)
    .run()?;
    println!("the workspace builds for {AARCH64}");
    Ok(())
}

/// One toolchain serves both checks, which saves a download.
fn with_oldest_rust() -> Result<Shell> {
    let (shell, target) = (crate::shell()?, Workspace::read()?.target_directory);
    let cross = [&format!("rust-std-{AARCH64}={OLDEST_RUST}"), "gcc_impl_linux-aarch64"];
    toolchain::switch(&shell, &target, "oldest-rust", OLDEST_RUST, &cross)?;
    Ok(shell)
}
