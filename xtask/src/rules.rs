//! Which crate may use which, and where `unsafe` may live. Names go without their `ferrow-`.

use crate::workspace::Workspace;

const EDGES: &[(&str, &[&str])] = &[
    ("core", &[]),
    ("wire", &["core"]),
    ("os", &[]),
    ("shm", &["core", "os"]),
    ("socket", &["core", "wire", "os", "shm"]),
    ("oob", &["core", "wire", "os", "socket", "runtime"]),
    ("job", &["core", "wire", "os", "socket", "oob", "runtime", "pmix"]),
    ("pmix", &["os"]),
    ("libfabric-sys", &["os"]),
    ("fabric", &["core", "wire", "os", "libfabric-sys"]),
    ("runtime", &["core", "os"]),
    ("cache", &["core", "wire", "os", "shm", "runtime"]),
    ("loader", &["core", "os", "cache"]),
    ("ferrow", BELOW_THE_FACADE),
    ("cli", &["ferrow", "os"]),
    ("python", &["ferrow", "cli", "loader", "os"]),
    ("c", &["ferrow", "os"]),
    ("testkit", &["core", "wire", "os", "runtime"]),
];
const BELOW_THE_FACADE: &[&str] = &[
    "core",
    "wire",
    "os",
    "shm",
    "socket",
    "oob",
    "libfabric-sys",
    "fabric",
    "runtime",
    "job",
    "cache",
];

/// Unpublished crates that test and measure the others.
const EXEMPT: &[&str] = &["benches", "examples", "trials", "xtask"];
const MAY_BE_UNSAFE: &[&str] =
    &["os", "shm", "libfabric-sys", "pmix", "fabric", "loader", "python", "c"];
/// bincode is unmaintained, so those who want only a transport must not get it.
const WITHOUT_BINCODE: &[&str] = &["core", "wire", "socket", "fabric"];
const ASYNC_RUNTIMES: &[&str] =
    &["tokio", "async-std", "smol", "async-executor", "glommio", "monoio", "compio"];

/// One line for each way in which `workspace` breaks the rules.
pub(crate) fn breaches(workspace: &Workspace) -> Vec<String> {
    let mut found = Vec::new();
    for id in &workspace.members {
        let member = &workspace.crates[id];
        let (name, role) = (&member.name, short(&member.name));
        if EXEMPT.contains(&role) {
            continue;
        }
        let Some((_, allowed)) = EDGES.iter().find(|(listed, _)| *listed == role) else {
            found.push(format!("{name} has no row in {}", file!()));
            continue;
        };
        for used in member.uses.iter().filter(|id| workspace.members.contains(id)) {
            let used = &workspace.crates[used].name;
            if !allowed.contains(&short(used)) {
                found.push(format!("{name} may not use {used}"));
            }
        }
        if WITHOUT_BINCODE.contains(&role)
            && let Some(chain) = workspace.chain_to(id, &["bincode"])
        {
            found.push(format!("{name} must stay free of bincode: {chain}"));
        }
        if let Some(chain) = workspace.chain_to(id, ASYNC_RUNTIMES) {
            found.push(format!("{name} must stay free of async runtimes: {chain}"));
        }
        for (path, text) in &member.roots {
            if !MAY_BE_UNSAFE.contains(&role) && !forbids_unsafe(text) {
                found.push(format!("{} must open with #![forbid(unsafe_code)]", path.display()));
            }
        }
    }
    found
}

fn short(name: &str) -> &str {
    name.strip_prefix("ferrow-").unwrap_or(name)
}

/// Only above the first item does the attribute cover the whole crate.
fn forbids_unsafe(root: &str) -> bool {
    root.lines()
        .take_while(|line| line.is_empty() || line.starts_with("//") || line.starts_with("#!["))
        .any(|line| line == "#![forbid(unsafe_code)]")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workspace::Crate;

    const SAFE: &str = "//! A crate.\n\n#![forbid(unsafe_code)]\n";

    /// The breaches of crates that each use the next, and all have `root` as their root.
    fn check(chain: &[&str], root: &str) -> Vec<String> {
        let mut workspace = Workspace::default();
        for (place, &name) in chain.iter().enumerate() {
            let uses = chain.get(place + 1).map(|next| next.to_string()).into_iter().collect();
            let roots = vec![("lib.rs".into(), root.into())];
            workspace
                .crates
                .insert(name.into(), Crate { name: name.into(), uses, roots, ..Crate::default() });
            workspace.members.extend(name.starts_with("ferrow").then(|| name.into()));
        }
        breaches(&workspace)
    }

    #[test]
    fn an_edge_outside_the_table_is_a_breach() {
        assert!(check(&["ferrow-benches", "ferrow-cache", "ferrow-core"], SAFE).is_empty());
        for [user, used] in [
            ["ferrow-cache", "ferrow-socket"],
            ["ferrow-cli", "ferrow-cache"],
            ["ferrow-wire", "ferrow-os"],
        ] {
            assert_eq!(check(&[user, used], SAFE), [format!("{user} may not use {used}")]);
        }
    }

    #[test]
    fn a_new_crate_needs_a_row() {
        assert!(check(&["ferrow-extra"], SAFE)[0].contains("ferrow-extra has no row"));
    }

    #[test]
    fn bincode_is_found_however_deep_below_a_transport() {
        assert!(check(&["ferrow-cache", "bincode"], SAFE).is_empty());
        let found = check(&["ferrow-socket", "ferrow-shm", "codec", "bincode"], SAFE);
        assert!(found[0].ends_with("ferrow-socket -> ferrow-shm -> codec -> bincode"), "{found:?}");
    }

    #[test]
    fn an_async_runtime_is_for_benchmarks_only() {
        assert!(check(&["ferrow-benches", "tokio"], SAFE).is_empty());
        assert!(check(&["ferrow-runtime", "channel", "tokio"], SAFE)[0].contains("async runtimes"));
    }

    #[test]
    fn only_the_listed_crates_may_leave_unsafe_allowed() {
        assert!(check(&["ferrow-shm"], "").is_empty());
        for root in ["", "// #![forbid(unsafe_code)]", "mod a {\n#![forbid(unsafe_code)]\n}"] {
            assert!(check(&["ferrow-wire"], root)[0].contains("must open with"));
        }
    }
}
