//! Finds import cycles between a crate's folders.
//!
//! A folder is compared with its siblings, which are the other modules of its parent. Files beside
//! each other may use each other, and a module may use what its parent defines.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, UseTree};

/// The names that lead from the crate's root to an item.
type Route = Vec<String>;

/// One line for each cycle in the crate whose root file is `root`.
pub(crate) fn cycles(root: &Path) -> Result<Vec<String>> {
    let mut imports = Imports::default();
    imports.read(root, &[])?;
    Ok(imports.cycles().iter().map(|cycle| format!("{}: {cycle}", root.display())).collect())
}

#[derive(Default)]
struct Imports {
    /// Each module that has a file, and whether it has a folder.
    modules: BTreeMap<Route, bool>,
    /// Each module with something that it names.
    mentions: Vec<(Route, Route)>,
    /// What each name that a `use` makes stands for.
    aliases: BTreeMap<Route, Route>,
}

impl Imports {
    fn read(&mut self, path: &Path, module: &[String]) -> Result<()> {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
        for child in self.add(module, path.ends_with("mod.rs"), &text)? {
            let file = path.with_file_name(&child).with_extension("rs");
            let file = if file.exists() { file } else { file.with_extension("").join("mod.rs") };
            self.read(&file, &[module, &[child]].concat())?;
        }
        Ok(())
    }

    /// Returns the modules that `text` declares.
    fn add(&mut self, module: &[String], is_folder: bool, text: &str) -> Result<Vec<String>> {
        self.modules.insert(module.to_vec(), is_folder);
        let mut file = SourceFile { imports: self, module, children: Vec::new() };
        file.visit_file(&syn::parse_file(text)?);
        Ok(file.children)
    }

    /// Where `route` leads, through any re-exports.
    fn resolve(&self, mut route: Route) -> Route {
        for _ in 0..self.modules.len() {
            let alias = (1..=route.len()).find_map(|n| Some((n, self.aliases.get(&route[..n])?)));
            let Some((length, target)) = alias else { break };
            route = [target, &route[length..]].concat();
        }
        route
    }

    fn cycles(&self) -> Vec<String> {
        let mut graph = DiGraphMap::<&Route, &Route>::new();
        for (user, used) in &self.mentions {
            let used = self.resolve(used.clone());
            let shared = user.iter().zip(&used).take_while(|(a, b)| a == b).count();
            let sibling =
                |route: &Route| Some(self.modules.get_key_value(route.get(..=shared)?)?.0);
            if let Some((from, to)) = sibling(user).zip(sibling(&used)) {
                graph.add_edge(from, to, user);
            }
        }
        let describe = |cycle: Vec<&Route>| {
            let edges =
                graph.all_edges().filter(|(a, b, _)| cycle.contains(a) && cycle.contains(b));
            let edges = edges.map(|(_, to, by)| format!("{} uses {}", by.join("/"), to.join("/")));
            edges.collect::<Vec<_>>().join(", ")
        };
        let has_folder = |cycle: &Vec<&Route>| cycle.iter().any(|&module| self.modules[module]);
        tarjan_scc(&graph)
            .into_iter()
            .filter(|it| it.len() > 1 && has_folder(it))
            .map(describe)
            .collect()
    }
}

struct SourceFile<'a> {
    imports: &'a mut Imports,
    module: &'a [String],
    children: Vec<String>,
}

impl SourceFile<'_> {
    /// Records `names`, as this file writes them, and returns them as they are from the root.
    fn mention(&mut self, names: &[String]) -> Route {
        let mut route = self.module.to_vec();
        for name in names {
            match name.as_str() {
                "crate" => route.clear(),
                "super" => _ = route.pop(),
                "self" => {}
                _ => route.push(name.clone()),
            }
        }
        self.imports.mentions.push((self.module.to_vec(), route.clone()));
        route
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let then = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (name, alias) = match tree {
            UseTree::Path(path) => return self.import(&then(&path.ident), &path.tree),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.import(prefix, it));
            }
            UseTree::Glob(_) => return drop(self.mention(prefix)),
            UseTree::Name(it) => (&it.ident, &it.ident),
            UseTree::Rename(it) => (&it.ident, &it.rename),
        };
        let (alias, target) =
            ([self.module, &[alias.to_string()]].concat(), self.mention(&then(name)));
        if !target.starts_with(&alias) {
            self.imports.aliases.insert(alias, target);
        }
    }
}

impl Visit<'_> for SourceFile<'_> {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        // Tests and fuzzers may use anything.
        let is_conditional = |attribute: &Attribute| attribute.path().is_ident("cfg");
        if item.content.is_none() && !item.attrs.iter().any(is_conditional) {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.import(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mention(&path.segments.iter().map(|it| it.ident.to_string()).collect::<Route>());
        visit::visit_path(self, path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name that ends in a slash is a folder's.
    fn cycles_of(files: &[(&str, &str)]) -> Vec<String> {
        let mut imports = Imports::default();
        for (name, text) in files {
            let module: Route = name.split_terminator('/').map(String::from).collect();
            imports.add(&module, name.ends_with('/'), text).unwrap();
        }
        imports.cycles()
    }

    #[test]
    fn a_cycle_is_found_however_the_way_back_is_written() {
        for back in [
            "use crate::server::Peer;",
            "use super::super::{server::{self, Peer}};",
            "fn peer() -> crate::server::Peer {}",
            "use crate::Server;",
        ] {
            let found = cycles_of(&[
                ("", "pub use server::Peer as Server;"),
                ("server/", "use crate::store::Log;"),
                ("store/", ""),
                ("store/log", back),
            ]);
            assert_eq!(found, ["server uses store, store/log uses server"], "{back}");
        }
    }

    #[test]
    fn files_may_use_each_other_and_tests_may_use_anything() {
        let found = cycles_of(&[
            ("server/", "use crate::store::Log;"),
            ("store/", "#[cfg(test)] mod tests { use crate::server::Peer; }"),
            ("store/log", "use super::{Store, index::Index};"),
            ("store/index", "use super::log::Log;"),
        ]);
        assert!(found.is_empty(), "{found:?}");
    }
}
