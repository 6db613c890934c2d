//! The server's caches, by name and by generation.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use super::budget::Budget;
use super::store::Store;
use crate::protocol::{self, LIST_BYTES, Refusal, Summary};

const MAX_CACHES: usize = 4096;

#[derive(Debug)]
pub(super) struct Entry {
    name: String,
    generation: u64,
    pub(super) ready: bool,
    pub(super) store: Store,
}

impl Entry {
    pub(super) fn summary(&self) -> Summary {
        Summary {
            name: self.name.clone(),
            generation: self.generation,
            ready: self.ready,
            rows: self.store.rows,
            data_bytes: self.store.data_bytes,
            memory_bytes: self.store.charge.bytes(),
            layout: self.store.view.common.as_ref().map(|layout| layout.encoded().to_vec()),
            uniform: self.store.uniform,
        }
    }
}

#[derive(Debug)]
pub(super) struct Catalog {
    pub(super) budget: Arc<Budget>,
    generations: BTreeMap<String, u64>,
    entries: HashMap<u64, Entry>,
    last_generation: u64,
}

impl Catalog {
    pub(super) fn new(budget_bytes: u64) -> Self {
        Self {
            budget: Budget::new(budget_bytes),
            generations: BTreeMap::new(),
            entries: HashMap::new(),
            // Another run of the server must not reuse this one's generations. The range keeps
            // them exact in JSON.
            last_generation: fastrand::u64(..1 << 52),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Adds an empty cache that is not ready.
    pub(super) fn create(&mut self, name: String) -> Result<Summary, Refusal> {
        protocol::check_name(&name)?;
        if self.generations.contains_key(&name) {
            return Err(Refusal::NameTaken);
        }
        if self.len() >= MAX_CACHES {
            return Err(Refusal::Failed(format!("it holds its limit of {MAX_CACHES} caches")));
        }
        let store = Store::new(&self.budget)?;
        self.last_generation += 1;
        let generation = self.last_generation;
        self.generations.insert(name.clone(), generation);
        let entry = Entry { name, generation, ready: false, store };
        Ok(self.entries.entry(generation).or_insert(entry).summary())
    }

    pub(super) fn generation_of(&self, name: &str) -> Result<u64, Refusal> {
        self.generations.get(name).copied().ok_or(Refusal::NoSuchCache)
    }

    pub(super) fn named(&mut self, name: &str) -> Result<&mut Entry, Refusal> {
        self.get(self.generation_of(name)?)
    }

    pub(super) fn get(&mut self, generation: u64) -> Result<&mut Entry, Refusal> {
        self.entries.get_mut(&generation).ok_or(Refusal::Dropped)
    }

    /// The store of a cache that may be read.
    pub(super) fn readable(&mut self, generation: u64) -> Result<&Store, Refusal> {
        let entry = self.get(generation)?;
        if entry.ready { Ok(&entry.store) } else { Err(Refusal::StillLoading) }
    }

    /// As many of the caches whose names follow `after` as one reply holds.
    pub(super) fn list(&self, after: &str) -> Vec<Summary> {
        let later = self.generations.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let mut bytes = 0;
        let has_room = |summary: &Summary| {
            let before = bytes;
            bytes += protocol::encode(summary).len();
            before < LIST_BYTES
        };
        later
            .map(|(_, generation)| self.entries[generation].summary())
            .take_while(has_room)
            .collect()
    }

    pub(super) fn remove(&mut self, generation: u64) {
        if let Some(Entry { name, ready, store, .. }) = self.entries.remove(&generation) {
            tracing::info!(?name, rows = store.rows, whole = ready, "dropped a cache");
            self.generations.remove(&name);
            store.withdraw();
        }
    }
}
