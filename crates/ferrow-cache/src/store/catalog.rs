//! The server's sessions, and their caches by key and by generation.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use super::User;
use super::budget::Resource;
use super::entry::Entry;
use super::tombstones::Tombstones;
use crate::model::{CacheState, DEFAULT_SESSION, Key, SessionInfo};
use crate::model::{check_session, companion_session};
use crate::protocol::{self, Refusal, Scope};

const MAX_SESSIONS: usize = 4096;
/// How many caches or fingerprints an error names.
const EXAMPLES: usize = 3;

#[derive(Default)]
pub(crate) struct Catalog {
    pub(super) sessions: BTreeSet<String>,
    /// Every key here has a fingerprint.
    by_key: BTreeMap<Key, Arc<Entry>>,
    by_generation: HashMap<u64, Arc<Entry>>,
    /// Caches that have been removed, and that a restart might still find on disk.
    pub(super) undeleted: HashMap<u64, Arc<Entry>>,
    pub(crate) tombstones: Tombstones,
    last_generation: u64,
}

impl Catalog {
    pub(crate) fn new() -> Self {
        Self { sessions: BTreeSet::from([DEFAULT_SESSION.into()]), ..Self::default() }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.by_key.values()
    }

    /// The caches that users see, which companions are not among.
    pub(crate) fn visible(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.entries().filter(|entry| !entry.key.is_companion())
    }

    /// The caches after `key`. They are companions if it is a companion's, and otherwise none is.
    pub(crate) fn list(&self, key: Option<&Key>) -> impl Iterator<Item = &Arc<Entry>> + use<'_> {
        let wants_companions = key.is_some_and(Key::is_companion);
        self.after(key).filter(move |entry| entry.key.is_companion() == wants_companions)
    }

    /// One that no earlier run has used, and that no pool takes for dropped.
    pub(crate) fn next_generation(&self, key: &Key) -> u64 {
        protocol::generation_now().max(self.last_generation.max(self.tombstones.of_key(key)) + 1)
    }

    /// Returns the caches in `scope` up to a pool's generation, to be discarded.
    pub(crate) fn remove_scope(&mut self, scope: Scope, through: u64) -> Vec<Arc<Entry>> {
        self.tombstones.record(scope, through);
        let matches = |entry: &&Arc<Entry>| {
            Scope::around(&entry.key).contains(&scope) && entry.pool_generation() <= through
        };
        let all = self.entries().chain(self.undeleted.values());
        let removed: Vec<_> = all.filter(matches).cloned().collect();
        removed.iter().for_each(|entry| self.remove(entry, Refusal::Dropped));
        removed
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Arc<Entry>> {
        self.by_key.get(key)
    }

    /// Says whether the session is new.
    pub(crate) fn create_session(&mut self, name: String) -> Result<bool, Refusal> {
        check_session(&name)?;
        if self.sessions.len() >= MAX_SESSIONS && !self.sessions.contains(&name) {
            return Err(Refusal::Failed(format!("it holds its limit of {MAX_SESSIONS} sessions")));
        }
        Ok(self.sessions.insert(name))
    }

    /// Returns its caches, to be discarded. The default session is only emptied.
    pub(crate) fn remove_session(
        &mut self,
        name: &str,
        by: User,
    ) -> Result<Vec<Arc<Entry>>, Refusal> {
        let mut removed = self.undeleted_of(|key| key.owner().session() == name);
        if removed.is_empty() {
            self.check_session(name)?;
        }
        let companions = companion_session(name);
        let entries: Vec<_> =
            self.in_session(name).chain(self.in_session(&companions)).cloned().collect();
        entries.iter().try_for_each(|entry| by.check_may_change(entry))?;
        if name != DEFAULT_SESSION {
            self.sessions.remove(name);
        }
        entries.iter().for_each(|entry| self.remove(entry, Refusal::Dropped));
        removed.extend(entries);
        Ok(removed)
    }

    /// Returns the cache, its companion, and any earlier ones of their keys whose files remain, to
    /// be discarded.
    pub(crate) fn remove_key(&mut self, key: &Key, by: User) -> Result<Vec<Arc<Entry>>, Refusal> {
        let matches = |it: &Key| {
            (it.session(), it.name()) == (key.session(), key.name())
                && (key.fingerprint.is_none() || it == key)
        };
        let mut removed = self.undeleted_of(|it| matches(it) || matches(&it.owner()));
        let key = match self.find(key) {
            Err(Refusal::NoSuchCache) => key.clone(),
            found => found?.key.clone(),
        };
        self.check_may_remove(&key, by)?;
        removed.extend(self.remove_with_companion(&key));
        if removed.is_empty() { Err(Refusal::NoSuchCache) } else { Ok(removed) }
    }

    fn check_may_remove(&self, key: &Key, by: User) -> Result<(), Refusal> {
        let entry = self.get(key).or_else(|| self.get(&key.companion()));
        entry.map_or(Ok(()), |entry| by.check_may_change(entry))
    }

    /// Returns whichever of the two exist, to be discarded. The owner comes first, so that a crash
    /// between the two never leaves it without its companion.
    pub(crate) fn remove_with_companion(&mut self, key: &Key) -> Vec<Arc<Entry>> {
        let remove = |key: &Key| {
            self.get(key).cloned().inspect(|entry| self.remove(entry, Refusal::Dropped))
        };
        [key, &key.companion()].into_iter().filter_map(remove).collect()
    }

    /// Returns the cache and its companion, to be discarded, if it can be recomputed and nobody
    /// has used it after `last_used_micros`.
    pub(crate) fn prune(
        &mut self,
        generation: u64,
        last_used_micros: u64,
        by: User,
    ) -> Vec<Arc<Entry>> {
        let entry = self.by_generation.get(&generation).filter(|entry| {
            let info = entry.info();
            info.is_prunable()
                && by.check_may_change(entry).is_ok()
                && info.usage.last_used_micros <= last_used_micros
                && self.is_unused(entry)
        });
        entry.cloned().map_or_else(Vec::new, |entry| self.remove_with_companion(&entry.key))
    }

    /// Its key must be free.
    pub(crate) fn insert(&mut self, entry: &Arc<Entry>) {
        self.last_generation = self.last_generation.max(entry.generation);
        if !entry.key.is_companion() {
            self.sessions.insert(entry.key.session().into());
        }
        self.by_generation.insert(entry.generation, entry.clone());
        self.by_key.insert(entry.key.clone(), entry.clone());
    }

    /// From now on every request about `entry` gets `refusal`. It is still to be discarded.
    pub(crate) fn remove(&mut self, entry: &Entry, refusal: Refusal) {
        if let Some(entry) = self.by_generation.remove(&entry.generation) {
            self.by_key.remove(&entry.key);
            entry.status().end = Some(refusal);
            if entry.spills() {
                self.undeleted.insert(entry.generation, entry);
            }
        }
    }

    pub(crate) fn find(&self, key: &Key) -> Result<&Arc<Entry>, Refusal> {
        key.check()?;
        if !key.is_companion() {
            self.check_session(key.session())?;
        }
        if key.fingerprint.is_some() {
            return self.by_key.get(key).ok_or(Refusal::NoSuchCache);
        }
        let has_name =
            |it: &&Arc<Entry>| (it.key.session(), it.key.name()) == (key.session(), key.name());
        match self.after(Some(key)).take_while(has_name).take(EXAMPLES).collect::<Vec<_>>()[..] {
            [] => Err(Refusal::NoSuchCache),
            [only] => Ok(only),
            ref several => Err(Refusal::Ambiguous(
                several.iter().map(|it| it.key.fingerprint().into()).collect(),
            )),
        }
    }

    pub(crate) fn generation(&self, generation: u64) -> Result<&Arc<Entry>, Refusal> {
        self.by_generation.get(&generation).ok_or(Refusal::Dropped)
    }

    fn after(&self, key: Option<&Key>) -> impl Iterator<Item = &Arc<Entry>> + use<'_> {
        let start = key.map_or(Bound::Unbounded, Bound::Excluded);
        self.by_key.range::<Key, _>((start, Bound::Unbounded)).map(|(_, entry)| entry)
    }

    pub(crate) fn sessions_after(&self, after: &str) -> impl Iterator<Item = SessionInfo> {
        let later = self.sessions.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        later.map(|name| SessionInfo {
            name: name.clone(),
            caches: self.in_session(name).count() as u64,
        })
    }

    /// The caches that may be evicted to make room.
    pub(crate) fn evictable(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.entries().filter(|entry| {
            entry.options.recomputable
                && entry.state() != CacheState::Loading
                && self.is_unused(entry)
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
    pub(crate) fn largest(&self, resource: Resource) -> Vec<(Key, u64)> {
        let mut all: Vec<_> = self.visible().map(|entry| (entry.held(resource), entry)).collect();
        all.sort_by_key(|(held, _)| std::cmp::Reverse(*held));
        let largest = all.into_iter().take(EXAMPLES).filter(|(held, _)| *held > 0);
        largest.map(|(held, entry)| (entry.key.clone(), held)).collect()
    }

    fn undeleted_of(&self, matches: impl Fn(&Key) -> bool) -> Vec<Arc<Entry>> {
        self.undeleted.values().filter(|entry| matches(&entry.key)).cloned().collect()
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
