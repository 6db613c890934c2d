//! The packages that would go to a registry.

use std::fmt::Write;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use super::Place;
use crate::workspace::Workspace;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) fn check(place: &Place) -> Result<()> {
    let (shell, names) = (place.enter("packages")?, Workspace::read()?.published);
    let (manifest, chosen) =
        (place.clone.join("Cargo.toml"), names.iter().flat_map(|it| ["-p", it]));
    // Cargo's own verification would take an earlier run's build of the same version for this one.
    cmd!(shell, "cargo package --locked --no-verify --manifest-path {manifest} {chosen...}")
        .args(["--target-dir", "archives"])
        .run()?;

    // A workspace in which the packages stand in for the registry.
    let mut workspace = String::from("[workspace]\nresolver = \"3\"\nmembers = [\"ferrow*\"]\n\n");
    workspace += "[patch.crates-io]\n";
    for name in &names {
        let folder = format!("{name}-{VERSION}");
        cmd!(shell, "tar --extract --touch --file archives/package/{folder}.crate")
            .quiet()
            .run()?;
        is_complete(&shell, place, &folder)?;
        writeln!(workspace, "{name} = {{ path = \"{folder}\" }}")?;
    }
    shell.write_file("Cargo.toml", workspace)?;

    // Alone, a crate cannot lean on a feature that only another turns on.
    for name in &names {
        cmd!(shell, "cargo check --package {name}").run()?;
    }
    cmd!(shell, "cargo test --workspace --doc").run()?;
    cmd!(shell, "cargo install --debug --root installed --path ferrow-cli-{VERSION}").run()?;
    let program = shell.current_dir().join("installed/bin/ferrow");
    Ok(cmd!(shell, "{program} demo").run()?)
}

fn is_complete(shell: &Shell, place: &Place, folder: &str) -> Result<()> {
    for file in ["LICENSE", "README.md"] {
        let is_same = shell.read_file(format!("{folder}/{file}"))?
            == shell.read_file(place.clone.join(file))?;
        ensure!(is_same, "{folder} has another {file} than the repository");
    }
    let manifest = shell.read_file(format!("{folder}/Cargo.toml"))?;
    for key in ["description", "license", "readme", "rust-version", "keywords", "categories"] {
        ensure!(manifest.contains(&format!("\n{key} = ")), "{folder} states no {key}");
    }
    Ok(())
}
