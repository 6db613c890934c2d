//! The `ferrow` program, installed from a git URL.

use std::path::PathBuf;

use anyhow::{Result, ensure};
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
