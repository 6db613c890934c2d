//! The workspace as Cargo resolves it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

#[derive(Default)]
pub(crate) struct Workspace {
    pub(crate) members: Vec<String>,
    /// The names of the members that go to a registry.
    pub(crate) published: Vec<String>,
    pub(crate) target_directory: PathBuf,
    /// Members and everything they use, by Cargo's id.
    pub(crate) crates: BTreeMap<String, Crate>,
}

#[derive(Default)]
pub(crate) struct Crate {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) license: Option<String>,
    pub(crate) manifest_path: PathBuf,
    /// The ids of its dependencies, with every feature on, except those for development.
    pub(crate) uses: Vec<String>,
    /// The path and text of a member's library root and of each of its programs' roots.
    pub(crate) roots: Vec<(PathBuf, String)>,
}

impl Workspace {
    pub(crate) fn read() -> Result<Self> {
        let arguments = ["metadata", "--format-version=1", "--all-features"];
        let output = crate::cargo().args(arguments).stderr(Stdio::inherit()).output()?;
        ensure!(output.status.success(), "`cargo metadata` failed");
        let metadata: Metadata = serde_json::from_slice(&output.stdout)?;

        let Metadata { workspace_members: members, target_directory, .. } = metadata;
        let mut workspace = Self { members, target_directory, ..Self::default() };
        for Package { id, name, version, license, manifest_path, publish, targets } in
            metadata.packages
        {
            let is_member = workspace.members.contains(&id);
            workspace.published.extend((is_member && publish.is_none()).then(|| name.clone()));
            let mut roots = Vec::new();
            for target in targets.into_iter().filter(|target| is_member && target.is_product()) {
                let path = target.src_path;
                let text = fs::read_to_string(&path).context(format!("cannot read {path:?}"))?;
                roots.push((path, text));
            }
            workspace.crates.insert(
                id,
                Crate { name, version, license, manifest_path, uses: Vec::new(), roots },
            );
        }
        for node in metadata.resolve.nodes {
            let edges = node.deps.into_iter().filter(Edge::is_product);
            workspace.crates.entry(node.id).or_default().uses = edges.map(|it| it.pkg).collect();
        }
        Ok(workspace)
    }

    /// The shortest chain of dependencies from the crate `id` to one of the `names`.
    pub(crate) fn chain_to(&self, id: &str, names: &[&str]) -> Option<String> {
        let mut seen = BTreeSet::new();
        let mut queue = VecDeque::from([(&self.crates[id], self.crates[id].name.clone())]);
        while let Some((last, chain)) = queue.pop_front() {
            if names.contains(&last.name.as_str()) {
                return Some(chain);
            }
            for next in last.uses.iter().filter(|id| seen.insert(*id)).map(|id| &self.crates[id]) {
                queue.push_back((next, format!("{chain} -> {}", next.name)));
            }
        }
        None
    }
}

#[derive(Deserialize)]
struct Metadata {
    workspace_members: Vec<String>,
    target_directory: PathBuf,
    packages: Vec<Package>,
    resolve: Resolve,
}

#[derive(Deserialize)]
struct Package {
    id: String,
    name: String,
    version: String,
    license: Option<String>,
    manifest_path: PathBuf,
    /// The registries that it may go to. None means any.
    publish: Option<Vec<String>>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
    src_path: PathBuf,
}

impl Target {
    fn is_product(&self) -> bool {
        !self
            .kind
            .iter()
            .any(|kind| matches!(&**kind, "test" | "bench" | "example" | "custom-build"))
    }
}

#[derive(Deserialize)]
struct Resolve {
    nodes: Vec<Node>,
}

#[derive(Deserialize)]
struct Node {
    id: String,
    deps: Vec<Edge>,
}

#[derive(Deserialize)]
struct Edge {
    pkg: String,
    dep_kinds: Vec<EdgeKind>,
}

impl Edge {
    fn is_product(&self) -> bool {
        self.dep_kinds.iter().any(|it| it.kind.as_deref() != Some("dev"))
    }
}

#[derive(Deserialize)]
struct EdgeKind {
    kind: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_are_followed_except_those_for_development() {
        let workspace = Workspace::read().unwrap();
        let (id, os) = workspace.crates.iter().find(|(_, it)| it.name == "ferrow-os").unwrap();
        assert_eq!(workspace.chain_to(id, &["libc"]).unwrap(), "ferrow-os -> nix -> libc");
        assert_eq!(workspace.chain_to(id, &["tempfile"]), None);
        assert!(os.roots[0].0.ends_with("src/lib.rs"));
    }
}
