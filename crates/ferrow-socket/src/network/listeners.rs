//! Listening, and accepting connections.

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Error};
use ferrow_os::{CloseOnFork, Lookup};
use ferrow_wire::{StreamEvent, StreamId, listen_on_first};
use mio::Interest;
use socket2::Socket;

use super::stream::Stream;
use super::target::{SocketKind, Target};
use super::{Entry, Sockets, slot};
use crate::unix::{self, SocketFile};

const ACCEPTS_PER_POLL: usize = 64;
/// How long a listener rests when the system has no descriptor or memory for a caller.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const FILE_CHECK_EVERY: Duration = Duration::from_secs(1);

/// Who may reach the listeners, and how socket files are kept.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Policy {
    pub(crate) beyond_loopback: bool,
    /// The group whose members may use this side's socket files.
    pub(crate) group: Option<u32>,
    pub(crate) restores_files: bool,
}

pub(super) struct Listener {
    /// Removed while the socket still listens, so that it cannot be a successor's by then.
    _file: Option<SocketFile>,
    kind: SocketKind,
    socket: CloseOnFork<Socket>,
    address: Address,
}

impl Listener {
    fn bind(address: &Address, lookup: &Lookup, policy: Policy) -> Result<Self, Error> {
        let resolved = match Target::of(address)? {
            Target::Path(path, kind) => {
                let listening = unix::listen(path, policy.group);
                let (socket, file) = listening.map_err(|cause| Error::listen(address, cause))?;
                let (socket, address) = (CloseOnFork::new(socket), address.clone());
                return Ok(Self { _file: Some(file), kind, socket, address });
            }
            Target::Ip(ip) => Ok(vec![ip]),
            Target::Name(host, port) => lookup(host, port),
        };
        let (socket, bound) =
            listen_on_first(address, resolved, policy.beyond_loopback, ferrow_os::tcp_listen)?;
        Ok(Self { _file: None, kind: SocketKind::Tcp, socket, address: Address::tcp(bound) })
    }
}

impl Sockets {
    pub(super) fn add_listener(&mut self, address: &Address) -> Result<Address, Error> {
        let listener = Listener::bind(address, &self.resolver.lookup, self.policy)?;
        let (descriptor, bound) = (listener.socket.as_raw_fd(), listener.address.clone());
        let id = self.insert(Entry::Listener(listener));
        if let Err(cause) = self.poller.add(descriptor, id, Interest::READABLE) {
            self.entries.remove(slot(id));
            return Err(Error::listen(address, cause));
        }
        self.serve_listener(Instant::now(), id);
        Ok(bound)
    }

    /// Accepts the listener's callers, and sets the time at which it next needs attention.
    pub(super) fn serve_listener(&mut self, now: Instant, id: StreamId) {
        match self.accept(id).or_else(|| self.restore_file(id)) {
            // After `now`, so that it waits for the next poll.
            Some(pause) => self.timers.set(id, now + pause + Duration::from_nanos(1)),
            None => _ = self.timers.cancel(id),
        }
    }

    /// Returns when to try again, if callers may be left. They will make no new edge.
    fn accept(&mut self, id: StreamId) -> Option<Duration> {
        for _ in 0..ACCEPTS_PER_POLL {
            let Some(Entry::Listener(listener)) = self.entries.get(slot(id)) else { return None };
            let (socket, from) = match ferrow_os::accept(&listener.socket) {
                Ok(caller) => caller,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(_) => return Some(ACCEPT_PAUSE),
            };
            let from = from.as_socket().map_or_else(|| listener.address.clone(), Address::tcp);
            // A caller for whom there are no resources is hung up on, and tries again.
            let Ok(accepted) = Stream::new(socket, listener.kind, &self.loans, &self.doorbell)
            else {
                continue;
            };
            let origin = accepted.origin(|| self.policy.group);
            let stream = self.insert(Entry::Dial(Default::default()));
            match self.start_stream(stream, accepted) {
                Ok(()) => self.reports.push(StreamEvent::Accepted { stream, from, origin }),
                Err(_) => _ = self.entries.remove(slot(stream)),
            }
        }
        Some(Duration::ZERO)
    }

    /// Listens afresh if the socket file was deleted. Returns when to look again.
    fn restore_file(&mut self, id: StreamId) -> Option<Duration> {
        let Some(Entry::Listener(listener)) = self.entries.get(slot(id)) else { return None };
        let path = listener.address.path().filter(|_| self.policy.restores_files)?;
        if unix::needs_restoring(path, self.policy.group)
            && let Ok(fresh) = Listener::bind(&listener.address, &self.resolver.lookup, self.policy)
            && self.poller.add(fresh.socket.as_raw_fd(), id, Interest::READABLE).is_ok()
        {
            self.entries[slot(id)] = Entry::Listener(fresh);
        }
        Some(FILE_CHECK_EVERY)
    }
}
