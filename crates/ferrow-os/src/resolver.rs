//! Host names, looked up off the polling thread.

use std::collections::{BTreeMap, VecDeque};
use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::{io, thread};

/// The most look-ups under way. Further names wait their turn.
const MAX_THREADS: usize = 64;

/// Finds the addresses of a host and port. It may block.
pub type Lookup = Arc<dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync>;
/// The addresses of a name, or why there are none.
pub type Answer = Result<Vec<SocketAddr>, String>;
type Name = (String, u16);

/// The system's [`Lookup`].
///
/// # Errors
/// As getaddrinfo(3).
pub fn system_lookup(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.collect())
}

/// Looks names up on threads of its own, for dials that it knows by a `K`.
///
/// Nothing is remembered, so a reconnect follows a name that has moved. Dials that want the same
/// name at once share a look-up, so one slow name holds one thread.
pub struct Resolver<K> {
    /// How names are looked up.
    pub lookup: Lookup,
    waiting: BTreeMap<Name, Vec<K>>,
    queued: VecDeque<Name>,
    sender: mpsc::Sender<(Name, Answer)>,
    answers: mpsc::Receiver<(Name, Answer)>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl<K> Resolver<K> {
    /// A resolver that calls `wake` whenever it has a new answer.
    pub fn new(lookup: Lookup, wake: impl Fn() + Send + Sync + 'static) -> Self {
        let (sender, answers) = mpsc::channel();
        Self {
            lookup,
            waiting: BTreeMap::new(),
            queued: VecDeque::new(),
            sender,
            answers,
            wake: Arc::new(wake),
        }
    }

    /// Starts a look-up for `dial`.
    pub fn ask(&mut self, dial: K, host: &str, port: u16) {
        let name = (host.to_owned(), port);
        if !self.waiting.contains_key(&name) {
            self.queued.push_back(name.clone());
        }
        self.waiting.entry(name).or_default().push(dial);
        self.start_queued();
    }

    /// The next answer, with the dials that wait for it.
    pub fn next_answer(&mut self) -> Option<(Vec<K>, Answer)> {
        let (name, answer) = self.answers.try_recv().ok()?;
        let dials = self.waiting.remove(&name).unwrap_or_default();
        self.start_queued();
        Some((dials, answer))
    }

    fn start_queued(&mut self) {
        while self.waiting.len() - self.queued.len() < MAX_THREADS
            && let Some(name) = self.queued.pop_front()
        {
            let (sender, wake, (host, port)) =
                (self.sender.clone(), self.wake.clone(), name.clone());
            let reply = move |found: io::Result<Vec<SocketAddr>>| {
                let answer = found.map_err(|cause| format!("cannot resolve {:?}: {cause}", name.0));
                // This fails only when the resolver is gone.
                _ = sender.send((name, answer));
                wake();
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
