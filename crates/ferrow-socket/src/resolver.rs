//! Host names, looked up off the polling thread.

use std::collections::{BTreeMap, VecDeque};
use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use ferrow_wire::StreamId;

/// The most look-ups under way. Further names wait their turn.
const MAX_THREADS: usize = 64;

pub(crate) type Lookup = Arc<dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync>;
pub(crate) type Answer = Result<Vec<SocketAddr>, String>;
type Name = (String, u16);

pub(crate) fn system(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.collect())
}

/// Nothing is remembered, so a reconnect follows a name that has moved. Dials that want the same
/// name at once share a look-up, so one slow name holds one thread.
pub(crate) struct Resolver {
    pub(crate) lookup: Lookup,
    waiting: BTreeMap<Name, Vec<StreamId>>,
    queued: VecDeque<Name>,
    sender: mpsc::Sender<(Name, Answer)>,
    answers: mpsc::Receiver<(Name, Answer)>,
    waker: Arc<mio::Waker>,
}

impl Resolver {
    pub(crate) fn new(lookup: Lookup, waker: mio::Waker) -> Self {
        let (sender, answers) = mpsc::channel();
        Self {
            lookup,
            waiting: BTreeMap::new(),
            queued: VecDeque::new(),
            sender,
            answers,
            waker: Arc::new(waker),
        }
    }

    pub(crate) fn ask(&mut self, stream: StreamId, host: &str, port: u16) {
        let name = (host.to_owned(), port);
        self.waiting
            .entry(name.clone())
            .or_insert_with(|| {
                self.queued.push_back(name);
                Vec::new()
            })
            .push(stream);
        self.start_queued();
    }

    /// The next answer, with the dials that wait for it.
    pub(crate) fn next_answer(&mut self) -> Option<(Vec<StreamId>, Answer)> {
        let (name, answer) = self.answers.try_recv().ok()?;
        let streams = self.waiting.remove(&name).unwrap_or_default();
        self.start_queued();
        Some((streams, answer))
    }

    fn start_queued(&mut self) {
        while self.waiting.len() - self.queued.len() < MAX_THREADS
            && let Some(name) = self.queued.pop_front()
        {
            let (sender, waker, (host, port)) =
                (self.sender.clone(), self.waker.clone(), name.clone());
            let reply = move |found: io::Result<Vec<SocketAddr>>| {
                let answer = found.map_err(|cause| format!("cannot resolve {:?}: {cause}", name.0));
                // Both fail only when the transport is gone.
                _ = sender.send((name, answer));
                _ = waker.wake();
            };
            let (lookup, reply_later) = (self.lookup.clone(), reply.clone());
            let work = move || {
                let found = catch_unwind(AssertUnwindSafe(|| lookup(&host, port)));
                reply_later(
                    found.unwrap_or_else(|_| Err(io::Error::other("the resolver panicked"))),
                );
            };
            if let Err(cause) = thread::Builder::new().name("ferrow-resolve".into()).spawn(work) {
                reply(Err(cause));
            }
        }
    }
}
