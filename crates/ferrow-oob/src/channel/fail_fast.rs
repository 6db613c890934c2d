//! A transport that fails when its job does.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use ferrow_core::{
    Address, ConnectOptions, ConnectionId, EndReason, Error, Event, Transport, Wait,
    forward_transport,
};

use super::Channel;

/// A broken connection is seen before the daemon has said who died. Its end waits this long for
/// that report. A rank that left on the bare end would hide the real cause from the others.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct FailFast {
    /// Dropped before the channel, so that peers hear from it before the rank leaves.
    inner: Box<dyn Transport>,
    channel: Channel,
    connections: BTreeSet<ConnectionId>,
    held: VecDeque<(Instant, Event)>,
    failure: Option<String>,
    announced: bool,
}

impl FailFast {
    pub(super) fn new(channel: Channel, inner: Box<dyn Transport>) -> Self {
        let (connections, held) = Default::default();
        Self { inner, channel, connections, held, failure: None, announced: false }
    }

    fn dial(
        &mut self,
        start: impl FnOnce(&mut dyn Transport) -> Result<ConnectionId, Error>,
    ) -> Result<ConnectionId, Error> {
        if let Some(failure) = &self.failure {
            return Err(Error::io("connect", io::Error::other(failure.clone())));
        }
        start(&mut *self.inner).inspect(|id| _ = self.connections.insert(*id))
    }

    fn check_failure(&mut self) {
        if self.failure.is_none() {
            self.failure = self.channel.failure(Duration::ZERO).map(|error| error.to_string());
        }
    }

    /// Follows which connections exist, and takes their ends out of `events[from..]`.
    fn hold_ends(&mut self, events: &mut Vec<Event>, from: usize) {
        let taken = events.extract_if(from.., |event| match event {
            Event::Requested { connection, .. } => {
                self.connections.insert(*connection);
                false
            }
            Event::Merged { connection, .. } => {
                self.connections.remove(connection);
                false
            }
            Event::Ended { connection, .. } => {
                self.connections.remove(connection);
                true
            }
            Event::EndpointFailed { .. } => self.channel.has_failed(),
            _ => false,
        });
        let ends: Vec<_> = taken.filter(|event| matches!(event, Event::Ended { .. })).collect();
        if !ends.is_empty() {
            self.check_failure();
        }
        for end in ends {
            let is_unexplained = matches!(
                end,
                Event::Ended { reason: EndReason::PeerLost(_) | EndReason::PeerAborted(_), .. }
            );
            if is_unexplained && !self.channel.survives() || self.failure.is_some() {
                self.held.push_back((Instant::now() + REPORT_TIMEOUT, end));
            } else {
                events.push(end);
            }
        }
    }

    fn fail(&mut self, failure: String, events: &mut Vec<Event>) {
        for &connection in &self.connections {
            _ = self.inner.close(connection, Duration::ZERO);
        }
        events.extend(self.held.drain(..).map(|(_, mut end)| {
            if let Event::Ended { reason, .. } = &mut end {
                *reason = EndReason::EndpointFailed(failure.clone());
            }
            end
        }));
        if self.connections.is_empty() && !std::mem::replace(&mut self.announced, true) {
            events.push(Event::EndpointFailed { reason: failure });
        }
    }
}

impl Transport for FailFast {
    forward_transport!(inner: listen, accept, reject, send, send_owned, loan, set_in_place,
        receive_into, flush, set_paused, close, peer_info, counters, rma);

    fn connect(&mut self, to: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error> {
        self.dial(|inner| inner.connect(to, options))
    }

    fn peer(&mut self, to: &Address, options: &ConnectOptions) -> Result<ConnectionId, Error> {
        self.dial(|inner| inner.peer(to, options))
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        if self.announced {
            return;
        }
        let from = events.len();
        self.inner.poll(events);
        if events[from..].iter().any(|event| !matches!(event, Event::Message { .. })) {
            self.hold_ends(events, from);
        }
        if self.channel.has_failed() {
            self.check_failure();
        }
        if let Some(failure) = self.failure.clone() {
            return self.fail(failure, events);
        }
        while let Some((_, end)) = self.held.pop_front_if(|(due, _)| *due <= Instant::now()) {
            events.push(end);
        }
    }

    fn prepare_wait(&mut self) -> Wait {
        if self.announced {
            return Wait::NoDescriptor { deadline: None };
        }
        let wait = self.inner.prepare_wait().until(self.held.front().map(|(due, _)| *due));
        if self.channel.has_failed() { Wait::PollAgain } else { wait }
    }
}
