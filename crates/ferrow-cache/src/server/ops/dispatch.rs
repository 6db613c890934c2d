//! Carrying out one client's requests, with the handles and the staging block that it has.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Instant;

use ferrow_core::support::after;
use ferrow_core::{Message, RegionHandle};
use ferrow_shm::Staging;

use super::ServerState;
use super::answer::{Answer, with_payload};
use super::fetch::Fetch;
use super::handle::Handle;
use super::put::PutRequest;
use super::workers::{Job, JobOutput, background};
use crate::model::CacheState;
use crate::protocol::{
    self, HandleId, LAST_GENERATION, Operation, PAGE_BYTES, PUT_BYTES, PUT_WINDOW, Refusal, Reply,
    Request, Scope, Target,
};
use crate::store::{Entry, Found, Store, User};

/// The most caches that one client has open or loading.
const MAX_HANDLES: usize = 64 << 10;

pub(crate) struct Dispatcher {
    server: Arc<ServerState>,
    user: User,
    is_local: bool,
    /// Where this client's jobs run, and so where its rows are placed.
    pub(crate) node: usize,
    handles: HashMap<HandleId, Arc<Handle>>,
    /// The handles that have shown a load's cookie.
    loaders: HashSet<HandleId>,
    staging: Option<Arc<Staging>>,
}

impl Dispatcher {
    pub(crate) fn new(server: &Arc<ServerState>, user: User, is_local: bool, node: usize) -> Self {
        let (handles, loaders, staging) = Default::default();
        Self { server: server.clone(), user, is_local, node, handles, loaders, staging }
    }

    pub(crate) fn answer(
        &mut self,
        request: Request,
        message: &Message,
    ) -> Result<Answer, Refusal> {
        owners_action(&request).map_or(Ok(()), |action| self.user.check_owner(action))?;
        let catalog = || self.server.store.catalog.lock();
        Ok(match request {
            Request::Ping => Reply::Done.into(),
            Request::Server => Reply::Server(self.server.info(self.node, self.user).into()).into(),
            Request::FlushAll => {
                Answer::later(|worker| worker.store.flush_all().map(|()| Reply::Done))
            }
            Request::Stop => {
                let stop = self.server.stop.clone();
                Answer::later(move |worker| {
                    let flushed = worker.store.flush_all();
                    stop.stop();
                    flushed.map(|()| Reply::Done)
                })
            }
            Request::CreateSession(name) => {
                let is_new = catalog().create_session(name)?;
                Answer::later(move |worker| {
                    worker.store.save_sessions().map(|()| Reply::Created(is_new))
                })
            }
            Request::ListSessions { after } => {
                Reply::Sessions(page(catalog().sessions_after(&after))).into()
            }
            Request::DropSession(name) => {
                drop_caches(catalog().remove_session(&name, self.user)?, Store::save_sessions)
            }
            Request::List { after } => {
                Reply::Caches(page(catalog().list(after.as_ref()).map(|entry| entry.info()))).into()
            }
            Request::Stat(key) => describe(catalog().find(&key)?)?.into(),
            Request::Drop(key) => drop_caches(catalog().remove_key(&key, self.user)?, |_| Ok(())),
            Request::Prune { generation, last_used_micros } => {
                match catalog().prune(generation, last_used_micros, self.user) {
                    removed if removed.is_empty() => Reply::Done.into(),
                    removed => drop_caches(removed, |_| Ok(())),
                }
            }
            Request::Attach(id, target) => self.attach(id, target)?,
            Request::Stage => self.stage(message)?.into(),
            // They took effect when they arrived.
            Request::Cancel | Request::FreeSlot => Answer::Never,
            Request::On(id, operation) => self.operate(id, operation, message)?,
            Request::DropScope { scope, through: through @ ..LAST_GENERATION } => {
                drop_caches(catalog().remove_scope(scope, through), Store::save_tombstones)
            }
            Request::DropScope { .. } => {
                return Err(Refusal::invalid("there is no such generation"));
            }
            Request::Tombstones => {
                let (mut scopes, catalog) = (protocol::unpack_ids(message.payload())?, catalog());
                scopes.iter_mut().for_each(|it| *it = catalog.tombstones.of_scope(Scope(*it)));
                Answer::Now(with_payload(&Reply::Tombstones, protocol::pack_ids(&scopes)))
            }
            Request::Listen(address) if self.is_local => Answer::Listen(address),
            Request::Listen(_) => {
                return Err(Refusal::invalid("only a local client can have the server listen"));
            }
            Request::Configure { spill_directory: Some(_), .. } if !self.is_local => {
                return Err(Refusal::invalid("only a local client can name a spill directory"));
            }
            Request::Configure { memory_bytes, spill_directory, disk_bytes } => {
                let server = self.server.clone();
                let path = spill_directory.map(|path| OsString::from_vec(path).into());
                Answer::later(move |_| {
                    server.configure(memory_bytes, path, disk_bytes).map(|()| Reply::Done)
                })
            }
            Request::Pass => Reply::Pass(self.server.pass.clone()).into(),
            Request::ShowPass(pass) if pass == self.server.pass => {
                self.user = User::OWNER;
                Reply::Done.into()
            }
            Request::ShowPass(_) => return Err(Refusal::NotPermitted("the pass is wrong".into())),
        })
    }

    /// The client has gone. Its unfinished loads go with it, by these jobs.
    pub(crate) fn end(mut self) -> Vec<Job> {
        self.loaders.clone().into_iter().filter_map(|id| self.close(id)).collect()
    }

    fn operate(
        &mut self,
        id: HandleId,
        operation: Operation,
        message: &Message,
    ) -> Result<Answer, Refusal> {
        let handle = self.handles.get(&id).cloned();
        let handle = handle.ok_or_else(|| Refusal::invalid("the handle is not attached"));
        let handle = handle.and_then(|handle| match operation.changes_cache() {
            true => self.user.check_may_change(&handle.entry).map(|()| handle),
            false => Ok(handle),
        });
        let is_loader = self.loaders.contains(&id);
        let ids = || protocol::unpack_ids(message.payload());
        Ok(match operation {
            Operation::Close => self.close(id).map_or(Answer::Never, Answer::Later),
            Operation::Report { hits, misses } => {
                handle.inspect(|it| it.entry.status().count_reads(hits, misses)).ok();
                Answer::Never
            }
            Operation::Progress => {
                handle.inspect(|it| it.entry.claims.lock().complete(it.claimant, &[])).ok();
                Answer::Never
            }
            Operation::Creator(process) => {
                handle.inspect(|it| it.entry.status().usage.name_creator(&process)).ok();
                Answer::Never
            }
            Operation::Computed { rows, nanos } => {
                handle.inspect(|it| it.entry.status().usage.add_compute_time(rows, nanos)).ok();
                Answer::Never
            }
            Operation::Describe { program, total_rows } => {
                let entry = &handle?.entry;
                entry.check()?;
                entry.status().usage.describe(&program, total_rows);
                Reply::Done.into()
            }
            Operation::Stat => describe(&handle?.entry)?.into(),
            Operation::AwaitReady => match describe(&handle?.entry)? {
                Reply::Cache(info) if info.state == CacheState::Loading => {
                    Answer::Provisional(Reply::Cache(info).into())
                }
                reply => reply.into(),
            },
            Operation::Map { run, segments } if self.is_local => {
                Answer::Now(handle?.map(&self.server, run, segments)?)
            }
            Operation::Counters if self.is_local => Answer::Now(handle?.counters()),
            Operation::Segment(number) if self.is_local => Answer::Now(handle?.segment(number)?),
            Operation::Map { .. } | Operation::Counters | Operation::Segment(_) => {
                return Err(Refusal::invalid("only a local client can map a cache"));
            }
            Operation::Fetch => Answer::Fetch(Fetch::new(&handle?.entry, message, None)?),
            Operation::FetchInto(region) => {
                let region = RegionHandle::from_bytes(&region)
                    .map_err(|it| Refusal::Invalid(it.to_string()));
                Answer::Fetch(Fetch::new(&handle?.entry, message, Some(region?))?)
            }
            Operation::Put(put) => match handle {
                Ok(handle) => {
                    let (staging, payload) = (self.staging.clone(), message.payload().clone());
                    Answer::Put(PutRequest { handle, is_load: is_loader, staging, put, payload })
                }
                // It comes from the worker, since earlier puts may still be with that.
                Err(refusal) => Answer::later(|_| Err(refusal)),
            },
            Operation::Finish { pool_rows } if is_loader => self.finish(id, handle?, pool_rows)?,
            Operation::Leave if is_loader => {
                let entry = &handle?.entry;
                if self.leave(id, entry)? == 0 {
                    let due = after(Instant::now(), self.server.join_patience);
                    self.server.join_deadlines.lock().set(entry.generation, due);
                }
                Reply::Done.into()
            }
            Operation::Finish { .. } | Operation::Leave => return Err(Refusal::WrongCookie),
            Operation::Present { first, last } => {
                let present = move || handle?.present(first, last);
                Answer::Later(Box::new(|_| {
                    present().unwrap_or_else(|why| Reply::Refused(why).into()).into()
                }))
            }
            Operation::Claim { waits } => handle?.claim(&self.server, &ids()?, waits)?,
            Operation::Release => {
                let handle = handle?;
                handle.entry.claims.lock().release(handle.claimant, &ids()?);
                Reply::Done.into()
            }
            Operation::Verify { id } => Answer::later(move |worker| {
                handle?.entry.verify(id, &mut worker.workspace.scratch).map(|()| Reply::Done)
            }),
            Operation::SetSchema(schema) => {
                let handle = handle?;
                if handle.entry.state() == CacheState::Loading && !is_loader {
                    return Err(Refusal::WrongCookie);
                }
                Answer::later(move |_| {
                    handle.entry.with_writer(|it| it.set_schema(schema)).map(|()| Reply::Done)
                })
            }
            Operation::Schema => {
                let entry = &handle?.entry;
                entry.check()?;
                Reply::Schema(entry.manifest().schema.clone()).into()
            }
            Operation::SetWritable(is_writable) => Answer::later(move |_| {
                let entry = &handle?.entry;
                entry.with_writer(|writer| writer.set_writable(is_writable))?;
                entry.status().is_declining = false;
                Ok(Reply::Done)
            }),
            Operation::Flush => Answer::later(|_| handle?.flush()),
        })
    }

    fn attach(&mut self, id: HandleId, target: Target) -> Result<Answer, Refusal> {
        if self.handles.len() >= MAX_HANDLES || self.loaders.contains(&id) {
            return Err(Refusal::Invalid(format!(
                "a client has at most {MAX_HANDLES} handles, all different"
            )));
        }
        let mut catalog = self.server.store.catalog.lock();
        let Found { entry, created, is_loader } =
            self.server.store.find(&mut catalog, target, self.user)?;
        let handle = Handle::new(&entry);
        drop(catalog);
        self.handles.insert(id, handle.clone());
        if is_loader {
            self.loaders.insert(id);
            entry.status().loaders += 1;
            self.server.join_deadlines.lock().cancel(entry.generation);
        }
        let attached = move |entry: &Entry| Reply::Attached {
            info: entry.info().into(),
            created,
            cookie: is_loader.then_some(entry.cookie),
        };
        if !entry.status().is_prepared {
            return Ok(Answer::later(move |worker| {
                worker.store.prepare(&handle.entry).map(|()| attached(&entry))
            }));
        }
        let reply = Message::from(attached(&entry));
        if !std::mem::take(&mut entry.status().is_cold) {
            return Ok(Answer::Now(reply));
        }
        Ok(Answer::Later(Box::new(|_| JobOutput { follow_ups: vec![warm(entry)], ..reply.into() })))
    }

    fn stage(&mut self, message: &Message) -> Result<Reply, Refusal> {
        let [descriptor] = message.descriptors() else {
            return Err(Refusal::invalid("a staging block is one descriptor"));
        };
        let staging = Staging::open(descriptor.as_fd());
        let staging = staging
            .map_err(|cause| Refusal::Invalid(format!("cannot map the staging block: {cause}")))?;
        if staging.capacity() > PUT_WINDOW * PUT_BYTES {
            return Err(Refusal::invalid("the staging block is too large"));
        }
        self.staging = Some(staging.into());
        Ok(Reply::Done)
    }

    /// Makes a load readable, or else removes it. A share learns how many rows the pool's load had.
    fn finish(&mut self, id: HandleId, handle: Arc<Handle>, rows: u64) -> Result<Answer, Refusal> {
        if self.leave(id, &handle.entry)? > 0 {
            return Err(Refusal::invalid(
                "others are still loading the cache, and the last of them must finish it",
            ));
        }
        handle.entry.status().is_finishing = true;
        Ok(Answer::later(move |worker| {
            let entry = &handle.entry;
            let finished = entry.with_writer(|writer| match *handle.partial_row.lock() {
                Some(_) => Err(Refusal::invalid("the load ends inside a row")),
                None => writer.finish(rows),
            });
            finished.inspect_err(|refusal| worker.store.fail_load(entry, refusal))?;
            tracing::info!(cache = %entry.key, rows = entry.info().rows, "loaded a cache");
            describe(entry)
        }))
    }

    /// Ends a loader's part in its load, and says how many loaders remain.
    fn leave(&mut self, id: HandleId, entry: &Entry) -> Result<u64, Refusal> {
        entry.check()?;
        self.loaders.remove(&id);
        let mut status = entry.status();
        status.loaders -= 1;
        Ok(status.loaders)
    }

    /// Returns the job that discards the handle's load, if that is unfinished.
    fn close(&mut self, id: HandleId) -> Option<Job> {
        let entry = self.handles.remove(&id)?.entry.clone();
        let is_unfinished = self.loaders.remove(&id) && entry.state() == CacheState::Loading;
        is_unfinished.then(|| abandon(&self.server.store, entry))
    }
}

/// What `request` does, if only the server's owner may do that.
fn owners_action(request: &Request) -> Option<&'static str> {
    Some(match request {
        Request::Stop => "stop it",
        Request::Configure { .. } => "change its budgets or its spill directory",
        Request::Listen(_) => "have it listen on a network",
        Request::DropScope { .. } => "drop a pool's cache, which takes the secret",
        Request::Pass => "have its pass",
        _ => return None,
    })
}

fn describe(entry: &Entry) -> Result<Reply, Refusal> {
    entry.check().map(|()| Reply::Cache(entry.info().into()))
}

/// As many of `items` as one reply holds.
fn page<T: bincode::Encode>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut bytes = 0;
    let has_room = |item: &T| {
        let before = bytes;
        bytes += protocol::encode(item).len();
        before < PAGE_BYTES
    };
    items.take_while(has_room).collect()
}

/// Discards caches that have left the catalog, and has `save` make durable what else has changed.
fn drop_caches(entries: Vec<Arc<Entry>>, save: fn(&Store) -> Result<(), Refusal>) -> Answer {
    Answer::later(move |worker| {
        entries.iter().for_each(|entry| tracing::info!(cache = %entry.key, "dropped a cache"));
        let outcomes: Vec<_> = entries.iter().map(|entry| worker.store.discard(entry)).collect();
        save(&worker.store)?;
        outcomes.into_iter().collect::<Result<(), _>>()?;
        let caches = entries.iter().filter(|entry| !entry.key.is_companion()).count() as u64;
        Ok(Reply::Dropped { caches })
    })
}

/// Takes an unfinished load out of the catalog, and returns the job that discards it.
pub(crate) fn abandon(store: &Store, entry: Arc<Entry>) -> Job {
    tracing::info!(cache = %entry.key, "a load is over, unfinished");
    store.catalog.lock().remove(&entry, Refusal::Dropped);
    background(move |store| _ = store.discard(&entry))
}

/// Brings a restored cache back to memory, a step at a time.
fn warm(entry: Arc<Entry>) -> Job {
    Box::new(move |worker| {
        let has_more = entry.with_writer(|it| Ok(it.warm(&mut worker.workspace))) == Ok(true);
        JobOutput { follow_ups: Vec::from_iter(has_more.then(|| warm(entry))), ..<_>::default() }
    })
}
