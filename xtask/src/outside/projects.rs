//! The programs of `examples/`, each as a new project that has Ferrow as a git dependency.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use super::Place;

/// What someone who wants only a transport must not get.
const HEAVY: [&str; 3] = ["fabric", "ferrow-cache", "bincode"];

pub(super) fn wire(place: &Place) -> Result<()> {
    let shell = project(place, "wire_alone", &["ferrow-wire", "ferrow-core"])?;
    keeps_out(&shell, &[], &HEAVY)?;
    Ok(cmd!(shell, "cargo run").run()?)
}

pub(super) fn socket(place: &Place) -> Result<()> {
    let shell = project(place, "socket_alone", &["ferrow-socket", "ferrow-core"])?;
    keeps_out(&shell, &[], &HEAVY)?;
    Ok(cmd!(shell, "cargo run").run()?)
}

pub(super) fn transport(place: &Place) -> Result<()> {
    let shell =
        project(place, "own_transport", &["ferrow-core", "ferrow-testkit", "ferrow-cache"])?;
    keeps_out(&shell, &[], &["fabric", "ferrow-socket"])?;
    Ok(cmd!(shell, "cargo run").run()?)
}

pub(super) fn facade(place: &Place) -> Result<()> {
    let shell = project(place, "two_processes", &["ferrow"])?;
    let lines = shell.read_file("src/main.rs")?.lines().count();
    ensure!(lines < 20, "two processes take {lines} lines to exchange a message");
    cmd!(shell, "cargo run").run()?;

    let shell = project(place, "each_feature", &["ferrow"])?;
    let (features, url) = (features_of_facade(&shell)?, &place.url);
    cmd!(shell, "cargo add --git {url} ferrow --no-default-features").run()?;
    let forwarded = features.iter().map(|feature| format!("{feature} = [\"ferrow/{feature}\"]\n"));
    let manifest = shell.read_file("Cargo.toml")? + "\n[features]\n";
    shell.write_file("Cargo.toml", manifest + &forwarded.collect::<String>())?;

    for feature in [None].into_iter().chain(features.iter().map(|it| Some(it.as_str()))) {
        let flag = Vec::from_iter(feature.map(|feature| format!("--features={feature}")));
        let flag = &flag;
        let said = cmd!(shell, "cargo run {flag...}").read()?;
        let expected = feature.unwrap_or("core");
        ensure!(said.lines().last() == Some(expected), "each_feature does not use {expected}");

        let others = ["cache", "fabric", "oob"].into_iter().filter(|other| *other != expected);
        keeps_out(&shell, flag, &others.collect::<Vec<_>>())?;
        println!("{expected} works alone");
    }
    Ok(())
}

/// Makes a project of the program `name`, with `crates` as its dependencies.
fn project(place: &Place, name: &str, crates: &[&str]) -> Result<Shell> {
    let (shell, url) = (place.enter(name)?, &place.url);
    cmd!(shell, "cargo init --vcs none").run()?;
    for dependency in crates {
        cmd!(shell, "cargo add --git {url} {dependency}").run()?;
    }
    let source = place.clone.join("examples/src/bin").join(name);
    if source.is_dir() {
        shell.read_dir(source)?.iter().try_for_each(|file| shell.copy_file(file, "src"))?;
    } else {
        shell.copy_file(source.with_extension("rs"), "src/main.rs")?;
    }
    Ok(shell)
}

/// Fails if the project builds a crate whose name contains one of `unwanted`.
fn keeps_out(shell: &Shell, flags: &[String], unwanted: &[&str]) -> Result<()> {
    let tree = cmd!(shell, "cargo tree --prefix none {flags...}").read()?;
    let names: Vec<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    ensure!(names.contains(&"ferrow-core"), "cannot read this tree:\n{tree}");
    let found = names.iter().find(|name| unwanted.iter().any(|part| name.contains(part)));
    ensure!(found.is_none(), "the project depends on {}", found.unwrap_or(&""));
    Ok(())
}

fn features_of_facade(shell: &Shell) -> Result<Vec<String>> {
    let metadata = cmd!(shell, "cargo metadata --format-version 1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let features =
        packages.find(|it| it["name"] == "ferrow").and_then(|it| it["features"].as_object());
    let features = features.context("the project does not depend on the facade")?;
    Ok(features.keys().filter(|name| *name != "default").cloned().collect())
}
