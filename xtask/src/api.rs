//! The listings in `api/`: what each published crate promises. And the header, which is C's listing.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use xshell::cmd;

use crate::toolchain;
use crate::workspace::Workspace;

/// The listings come from this Rust, whatever the machine has: each release may change rustdoc's
/// JSON, and the traits that it shows. Raise it together with `public-api`.
const RUST: &str = "1.95";

/// Marker traits that stable Rust cannot name, so that no program can depend on them.
const UNSTABLE_TRAITS: [&str; 3] = ["Freeze", "StructuralPartialEq", "UnsafeUnpin"];

#[derive(clap::Args)]
pub(crate) struct Api {
    /// Write the listings afresh, after a deliberate change
    #[arg(long)]
    write: bool,
}

impl Api {
    pub(crate) fn run(self) -> Result<()> {
        let (shell, workspace) = (crate::shell()?, Workspace::read()?);
        let mut target = workspace.target_directory;
        if !toolchain::is_current(&shell, RUST)? {
            target = toolchain::switch(&shell, &target, "api-rust", RUST, &[])?;
        }
        // The selection of ci/test.sh's `cargo doc`, whose checked dependencies this reuses.
        cmd!(shell, "cargo doc --quiet --locked --workspace --lib --all-features --no-deps")
            .env("RUSTDOC", shell.current_dir().join("xtask/rustdoc-json.sh"))
            .env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json --cap-lints=allow")
            .quiet()
            .run()?;

        let header = c_header(&shell.current_dir().join("crates/ferrow-c"))?;
        let mut listings = vec![("crates/ferrow-c/include/ferrow.h".to_owned(), header)];
        for name in &workspace.published {
            let json = target.join(format!("doc/{}.json", name.replace('-', "_")));
            listings.push((format!("api/{name}.txt"), listing(&json)?));
        }
        let mut differences = String::new();
        for (path, actual) in listings {
            if self.write {
                shell.write_file(path, actual)?;
            } else {
                differences +=
                    &compare(&path, &shell.read_file(&path).unwrap_or_default(), &actual);
            }
        }
        ensure!(
            differences.is_empty(),
            "the public API has changed:\n{differences}\
             help: if that is meant, run `cargo xtask api --write` and commit the listings"
        );
        println!("{} crates match their listings in api/", workspace.published.len());
        Ok(())
    }
}

/// One line an item.
fn listing(json: &Path) -> Result<String> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build();
    let api = api.with_context(|| format!("cannot read {json:?}"))?;
    let is_stable = |line: &String| {
        !UNSTABLE_TRAITS.iter().any(|name| line.contains(&format!("core::marker::{name} for ")))
    };
    Ok(api.items().map(|item| format!("{item}\n")).filter(is_stable).collect())
}

fn c_header(krate: &Path) -> Result<String> {
    let config = cbindgen::Config::from_file(krate.join("cbindgen.toml")).map_err(Error::msg)?;
    let builder = cbindgen::Builder::new().with_config(config).with_src(krate.join("src/lib.rs"));
    let mut header = Vec::new();
    builder.generate()?.write(&mut header);
    Ok(String::from_utf8(header)?)
}

/// The lines that went and those that came, under the file's name. Empty if it is up to date.
fn compare(path: &str, listed: &str, actual: &str) -> String {
    if listed == actual {
        return String::new();
    }
    let [listed, actual] = [listed, actual].map(|text| text.lines().collect::<BTreeSet<_>>());
    let gone = listed.difference(&actual).map(|line| format!("  - {line}\n"));
    let new = actual.difference(&listed).map(|line| format!("  + {line}\n"));
    format!("{path}\n{}", gone.chain(new).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_is_reported_with_the_lines_that_went_and_came() {
        let listed = "pub fn a()\npub fn b(u32)\n";
        assert_eq!(compare("x.txt", listed, listed), "");
        assert_eq!(
            compare("x.txt", listed, "pub fn a()\npub fn b(u64)\n"),
            "x.txt\n  - pub fn b(u32)\n  + pub fn b(u64)\n"
        );
        assert_eq!(compare("x.txt", listed, "pub fn b(u32)\npub fn a()\n"), "x.txt\n");
    }
}
