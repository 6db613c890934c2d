//! Runs the fuzz targets under cargo-fuzz, one after another.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

const PACKAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/ferrow-trials/fuzz");

#[derive(clap::Args)]
pub(crate) struct Fuzz {
    /// The targets to run [default: all]
    targets: Vec<String>,
    /// How long each runs
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = 1..86_400)]
    seconds: i64,
    /// Only lint the targets, which needs no cargo-fuzz
    #[arg(long, conflicts_with_all = ["targets", "seconds"])]
    check: bool,
}

impl Fuzz {
    pub(crate) fn run(self) -> Result<()> {
        if self.check {
            let mut clippy = crate::cargo();
            clippy.current_dir(PACKAGE).env("RUSTFLAGS", "--cfg fuzzing");
            let status =
                clippy.args(["clippy", "--no-default-features", "--", "-Dwarnings"]).status()?;
            ensure!(status.success(), "the fuzz targets do not compile cleanly");
            return Ok(());
        }
        let mut known = Vec::new();
        for file in fs::read_dir(Path::new(PACKAGE).join("src/bin"))? {
            known.extend(file?.path().file_stem().map(|it| it.to_string_lossy().into_owned()));
        }
        known.sort();
        for target in &self.targets {
            ensure!(known.contains(target), "{target:?} is none of {}", known.join(", "));
        }
        let is_installed = crate::cargo().args(["fuzz", "--version"]).output()?.status.success();
        ensure!(is_installed, "cargo-fuzz is missing: run `cargo install cargo-fuzz`");

        for target in if self.targets.is_empty() { &known } else { &self.targets } {
            let status = crate::cargo()
                // Stable Rust has no sanitizers.
                .args(["fuzz", "run", "--sanitizer=none", "--codegen-units=16"])
                .args(["--fuzz-dir", PACKAGE, target, "--"])
                .args(["-rss_limit_mb=512", "-max_len=4096", "-print_final_stats=1"])
                .arg(format!("-max_total_time={}", self.seconds))
                .status()?;
            ensure!(status.success(), "the target {target} failed");
        }
        Ok(())
    }
}
