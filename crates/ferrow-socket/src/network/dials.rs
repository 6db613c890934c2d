//! Turning an address into a stream.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Instant;

use ferrow_os::Answer;
use ferrow_os::CloseOnFork;
use ferrow_wire::{Origin, StreamEvent, StreamId};
use mio::Interest;
use mio::unix::SourceFd;

use super::{Entry, Sockets, slot};
use crate::dial::{self, Dial, Target};
use crate::stream::{Medium, Stream};
use crate::{policy, unix};

impl Sockets {
    pub(super) fn add_dial(&mut self, target: Target<'_>) -> StreamId {
        let id = self.insert(Entry::Dial(Dial::default()));
        match target {
            Target::Ip(ip) => self.begin_dial(id, Ok(vec![ip])),
            Target::Name(host, port) => self.resolver.ask(id, host, port),
            Target::Path(path, medium) => {
                let connected = self.connect_locally(id, path, medium);
                self.report_dial(id, connected);
            }
        }
        id
    }

    fn connect_locally(&mut self, id: StreamId, path: &Path, medium: Medium) -> io::Result<Origin> {
        let socket = CloseOnFork::new(
            unix::connect(path).map_err(|cause| policy::explain_denial(path, cause))?,
        );
        let origin = policy::origin(&socket, medium, || policy::shared_group(path));
        self.start_stream(id, Stream::new(socket, medium)?)?;
        Ok(origin)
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
        self.timers.set(id, Instant::now() + dial::TURN);
        if let Err(cause) =
            started.and_then(|descriptor| self.register(descriptor, id, Interest::WRITABLE))
        {
            self.report_dial(id, Err(cause));
        }
    }

    pub(super) fn check_dial(&mut self, id: StreamId) {
        let Some(Entry::Dial(dial)) = self.entries.get_mut(slot(id)) else { return };
        match dial.finish() {
            Ok(None) => {}
            Ok(Some(socket)) => {
                let started = (self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd())))
                    .and_then(|()| self.start_stream(id, Stream::new(socket, Medium::Tcp)?));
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
