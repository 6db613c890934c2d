//! What one client's requests mean, and what the server holds on its behalf.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use ferrow_core::internal::after;
use ferrow_core::{Message, RegionHandle};
use ferrow_shm::Staging;

use super::StopHandle;
use super::answer::{Answer, carrying};
use super::attaching::Found;
use super::catalog::page;
use super::entry::Entry;
use super::fetch::Fetch;
use super::handle::Handle;
use super::jobs::{abandon, describe, drop_caches, finish, warm};
use super::put::Delivery;
use super::service::Service;
use super::workers::{Done, Job};
use crate::CacheState;
use crate::protocol::{
    self, HandleId, LAST_GENERATION, Operation, PUT_BYTES, PUT_WINDOW, Put, Refusal, Reply,
    Request, Scope, Target,
};

/// The most caches that one client has open or loading.
const MAX_HANDLES: usize = 64 << 10;

pub(super) struct Conversation {
    service: Arc<Service>,
    stop: StopHandle,
    is_local: bool,
    /// Where this client's jobs run, and so where its rows are placed.
    pub(super) node: usize,
    handles: HashMap<HandleId, Arc<Handle>>,
    /// The handles that have shown a load's cookie.
    loaders: HashSet<HandleId>,
    staging: Option<Arc<Staging>>,
}

impl Conversation {
    pub(super) fn new(
        service: &Arc<Service>,
        stop: &StopHandle,
        is_local: bool,
        node: usize,
    ) -> Self {
        let (handles, loaders, staging) = Default::default();
        Self {
            service: service.clone(),
            stop: stop.clone(),
            is_local,
            node,
            handles,
            loaders,
            staging,
        }
    }

    pub(super) fn answer(
        &mut self,
        request: Request,
        message: &Message,
    ) -> Result<Answer, Refusal> {
        let catalog = || self.service.catalog.lock();
        Ok(match request {
            Request::Ping => Reply::Done.into(),
            Request::Server => Reply::Server(self.service.info(self.node).into()).into(),
            Request::FlushAll => {
                Answer::later(|worker| worker.service.flush_all().map(|()| Reply::Done))
            }
            Request::Stop => {
                let stop = self.stop.clone();
                Answer::later(move |worker| {
                    let flushed = worker.service.flush_all();
                    stop.stop();
                    flushed.map(|()| Reply::Done)
                })
            }
            Request::CreateSession(name) => {
                let is_new = catalog().create_session(name)?;
                Answer::later(move |worker| {
                    worker.service.save_sessions().map(|()| Reply::Created(is_new))
                })
            }
            Request::ListSessions { after } => {
                Reply::Sessions(page(catalog().sessions_after(&after))).into()
            }
            Request::DropSession(name) => {
                drop_caches(catalog().remove_session(&name)?, Service::save_sessions)
            }
            Request::List { after } => {
                Reply::Caches(page(catalog().list(after.as_ref()).map(|entry| entry.info()))).into()
            }
            Request::Stat(key) => describe(catalog().find(&key)?)?.into(),
            Request::Drop(key) => drop_caches(catalog().remove_key(&key)?, |_| Ok(())),
            Request::Prune { generation, last_used_micros } => {
                match catalog().prune(generation, last_used_micros) {
                    doomed if doomed.is_empty() => Reply::Done.into(),
                    doomed => drop_caches(doomed, |_| Ok(())),
                }
            }
            Request::Attach(id, target) => self.attach(id, target)?,
            Request::Stage => self.stage(message)?.into(),
            // They took effect when they arrived.
            Request::Cancel | Request::FreeSlot => Answer::Never,
            Request::On(id, operation) => self.operate(id, operation, message)?,
            Request::DropScope { scope, through: through @ ..LAST_GENERATION } => {
                drop_caches(catalog().retire(scope, through), Service::save_retirements)
            }
            Request::DropScope { .. } => {
                return Err(Refusal::invalid("there is no such generation"));
            }
            Request::Tombstones => {
                let (mut scopes, catalog) = (protocol::unpack_ids(message.payload())?, catalog());
                scopes.iter_mut().for_each(|it| *it = catalog.retirements.of_scope(Scope(*it)));
                Answer::Now(carrying(&Reply::Tombstones, protocol::pack_ids(&scopes)))
            }
            Request::Listen(address) if self.is_local => Answer::Listening(address),
            Request::Listen(_) => {
                return Err(Refusal::invalid("only a local client can have the server listen"));
            }
        })
    }

    /// The client has gone. Its unfinished loads go with it, by these jobs.
    pub(super) fn end(mut self) -> Vec<Job> {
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
        let ids = || protocol::unpack_ids(message.payload());
        Ok(match operation {
            Operation::Close => self.close(id).map_or(Answer::Never, Answer::Later),
            Operation::Report { hits, misses } => {
                handle.inspect(|it| it.entry.status().count_reads(hits, misses)).ok();
                Answer::Never
            }
            Operation::Progress => {
                handle.inspect(|it| it.entry.claims.lock().settle(it.claimant, &[])).ok();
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
                Answer::Now(handle?.map(&self.service, run, segments)?)
            }
            Operation::Counters if self.is_local => Answer::Now(handle?.counters()),
            Operation::Map { .. } | Operation::Counters => {
                return Err(Refusal::invalid("only a local client can map a cache"));
            }
            Operation::Fetch => Answer::InParts(Fetch::new(&handle?.entry, message, None)?),
            Operation::FetchInto(region) => {
                let region = RegionHandle::from_bytes(&region)
                    .map_err(|it| Refusal::Invalid(it.to_string()));
                Answer::InParts(Fetch::new(&handle?.entry, message, Some(region?))?)
            }
            Operation::Put(put) => self.put(handle, self.loaders.contains(&id), put, message),
            Operation::Finish { pool_rows } if self.loaders.contains(&id) => {
                self.finish(id, handle?, pool_rows)?
            }
            Operation::Leave if self.loaders.contains(&id) => {
                let entry = &handle?.entry;
                if self.leave(id, entry)? == 0 {
                    let due = after(Instant::now(), self.service.join_patience);
                    self.service.handovers.lock().set(entry.generation, due);
                }
                Reply::Done.into()
            }
            Operation::Finish { .. } | Operation::Leave => {
                return Err(Refusal::WrongCookie);
            }
            Operation::Present { first, last } => {
                let present = move || handle?.present(first, last);
                Answer::Later(Box::new(|_| {
                    present().unwrap_or_else(|why| Reply::Refused(why).into()).into()
                }))
            }
            Operation::Claim { waits } => handle?.claim(&self.service, &ids()?, waits)?,
            Operation::Release => {
                let handle = handle?;
                handle.entry.claims.lock().release(handle.claimant, &ids()?);
                Reply::Done.into()
            }
            Operation::Verify { id } => Answer::later(move |worker| {
                handle?.entry.verify(id, &mut worker.workspace.scratch).map(|()| Reply::Done)
            }),
            Operation::SetSchema(schema) => {
                let (handle, is_loader) = (handle?, self.loaders.contains(&id));
                if handle.entry.state() == CacheState::Loading && !is_loader {
                    return Err(Refusal::WrongCookie);
                }
                Answer::later(move |_| {
                    handle.entry.with_store(|it| it.set_schema(schema)).map(|()| Reply::Done)
                })
            }
            Operation::Schema => {
                let entry = &handle?.entry;
                entry.check()?;
                Reply::Schema(entry.status().manifest.schema.clone()).into()
            }
            Operation::SetWritable(is_writable) => Answer::later(move |_| {
                let entry = &handle?.entry;
                entry.with_store(|store| store.set_writable(is_writable))?;
                entry.status().is_declining = false;
                Ok(Reply::Done)
            }),
            Operation::Flush => Answer::later(|_| handle?.entry.flush().map(|()| Reply::Done)),
        })
    }

    fn attach(&mut self, id: HandleId, target: Target) -> Result<Answer, Refusal> {
        if self.handles.len() >= MAX_HANDLES || self.loaders.contains(&id) {
            return Err(Refusal::Invalid(format!(
                "a client has at most {MAX_HANDLES} handles, all different"
            )));
        }
        let mut catalog = self.service.catalog.lock();
        let Found { entry, created, is_loader } = self.service.find(&mut catalog, target)?;
        let handle = Handle::new(&entry);
        drop(catalog);
        self.handles.insert(id, handle.clone());
        if is_loader {
            self.loaders.insert(id);
            entry.status().loaders += 1;
            self.service.handovers.lock().cancel(entry.generation);
        }
        let attached = move |entry: &Entry| Reply::Attached {
            info: entry.info().into(),
            created,
            cookie: is_loader.then_some(entry.cookie),
        };
        if entry.is_prepared() {
            let is_cold = std::mem::take(&mut entry.status().is_cold);
            let reply = Message::from(attached(&entry));
            if !is_cold {
                return Ok(Answer::Now(reply));
            }
            return Ok(Answer::Later(Box::new(|_| Done {
                sequel: Some(warm(entry)),
                ..reply.into()
            })));
        }
        Ok(Answer::later(move |worker| {
            worker.service.prepare(&handle.entry).map(|()| attached(&entry))
        }))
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

    /// Even a refusal comes from the worker, since earlier puts may still be with it.
    fn put(
        &self,
        handle: Result<Arc<Handle>, Refusal>,
        is_load: bool,
        put: Put,
        message: &Message,
    ) -> Answer {
        let (staging, payload) = (self.staging.clone(), message.payload().clone());
        match handle {
            Ok(handle) => Answer::Storing(Delivery { handle, is_load, staging, put, payload }),
            Err(refusal) => Answer::later(|_| Err(refusal)),
        }
    }

    fn finish(&mut self, id: HandleId, handle: Arc<Handle>, rows: u64) -> Result<Answer, Refusal> {
        if self.leave(id, &handle.entry)? > 0 {
            return Err(Refusal::invalid(
                "others are still loading the cache, and the last of them must finish it",
            ));
        }
        handle.entry.status().is_finishing = true;
        Ok(finish(handle, rows))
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
        is_unfinished.then(|| abandon(&self.service, entry))
    }
}
