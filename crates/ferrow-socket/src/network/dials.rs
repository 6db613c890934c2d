//! Turning an address into a stream.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Instant;

use ferrow_os::{Answer, CloseOnFork};
use ferrow_wire::{Origin, StreamEvent, StreamId};
use mio::Interest;

use super::stream::Stream;
use super::target::{SocketKind, Target};
use super::{Entry, Sockets, slot};
use crate::tcp::{self, Dial};
use crate::unix;

impl Sockets {
    pub(super) fn add_dial(&mut self, target: Target<'_>) -> StreamId {
        let id = self.insert(Entry::Dial(Dial::default()));
        match target {
            Target::Ip(ip) => self.begin_dial(id, Ok(vec![ip])),
            Target::Name(host, port) => self.resolver.ask(id, host, port),
            Target::Path(path, kind) => {
                let connected = self.connect_locally(id, path, kind);
                self.report_dial(id, connected);
            }
        }
        id
    }

    fn connect_locally(
        &mut self,
        id: StreamId,
        path: &Path,
        kind: SocketKind,
    ) -> io::Result<Origin> {
        let socket = unix::connect(path).map_err(|cause| unix::explain_denial(path, cause))?;
        let stream = Stream::new(CloseOnFork::new(socket), kind, &self.loans, &self.doorbell)?;
        let origin = stream.origin(|| unix::shared_group(path));
        self.start_stream(id, stream).map(|()| origin)
    }

    pub(super) fn begin_dial(&mut self, id: StreamId, addresses: Answer) {
        let Some(Entry::Dial(dial)) = self.entries.get_mut(slot(id)) else { return };
        let cause = io::Error::other(
            addresses.as_ref().err().map_or("the name has no address", String::as_str),
        );
        dial.untried = addresses.unwrap_or_default().into_iter();
        self.advance_dial(id, cause);
    }

    pub(super) fn advance_dial(&mut self, id: StreamId, cause: io::Error) {
        let Some(Entry::Dial(dial)) = self.entries.get_mut(slot(id)) else { return };
        let started = dial.advance(cause).map(AsRawFd::as_raw_fd);
        self.timers.set(id, Instant::now() + tcp::ATTEMPT_TIMEOUT);
        if let Err(cause) =
            started.and_then(|descriptor| self.poller.add(descriptor, id, Interest::WRITABLE))
        {
            self.report_dial(id, Err(cause));
        }
    }

    pub(super) fn check_dial(&mut self, id: StreamId) {
        let Some(Entry::Dial(dial)) = self.entries.get_mut(slot(id)) else { return };
        match dial.finish() {
            Ok(None) => {}
            Ok(Some(socket)) => {
                let started = self.poller.remove(socket.as_raw_fd()).and_then(|()| {
                    self.start_stream(
                        id,
                        Stream::new(socket, SocketKind::Tcp, &self.loans, &self.doorbell)?,
                    )
                });
                self.report_dial(id, started.map(|()| Origin::Remote));
            }
            Err(cause) => self.advance_dial(id, cause),
        }
    }

    fn report_dial(&mut self, stream: StreamId, result: io::Result<Origin>) {
        self.timers.cancel(stream);
        self.reports.push(match result {
            Ok(origin) => StreamEvent::Connected { stream, origin },
            Err(cause) => StreamEvent::Failed { stream, cause },
        });
    }
}
