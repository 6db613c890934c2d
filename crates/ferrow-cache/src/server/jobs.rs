//! The jobs that change where a whole cache stands.

use std::sync::Arc;

use super::answer::Answer;
use super::entry::Entry;
use super::handle::Handle;
use super::service::Service;
use super::workers::{Done, Job};
use crate::protocol::{Refusal, Reply};

pub(super) fn describe(entry: &Entry) -> Result<Reply, Refusal> {
    entry.check().map(|()| Reply::Cache(entry.info().into()))
}

/// Discards caches that have left the catalog, and has `save` make durable what else has changed.
pub(super) fn drop_caches(
    entries: Vec<Arc<Entry>>,
    save: fn(&Service) -> Result<(), Refusal>,
) -> Answer {
    Answer::later(move |worker| {
        entries.iter().for_each(|entry| tracing::info!(cache = %entry.key, "dropped a cache"));
        let outcomes: Vec<_> = entries.iter().map(|entry| worker.service.discard(entry)).collect();
        save(&worker.service)?;
        outcomes.into_iter().collect::<Result<(), _>>()?;
        let caches = entries.iter().filter(|entry| !entry.key.is_companion()).count() as u64;
        Ok(Reply::Dropped { caches })
    })
}

/// Takes an unfinished load out of the catalog, and returns the job that discards it.
pub(super) fn abandon(service: &Service, entry: Arc<Entry>) -> Job {
    tracing::info!(cache = %entry.key, "a load is over, unfinished");
    service.catalog.lock().remove(&entry, Refusal::Dropped);
    Box::new(move |worker| {
        _ = worker.service.discard(&entry);
        Done::default()
    })
}

/// Makes a load readable, or else removes it. A share is told how many rows the pool's load had.
pub(super) fn finish(handle: Arc<Handle>, pool_rows: u64) -> Answer {
    Answer::later(move |worker| {
        let entry = &handle.entry;
        let finished = entry.with_store(|store| match *handle.long_row.lock() {
            Some(_) => Err(Refusal::invalid("the load ends inside a row")),
            None => store.finish(pool_rows),
        });
        finished.inspect_err(|refusal| worker.service.fail_load(entry, refusal))?;
        tracing::info!(cache = %entry.key, rows = entry.info().rows, "loaded a cache");
        describe(entry)
    })
}

/// Brings a restored cache back to memory, a step at a time.
pub(super) fn warm(entry: Arc<Entry>) -> Job {
    Box::new(move |worker| {
        let has_more = entry.with_store(|store| Ok(store.warm(&mut worker.workspace))) == Ok(true);
        Done { sequel: has_more.then(|| warm(entry)), ..Done::default() }
    })
}
