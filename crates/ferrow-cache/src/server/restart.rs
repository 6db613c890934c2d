//! Taking up what an earlier run left in the spill directory.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::Arc;

use super::budget::Resource;
use super::disk::Directory;
use super::entry::Entry;
use super::service::Service;
use crate::model::usage::Usage;

impl Service {
    /// A cache that cannot be restored is left out, and its files are kept for another try.
    pub(super) fn restore(&self, directory: &Arc<Directory>) -> io::Result<()> {
        let mut catalog = self.catalog.lock();
        catalog.sessions.extend(directory.sessions()?);
        catalog.retirements = directory.retirements()?;
        let (mut keys, mut usage) =
            (BTreeSet::new(), HashMap::<_, _>::from_iter(directory.usage()));
        // A cache whose last use is unknown must not look old enough to prune.
        let mut unknown = Usage::default();
        unknown.touch();
        for generation in directory.generations()?.into_iter().rev() {
            let restored = directory.manifest(generation).and_then(|manifest| match manifest {
                Some(manifest) if keys.insert(manifest.key.clone()) => {
                    let key = manifest.key.clone();
                    let entry = Entry::restore(manifest, &self.budget, directory);
                    entry.map(Some).map_err(|cause| io::Error::other(format!("{key}: {cause}")))
                }
                // It was dropped or never finished, or a later cache has taken its key.
                _ => directory.remove(generation).map(|()| None),
            });
            match restored {
                Ok(None) => {}
                Ok(Some(entry)) => {
                    tracing::info!(cache = %entry.key, rows = entry.info().rows, "restored a cache");
                    entry.status().usage = usage.remove(&generation).unwrap_or(unknown.clone());
                    catalog.insert(&entry);
                }
                Err(cause) => {
                    let files = directory.path.join(format!("ferrow-{generation:016x}.*"));
                    tracing::error!(%cause, ?files, "cannot restore a cache; its files are kept");
                    self.left_out.inherit(Resource::Disk, directory.bytes_of(generation));
                }
            }
        }
        Ok(())
    }
}
