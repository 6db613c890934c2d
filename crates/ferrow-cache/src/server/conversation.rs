//! What one client's requests mean, and what the server holds on its behalf.

use std::collections::HashMap;
use std::sync::Arc;

use ferrow_core::Message;

use super::Service;
use super::budget::Charge;
use super::catalog::Catalog;
use super::fetch::Fetch;
use super::load::Load;
use crate::Error;
use crate::protocol::{self, Refusal, Reply, Request};

/// The most loads that one client has unfinished, failed ones included.
const MAX_LOADS: usize = 4096;

/// A cache that the client maps, whose memory cannot be freed before the client lets go.
#[derive(Debug)]
struct Attachment {
    opens: u64,
    _charge: Arc<Charge>,
}

#[derive(Debug)]
pub(super) struct Conversation {
    is_local: bool,
    loads: HashMap<u64, Load>,
    attachments: HashMap<u64, Attachment>,
    fetch: Option<Fetch>,
}

impl Conversation {
    pub(super) fn new(is_local: bool) -> Self {
        Self { is_local, loads: HashMap::new(), attachments: HashMap::new(), fetch: None }
    }

    /// Carries out a request, and returns its reply if that is a single message.
    pub(super) fn answer(
        &mut self,
        service: &mut Service,
        request: Request,
        message: &Message,
    ) -> Option<Message> {
        let reply =
            self.carry_out(service, request, message).unwrap_or_else(|why| Some(refuse(why)));
        reply.map(|reply| reply.with_tag(message.tag()))
    }

    /// The next part of the fetch in progress, if there is one.
    pub(super) fn continue_fetch(&mut self, service: &mut Service) -> Option<Message> {
        let fetch = self.fetch.as_mut()?;
        let store = service.catalog.readable(fetch.generation);
        let part = store.and_then(|store| fetch.next_part(&store.view, &mut service.packer));
        let number = fetch.number;
        if part.is_err() || fetch.is_done() {
            self.fetch = None;
        }
        Some(part.unwrap_or_else(refuse).with_tag(number))
    }

    pub(super) fn cancel(&mut self, number: u64) {
        self.fetch.take_if(|fetch| fetch.number == number);
    }

    /// The client has gone, and its unfinished loads go with it.
    pub(super) fn end(self, catalog: &mut Catalog) {
        self.loads.into_keys().for_each(|generation| catalog.remove(generation));
    }

    fn carry_out(
        &mut self,
        service: &mut Service,
        request: Request,
        message: &Message,
    ) -> Result<Option<Message>, Refusal> {
        let catalog = &mut service.catalog;
        let not_loading = || Refusal::Invalid("this client is not loading that cache".into());
        let reply = match request {
            Request::Server => Reply::Server {
                budget_bytes: catalog.budget.limit_bytes,
                used_bytes: catalog.budget.used_bytes(),
                caches: catalog.len() as u64,
                clients: service.clients as u64,
            },
            Request::List { after } => Reply::Caches(catalog.list(&after)),
            Request::Stat { name } => Reply::Cache(catalog.named(&name)?.summary()),
            Request::Drop { name } => {
                catalog.remove(catalog.generation_of(&name)?);
                Reply::Done
            }
            Request::Create { name } => self.create(catalog, name)?,
            Request::Append { generation, runs } => {
                let load = self.loads.get_mut(&generation).ok_or_else(not_loading)?;
                load.append(catalog, &runs, message.payload())?;
                Reply::Done
            }
            Request::Finish { generation, rows } => {
                let load = self.loads.remove(&generation).ok_or_else(not_loading)?;
                Reply::Cache(load.finish(catalog, rows)?)
            }
            Request::Open { name } => self.open(catalog, &name)?,
            Request::Map { generation, first_segment } => {
                return self.map(catalog, generation, first_segment).map(Some);
            }
            Request::Fetch { generation, ids } => {
                self.fetch = Some(Fetch::new(message.tag(), generation, ids, message.payload())?);
                return Ok(None);
            }
            // It took effect when it arrived.
            Request::Cancel => return Ok(None),
            Request::Close { generation } => {
                self.close(generation);
                return Ok(None);
            }
            Request::Abandon { generation } => {
                if self.loads.remove(&generation).is_some() {
                    catalog.remove(generation);
                }
                return Ok(None);
            }
        };
        Ok(Some(carrying(&reply)))
    }

    fn create(&mut self, catalog: &mut Catalog, name: String) -> Result<Reply, Refusal> {
        if self.loads.len() >= MAX_LOADS {
            return Err(Refusal::Invalid(format!("a client runs at most {MAX_LOADS} loads")));
        }
        let summary = catalog.create(name)?;
        self.loads.insert(summary.generation, Load::new(summary.generation));
        Ok(Reply::Cache(summary))
    }

    fn open(&mut self, catalog: &mut Catalog, name: &str) -> Result<Reply, Refusal> {
        let summary = catalog.named(name)?.summary();
        let charge = catalog.readable(summary.generation)?.charge.clone();
        if self.is_local {
            let first = Attachment { opens: 0, _charge: charge };
            self.attachments.entry(summary.generation).or_insert(first).opens += 1;
        }
        Ok(Reply::Cache(summary))
    }

    fn map(&self, catalog: &mut Catalog, generation: u64, first: u32) -> Result<Message, Refusal> {
        if !self.attachments.contains_key(&generation) {
            return Err(Refusal::Invalid("only a cache that is open locally can be mapped".into()));
        }
        let store = catalog.readable(generation)?;
        let descriptors = store.descriptors(first as usize).map_err(Error::io("share a cache"))?;
        let segments = store.view.segments.len() as u32;
        Ok(carrying(&Reply::Mapped { segments }).with_descriptors(descriptors))
    }

    fn close(&mut self, generation: u64) {
        match self.attachments.get_mut(&generation) {
            Some(Attachment { opens: opens @ 2.., .. }) => *opens -= 1,
            _ => _ = self.attachments.remove(&generation),
        }
    }
}

pub(super) fn refuse(refusal: Refusal) -> Message {
    carrying(&Reply::Refused(refusal))
}

fn carrying(reply: &Reply) -> Message {
    Message::default().with_metadata(protocol::encode(reply))
}
