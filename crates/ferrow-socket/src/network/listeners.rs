//! Taking callers from the listeners.

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use ferrow_core::{Address, Error};
use ferrow_wire::{StreamEvent, StreamId};
use mio::Interest;

use super::{Entry, Sockets, slot};
use crate::listener::Listener;
use crate::policy;
use crate::stream::Stream;

const ACCEPTS_PER_POLL: usize = 64;
/// How long a listener rests when the system has no descriptor or memory for a caller.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const FILE_CHECK_EVERY: Duration = Duration::from_secs(1);

impl Sockets {
    pub(super) fn add_listener(&mut self, address: &Address) -> Result<Address, Error> {
        let listener = Listener::bind(address, &self.resolver.lookup, self.policy)?;
        let (descriptor, bound) = (listener.socket.as_raw_fd(), listener.address.clone());
        let id = self.insert(Entry::Listener(listener));
        if let Err(cause) = self.register(descriptor, id, Interest::READABLE) {
            self.entries.remove(slot(id));
            return Err(Error::io(format!("listen on {address}"), cause));
        }
        self.tend_listener(Instant::now(), id);
        Ok(bound)
    }

    /// Accepts the listener's callers, and sets the time at which it next needs attention.
    pub(super) fn tend_listener(&mut self, now: Instant, id: StreamId) {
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
            let (socket, from) = match listener.accept() {
                Ok(caller) => caller,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(_) => return Some(ACCEPT_PAUSE),
            };
            let origin = policy::origin(&socket, listener.medium, || self.policy.group);
            // A caller for whom there are no resources is hung up on, and tries again.
            let Ok(accepted) = Stream::new(socket, listener.medium) else { continue };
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
        if crate::unix::make_way(path, self.policy.group)
            && let Ok(fresh) = Listener::bind(&listener.address, &self.resolver.lookup, self.policy)
            && self.register(fresh.socket.as_raw_fd(), id, Interest::READABLE).is_ok()
        {
            self.entries[slot(id)] = Entry::Listener(fresh);
        }
        Some(FILE_CHECK_EVERY)
    }
}
