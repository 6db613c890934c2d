//! The licence notices of the code that is linked into the Python package.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::workspace::Workspace;

/// How the names of such files start. libjpeg-turbo keeps a part of its terms in the last.
const NAMES: [&str; 6] = ["licen", "unlicense", "copying", "copyright", "notice", "readme.ijg"];

/// Lists the crates, and then gives each distinct text once. Bundled C libraries are included.
pub(crate) fn of_python_package(shell: &Shell) -> Result<String> {
    let targets = ["x86_64", "aarch64"].map(|it| format!("--target={it}-unknown-linux-gnu"));
    let tree = cmd!(
        shell,
        "cargo tree --locked -p ferrow-python -e normal,no-proc-macro --prefix none {targets...}"
    );
    let (tree, workspace) = (tree.read()?, Workspace::read()?);
    let linked =
        BTreeSet::from_iter(tree.lines().map(|it| Vec::from_iter(it.split(' ').take(2)).join(" ")));

    let mut notices = String::from(
        "This package contains Rust's standard library (MIT OR Apache-2.0), and these crates:\n\n",
    );
    let mut texts = BTreeMap::<String, BTreeSet<String>>::new();
    for (id, package) in &workspace.crates {
        let name = format!("{} v{}", package.name, package.version);
        if linked.contains(&name) && !workspace.members.contains(id) {
            let license = package.license.as_ref().context(format!("{name} states no licence"))?;
            writeln!(notices, "  {name}: {license}")?;
            let folder = package.manifest_path.parent().context("a manifest is in a folder")?;
            visit(folder, &mut |text| _ = texts.entry(text).or_default().insert(name.clone()))?;
        }
    }
    notices += "\nThis software is based in part on the work of the Independent JPEG Group.\n";
    for (text, names) in texts {
        let (rule, names) = ("=".repeat(80), Vec::from_iter(names).join(", "));
        write!(notices, "\n{rule}\n{names}\n{rule}\n\n{text}\n")?;
    }
    Ok(notices)
}

fn visit(folder: &Path, each: &mut impl FnMut(String)) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if entry.file_type()?.is_dir() {
            visit(&entry.path(), each)?;
        } else if NAMES.iter().any(|it| name.starts_with(it)) && !name.ends_with(".rs") {
            each(String::from_utf8_lossy(&fs::read(entry.path())?).trim().into());
        }
    }
    Ok(())
}
