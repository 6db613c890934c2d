//! The `ferrow` program, installed from a git URL.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use super::Place;

/// Prints what bash would offer for the last of its arguments.
const COMPLETE: &str = r#"
    source <("$1" completions bash)
    function=$(complete -p ferrow | sed 's/.* -F \([^ ]*\).*/\1/')
    COMP_WORDS=(ferrow "${@:2}") COMP_CWORD=$(($# - 1))
    "$function" ferrow "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
    echo "${COMPREPLY[*]}"
"#;

const UNIT: &str = "ferrow-cache.service";

pub(super) fn demo(place: &Place) -> Result<()> {
    let (shell, program) = install(place, "git-install")?;
    Ok(cmd!(shell, "{program} demo").run()?)
}

pub(super) fn completions(place: &Place) -> Result<()> {
    let (shell, program) = install(place, "completions")?;
    for (typed, expected) in [
        ("dem", "demo"),
        ("cache lo", "load"),
        ("cache serve --spill", "--spill-dir"),
        ("cache serve --log-format j", "json"),
    ] {
        let words = typed.split(' ');
        let offered = cmd!(shell, "bash --norc -c {COMPLETE} bash {program} {words...}").read()?;
        ensure!(offered == expected, "for `ferrow {typed}` bash offers {offered:?}");
    }
    Ok(())
}

/// Runs what the unit would, as this user and within one directory.
pub(super) fn service(place: &Place) -> Result<()> {
    let (shell, program) = install(place, "service")?;
    let here = shell.current_dir().display().to_string();
    let unit = shell
        .read_file(place.clone.join("examples").join(UNIT))?
        .replace("/usr/local/bin/ferrow", &program.to_string_lossy())
        .replace("/run/ferrow", &format!("{here}/sockets"))
        .replace("/var/cache/ferrow", &format!("{here}/spill"))
        .replace("--group ferrow", &format!("--group {}", cmd!(shell, "id -g").read()?));
    shell.write_file(UNIT, &unit)?;
    // It only warns of a setting that it does not know.
    let warnings = cmd!(shell, "systemd-analyze verify ./{UNIT}").read_stderr()?;
    ensure!(!warnings.contains(UNIT), "systemd finds fault with the unit: {warnings}");

    shell.write_file("rows/a", "first,")?;
    shell.write_file("rows/b", "second")?;
    let server = Service::start(&shell, &unit)?;
    cmd!(shell, "{program} cache load rows rows").run()?;
    server.stop(&shell)?;

    let server = Service::start(&shell, &unit)?;
    let rows = cmd!(shell, "{program} cache cat rows").read()?;
    ensure!(rows == "first,second", "after a restart the rows are {rows:?}");
    server.stop(&shell)
}

/// A shell in an empty directory, and the program installed there.
fn install(place: &Place, name: &str) -> Result<(Shell, PathBuf)> {
    let (shell, url) = (place.enter(name)?, &place.url);
    let target = place.target_of_this_commit(&shell)?;
    cmd!(shell, "cargo install --debug --root installed --git {url} ferrow-cli")
        .env("CARGO_TARGET_DIR", target)
        .run()?;
    let program = shell.current_dir().join("installed/bin/ferrow");
    Ok((shell, program))
}

struct Service(Child);

impl Service {
    /// Returns once it is ready.
    fn start(shell: &Shell, unit: &str) -> Result<Self> {
        let setting = |key| unit.lines().find_map(|line| line.strip_prefix(key)).context(key);
        let (environment, line) = (setting("Environment=")?, setting("ExecStart=")?);
        let words = line.split(' ').map(|word| word.replace("%%", "%"));
        let mut command =
            Command::from(cmd!(shell, "env --ignore-environment {environment} {words...}"));
        let mut service = Self(command.stderr(Stdio::piped()).spawn()?);
        for line in BufReader::new(service.0.stderr.as_mut().expect("it is piped")).lines() {
            let line = line?;
            eprintln!("{line}");
            if line.starts_with("ready") {
                return Ok(service);
            }
        }
        bail!("the unit's command ended before it was ready")
    }

    /// As systemd does it.
    fn stop(mut self, shell: &Shell) -> Result<()> {
        let pid = self.0.id().to_string();
        cmd!(shell, "sh -c 'kill -TERM $0' {pid}").run()?;
        let status = self.0.wait()?;
        ensure!(status.success(), "on SIGTERM the server ended with {status}");
        Ok(())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
