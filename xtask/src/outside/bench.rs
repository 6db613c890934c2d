//! `cargo xtask bench --quick`, on a fresh clone.

use std::collections::BTreeSet;
use std::env;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Deserialize;
use xshell::{Shell, cmd};

use super::Place;

const MOST_TIME: Duration = Duration::from_secs(5 * 60);

/// A peer's program, and the arguments that choose some work that needs it.
const PEERS: [(&str, &[&str]); 3] = [
    ("ucx_perftest", &["socket", "--filter=round trip"]),
    ("fi_pingpong", &["fabric", "--filter=round trip"]),
    ("redis-server", &["cache", "--filter=fill, 784"]),
];

#[derive(Deserialize)]
struct Figures {
    work: Vec<Work>,
}

#[derive(Deserialize)]
struct Work {
    missing: Vec<String>,
}

pub(super) fn check(place: &Place) -> Result<()> {
    let shell = place.enter("bench")?;
    let here = shell.current_dir();
    shell.change_dir(&place.clone);

    // The suites would build the last two themselves, when they first need them.
    let start = Instant::now();
    cmd!(shell, "cargo xtask bench --help").ignore_stdout().run()?;
    cmd!(shell, "cargo build --release --locked --manifest-path benches/peers/Cargo.toml")
        .args(["--target-dir", "target/peers"])
        .run()?;
    cmd!(shell, "ci/python.sh").ignore_stdout().run()?;
    println!("the build took {} s", start.elapsed().as_secs());

    let (start, json) = (Instant::now(), here.join("figures.json"));
    cmd!(shell, "cargo xtask bench --quick --json {json}").run()?;
    let taken = start.elapsed();
    println!("the quick benchmarks took {} s", taken.as_secs());
    advice(&shell.read_file(&json)?)?.iter().for_each(|line| println!("not run: {line}"));

    // This machine may have every peer, so some are hidden from it.
    hide_peers(&shell, &here.join("bin"))?;
    for (program, work) in PEERS {
        cmd!(shell, "cargo xtask bench {work...} --quick --rounds 1 --json {json}").run()?;
        let is_named = advice(&shell.read_file(&json)?)?.iter().any(|line| line.contains(program));
        ensure!(is_named, "{program} was hidden, and is not reported as missing");
    }
    ensure!(taken <= MOST_TIME, "they took {taken:.0?}, and may take {MOST_TIME:?}");
    Ok(())
}

/// What `json` says of each missing peer, which must include how to install it.
fn advice(json: &str) -> Result<BTreeSet<String>> {
    let figures: Figures = serde_json::from_str(json)?;
    let lines: BTreeSet<_> = figures.work.into_iter().flat_map(|work| work.missing).collect();
    for line in &lines {
        let command = line.split_once("install it with `").map_or("`", |(_, command)| command);
        ensure!(!command.starts_with('`'), "this does not say how to install the peer: {line}");
    }
    Ok(lines)
}

/// Makes `folder` the whole path, with a link to every program but the peers'.
fn hide_peers(shell: &Shell, folder: &Path) -> Result<()> {
    shell.create_dir(folder)?;
    let mut seen = BTreeSet::from(PEERS.map(|(program, _)| program.into()));
    let path = shell.var_os("PATH").unwrap_or_default();
    for program in env::split_paths(&path).flat_map(|it| it.read_dir()).flatten().flatten() {
        if seen.insert(program.file_name()) {
            symlink(program.path(), folder.join(program.file_name()))?;
        }
    }
    shell.set_var("PATH", folder);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_peer_must_come_with_its_command() {
        let figures = |line| format!(r#"{{"work": [{{"missing": ["{line}"]}}]}}"#);
        assert_eq!(advice(&figures("x is missing; install it with `get x`")).unwrap().len(), 1);
        assert!(advice(&figures("x is missing; install it with ``")).is_err());
        assert!(advice(&figures("x is missing")).is_err());
    }
}
