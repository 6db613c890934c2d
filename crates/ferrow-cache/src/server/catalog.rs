//! The server's sessions, and their caches by key and by generation.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use super::budget::Resource;
use super::entry::Entry;
use super::retirements::Retirements;
use crate::model::key::{check_session, companion_session};
use crate::protocol::{self, Encode, LIST_BYTES, Refusal, Scope};
use crate::{DEFAULT_SESSION, Key, SessionInfo};

const MAX_SESSIONS: usize = 4096;
/// How many caches or fingerprints an error names.
const EXAMPLES: usize = 3;

pub(super) struct Catalog {
    pub(super) sessions: BTreeSet<String>,
    /// Every key here has a fingerprint.
    by_key: BTreeMap<Key, Arc<Entry>>,
    by_generation: HashMap<u64, Arc<Entry>>,
    /// Caches that have been removed, and that a restart might still find on disk.
    pub(super) tombstones: HashMap<u64, Arc<Entry>>,
    pub(super) retirements: Retirements,
    last_generation: u64,
}

impl Catalog {
    pub(super) fn new() -> Self {
        let sessions = BTreeSet::from([DEFAULT_SESSION.into()]);
        Self {
            sessions,
            by_key: BTreeMap::new(),
            by_generation: HashMap::new(),
            tombstones: HashMap::new(),
            retirements: Retirements::default(),
            last_generation: 0,
        }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.by_key.values()
    }

    /// The caches that users see, which companions are not among.
    pub(super) fn visible(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.entries().filter(|entry| !entry.key.is_companion())
    }

    /// The caches after `key`. They are companions if it is a companion's, and otherwise none is.
    pub(super) fn list(&self, key: Option<&Key>) -> impl Iterator<Item = &Arc<Entry>> + use<'_> {
        let wants_companions = key.is_some_and(Key::is_companion);
        self.after(key).filter(move |entry| entry.key.is_companion() == wants_companions)
    }

    /// One that no earlier run has used, and that no pool takes for dropped.
    pub(super) fn next_generation(&self, key: &Key) -> u64 {
        protocol::generation_now().max(self.last_generation.max(self.retirements.of_key(key)) + 1)
    }

    /// Returns the caches in `scope` up to a pool's generation, to be discarded.
    pub(super) fn retire(&mut self, scope: Scope, through: u64) -> Vec<Arc<Entry>> {
        self.retirements.record(scope, through);
        let is_meant = |entry: &&Arc<Entry>| {
            Scope::around(&entry.key).contains(&scope) && entry.pool_generation() <= through
        };
        let all = self.entries().chain(self.tombstones.values());
        let doomed: Vec<_> = all.filter(is_meant).cloned().collect();
        doomed.iter().for_each(|entry| self.remove(entry, Refusal::Dropped));
        doomed
    }

    pub(super) fn get(&self, key: &Key) -> Option<&Arc<Entry>> {
        self.by_key.get(key)
    }

    /// Says whether the session is new.
    pub(super) fn create_session(&mut self, name: String) -> Result<bool, Refusal> {
        check_session(&name)?;
        if self.sessions.len() >= MAX_SESSIONS && !self.sessions.contains(&name) {
            return Err(Refusal::Failed(format!("it holds its limit of {MAX_SESSIONS} sessions")));
        }
        Ok(self.sessions.insert(name))
    }

    /// Returns its caches, to be discarded. The default session is only emptied.
    pub(super) fn remove_session(&mut self, name: &str) -> Result<Vec<Arc<Entry>>, Refusal> {
        let mut doomed = self.tombstones_of(|key| key.owner().session() == name);
        if doomed.is_empty() {
            self.check_session(name)?;
        }
        if name != DEFAULT_SESSION {
            self.sessions.remove(name);
        }
        let companions = companion_session(name);
        let entries: Vec<_> =
            self.in_session(name).chain(self.in_session(&companions)).cloned().collect();
        entries.iter().for_each(|entry| self.remove(entry, Refusal::Dropped));
        doomed.extend(entries);
        Ok(doomed)
    }

    /// Returns the cache, its companion, and any earlier ones of their keys whose files remain, to
    /// be discarded.
    pub(super) fn remove_key(&mut self, key: &Key) -> Result<Vec<Arc<Entry>>, Refusal> {
        let is_meant = |it: &Key| {
            (it.session(), it.name()) == (key.session(), key.name())
                && (key.fingerprint.is_none() || it == key)
        };
        let mut doomed = self.tombstones_of(|it| is_meant(it) || is_meant(&it.owner()));
        match self.find(key).map(|entry| entry.key.clone()) {
            Ok(key) => doomed.extend(self.remove_with_companion(&key)),
            Err(Refusal::NoSuchCache) => doomed.extend(self.remove_with_companion(key)),
            Err(refusal) => return Err(refusal),
        }
        if doomed.is_empty() { Err(Refusal::NoSuchCache) } else { Ok(doomed) }
    }

    /// Returns whichever of the two exist, to be discarded. The owner comes first, so that a crash
    /// between the two never leaves it without its companion.
    pub(super) fn remove_with_companion(&mut self, key: &Key) -> Vec<Arc<Entry>> {
        let remove = |key: &Key| {
            self.get(key).cloned().inspect(|entry| self.remove(entry, Refusal::Dropped))
        };
        [key, &key.companion()].into_iter().filter_map(remove).collect()
    }

    /// Returns the cache and its companion, to be discarded, if it can be recomputed and nobody
    /// has used it after `last_used_micros`.
    pub(super) fn prune(&mut self, generation: u64, last_used_micros: u64) -> Vec<Arc<Entry>> {
        let entry = self.by_generation.get(&generation).filter(|entry| {
            let info = entry.info();
            info.is_prunable()
                && info.usage.last_used_micros <= last_used_micros
                && self.is_unused(entry)
        });
        entry.cloned().map_or_else(Vec::new, |entry| self.remove_with_companion(&entry.key))
    }

    /// Its key must be free.
    pub(super) fn insert(&mut self, entry: &Arc<Entry>) {
        self.last_generation = self.last_generation.max(entry.generation);
        if !entry.key.is_companion() {
            self.sessions.insert(entry.key.session().into());
        }
        self.by_generation.insert(entry.generation, entry.clone());
        self.by_key.insert(entry.key.clone(), entry.clone());
    }

    /// From now on every request about `entry` gets `refusal`. It is still to be discarded.
    pub(super) fn remove(&mut self, entry: &Entry, refusal: Refusal) {
        if let Some(entry) = self.by_generation.remove(&entry.generation) {
            self.by_key.remove(&entry.key);
            entry.status().end = Some(refusal);
            if entry.spills() {
                self.tombstones.insert(entry.generation, entry);
            }
        }
    }

    pub(super) fn find(&self, key: &Key) -> Result<&Arc<Entry>, Refusal> {
        key.check()?;
        if !key.is_companion() {
            self.check_session(key.session())?;
        }
        if key.fingerprint.is_some() {
            return self.by_key.get(key).ok_or(Refusal::NoSuchCache);
        }
        let is_namesake =
            |it: &&Arc<Entry>| (it.key.session(), it.key.name()) == (key.session(), key.name());
        match self.after(Some(key)).take_while(is_namesake).take(EXAMPLES).collect::<Vec<_>>()[..] {
            [] => Err(Refusal::NoSuchCache),
            [only] => Ok(only),
            ref several => Err(Refusal::Ambiguous(
                several.iter().map(|it| it.key.fingerprint().into()).collect(),
            )),
        }
    }

    pub(super) fn generation(&self, generation: u64) -> Result<&Arc<Entry>, Refusal> {
        self.by_generation.get(&generation).ok_or(Refusal::Dropped)
    }

    fn after(&self, key: Option<&Key>) -> impl Iterator<Item = &Arc<Entry>> + use<'_> {
        let start = key.map_or(Bound::Unbounded, Bound::Excluded);
        self.by_key.range::<Key, _>((start, Bound::Unbounded)).map(|(_, entry)| entry)
    }

    pub(super) fn sessions_after(&self, after: &str) -> impl Iterator<Item = SessionInfo> {
        let later = self.sessions.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        later.map(|name| SessionInfo {
            name: name.clone(),
            caches: self.in_session(name).count() as u64,
        })
    }

    /// The caches that may be dropped to make room.
    pub(super) fn expendable(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.entries().filter(|entry| {
            entry.options.recomputable && !entry.state().assigns_ids() && self.is_unused(entry)
        })
    }

    /// Whether nobody has the cache or its companion open. A companion is used by its owner too.
    fn is_unused(&self, entry: &Entry) -> bool {
        let is_closed = |entry: &Entry| entry.status().handles == 0;
        is_closed(entry)
            && match entry.key.is_companion() {
                true => self.get(&entry.key.owner()).is_none(),
                false => self.get(&entry.key.companion()).is_none_or(|it| is_closed(it)),
            }
    }

    /// The few caches that hold most of `resource`, with their bytes.
    pub(super) fn largest(&self, resource: Resource) -> Vec<(Key, u64)> {
        let mut all: Vec<_> = self.visible().map(|entry| (entry.held(resource), entry)).collect();
        all.sort_by_key(|(held, _)| std::cmp::Reverse(*held));
        let largest = all.into_iter().take(EXAMPLES).filter(|(held, _)| *held > 0);
        largest.map(|(held, entry)| (entry.key.clone(), held)).collect()
    }

    fn tombstones_of(&self, is_meant: impl Fn(&Key) -> bool) -> Vec<Arc<Entry>> {
        self.tombstones.values().filter(|entry| is_meant(&entry.key)).cloned().collect()
    }

    fn in_session(&self, name: &str) -> impl Iterator<Item = &Arc<Entry>> {
        let start = Key::new("").in_session(name);
        self.after(Some(&start)).take_while(move |entry| entry.key.session() == name)
    }

    fn check_session(&self, name: &str) -> Result<(), Refusal> {
        check_session(name)?;
        if self.sessions.contains(name) { Ok(()) } else { Err(Refusal::NoSuchSession(name.into())) }
    }
}

/// As many of `items` as one reply holds.
pub(super) fn page<T: Encode>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut bytes = 0;
    let has_room = |item: &T| {
        let before = bytes;
        bytes += protocol::encode(item).len();
        before < LIST_BYTES
    };
    items.take_while(has_room).collect()
}
