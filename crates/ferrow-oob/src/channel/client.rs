//! The one connection to the daemon, and what has come over it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ferrow_core::{
    Bytes, ConnectOptions, ConnectionId, EndReason, Event, Message, Secret, Transport, Wait,
};
use ferrow_runtime::driver::{Drive, Waiters};
use ferrow_socket::SocketTransport;

use super::streams::Streams;
use crate::protocol::{
    self, Control, Error, Hello, JobId, JobInfo, Outbox, PeerState, Session, values::Values,
};

#[derive(Clone, Debug)]
pub(super) enum End {
    ShutDown,
    Lost(EndReason),
}

/// This rank's side of the fences.
#[derive(Default)]
pub(super) struct Fences {
    /// What was put since the last fence was entered.
    pub(super) entry: Vec<u8>,
    pub(super) entered: u64,
    pub(super) released: u64,
    /// How many releases a caller has seen. It lags after a call that timed out.
    pub(super) returned: u64,
    pub(super) broken: Option<(u32, PeerState, String)>,
    pub(super) values: Values,
    arriving: Vec<Bytes>,
}

pub(super) struct Client {
    socket: SocketTransport,
    connection: ConnectionId,
    outbox: Outbox,
    events: Vec<Event>,
    last_number: u64,
    job: Option<JobId>,
    waiters: Waiters,
    /// Whether there is a [failure](Self::failure). Faster transports read it without the lock.
    pub(super) has_failed: Arc<AtomicBool>,
    pub(super) info: Option<JobInfo>,
    /// Whether the job goes on when a rank dies.
    pub(super) survives: bool,
    pub(super) end: Option<End>,
    /// The first rank that died, and how.
    pub(super) failed_rank: Option<(u32, String)>,
    /// The requests and probes that somebody waits for, with their answers once they have come.
    pub(super) answers: BTreeMap<u64, Option<(Control, Bytes)>>,
    pub(super) fences: Fences,
    pub(super) streams: Streams,
}

impl Client {
    pub(super) fn dial(session: &Session, hello: &Hello, timeout: Duration) -> Result<Self, Error> {
        let mut socket =
            SocketTransport::builder().settings(protocol::socket_settings()).build()?;
        let options = ConnectOptions::default().with_payload(hello.encode()).with_timeout(timeout);
        Ok(Self {
            connection: socket.connect(&session.daemon_address(), &options)?,
            socket,
            outbox: Outbox::default(),
            events: Vec::new(),
            last_number: 0,
            job: None,
            waiters: Waiters::default(),
            has_failed: Arc::default(),
            info: None,
            survives: false,
            end: None,
            failed_rank: None,
            answers: BTreeMap::new(),
            fences: Fences::default(),
            streams: Streams::default(),
        })
    }

    /// A number for a new stream or request. The daemon's own are odd.
    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 2;
        self.last_number
    }

    pub(super) fn has_room(&self) -> bool {
        self.outbox.is_empty()
    }

    pub(super) fn send(&mut self, message: Message) {
        if !self.outbox.try_send(&mut self.socket, self.connection, &message) {
            self.outbox.push(message);
        }
        self.socket.flush();
    }

    pub(super) fn close_stream(&mut self, stream: u64, reason: &str) {
        self.send(Control::Close { reason: reason.into() }.message(stream));
    }

    /// Begins to leave the job in order, once all that waits has been sent.
    pub(super) fn leave(&mut self, timeout: Duration) {
        if self.has_room() {
            _ = self.socket.close(self.connection, timeout);
        }
    }

    /// Why nothing can be asked of the daemon any more.
    pub(super) fn check(&self) -> Result<(), Error> {
        match (&self.end, &self.job) {
            (None, _) => Ok(()),
            (Some(End::Lost(reason)), Some(job)) => Err(Error::LifelineLost(match reason {
                EndReason::PeerLost(_) | EndReason::PeerAborted(_) => {
                    format!("the daemon of job {job} is gone")
                }
                reason => format!("the daemon of job {job} is out of reach: {reason}"),
            })),
            (Some(_), _) => Err(Error::ShutDown),
        }
    }

    /// The first failure: a rank's death, or the daemon's.
    pub(super) fn failure(&self) -> Option<Error> {
        let failed_rank =
            self.failed_rank.clone().map(|(rank, how)| Error::CommunicationFailed { rank, how });
        failed_rank.or_else(|| self.check().err().filter(|error| !matches!(error, Error::ShutDown)))
    }

    fn finish(&mut self, end: End) {
        self.end.get_or_insert(end);
        self.outbox = Outbox::default();
        if let Err(error) = self.check() {
            self.streams.end_all(&error.to_string());
        }
    }

    fn handle(&mut self, message: &Message) -> Result<(), String> {
        let (number, control) = (message.tag(), Control::of(message)?);
        if let Some(answer) = self.answers.get_mut(&number) {
            answer.get_or_insert((control, message.payload().clone()));
            return Ok(());
        }
        match control {
            Control::Welcome { job, size, first, end, secret } => {
                let (Ok(job), Ok(secret)) = (job.parse::<JobId>(), Secret::new(secret)) else {
                    return Err("a malformed welcome".into());
                };
                self.job = Some(job.clone());
                self.info = Some(JobInfo { job, size, local: first..end, secret });
            }
            Control::Survives => self.survives = true,
            Control::Open { probe: true, .. } => self.send(Control::Opened.message(number)),
            Control::Open { to, from, .. } => {
                let caller = self.job.as_ref().ok_or("a stream before its welcome")?.caller(from);
                if self.streams.accept(number, caller) {
                    self.send(Control::Opened.message(number));
                } else {
                    self.close_stream(number, &format!("rank {to} has dropped its transport"));
                }
            }
            Control::Opened => self.streams.handle_opened(number),
            Control::Data => {
                if let Err(reason) = self.streams.handle_data(number, message.payload()) {
                    self.close_stream(number, reason);
                }
            }
            Control::Close { reason } => self.streams.handle_close(number, reason),
            Control::Values => self.fences.arriving.push(message.payload().clone()),
            Control::Released => {
                self.fences.values.add_fence(std::mem::take(&mut self.fences.arriving));
                self.fences.released += 1;
            }
            Control::FenceBroken { rank, state, how } => {
                self.fences.broken = Some((rank, state.0, how))
            }
            Control::State { rank, how, .. } => _ = self.failed_rank.get_or_insert((rank, how)),
            // The caller gave up waiting for it.
            Control::Done | Control::Taken | Control::Refused { .. } => {}
            _ => return Err("a message that only a daemon takes".into()),
        }
        Ok(())
    }
}

impl Drive for Client {
    fn turn(&mut self) -> bool {
        let mut events = std::mem::take(&mut self.events);
        self.socket.poll(&mut events);
        let eventful = !events.is_empty();
        for event in events.drain(..) {
            match event {
                Event::Message { message, .. } => {
                    if let Err(problem) = self.handle(&message) {
                        _ = self.socket.close(self.connection, Duration::ZERO);
                        self.finish(End::Lost(EndReason::Protocol(format!("it sent {problem}"))));
                    }
                }
                Event::Writable { .. } => {
                    while self.outbox.send_next(&mut self.socket, self.connection).is_some() {}
                    self.streams.handle_writable();
                }
                Event::Ended { reason: EndReason::Closed | EndReason::PeerClosed, .. } => {
                    self.finish(End::ShutDown)
                }
                Event::Ended { reason, .. } => self.finish(End::Lost(reason)),
                _ => {}
            }
        }
        self.events = events;
        if eventful {
            self.has_failed.store(self.failure().is_some(), Relaxed);
            self.waiters.wake(None);
        }
        eventful
    }

    fn flush(&mut self) {
        self.socket.flush();
    }

    fn prepare_wait(&mut self) -> Wait {
        self.socket.prepare_wait()
    }

    fn waiters(&mut self) -> &mut Waiters {
        &mut self.waiters
    }
}
