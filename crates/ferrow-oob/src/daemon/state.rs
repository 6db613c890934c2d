//! A daemon's state, and the dispatch of transport events and control messages.

use std::time::Duration;
use std::{io, mem};

use ferrow_core::{EndReason, Event, Message};

use super::DaemonEvent;
use super::connections::{ConnectionKey, Connections, Kind, Side};
use super::fence::Fence;
use super::ranks::Rank;
use super::survival::Survival;
use crate::protocol::{self, Control, Error, Hello, JobInfo, PeerState};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct State {
    pub(super) info: JobInfo,
    pub(super) connections: Connections,
    pub(super) ranks: Vec<Rank>,
    pub(super) fence: Fence,
    /// The first rank that died, which those who connect later are told of.
    pub(super) first_failure: Option<Message>,
    /// Only if the job goes on when a rank dies.
    pub(super) survival: Option<Survival>,
    pub(super) is_closing: bool,
    pub(super) reports: Vec<DaemonEvent>,
}

/// What a process or a linked daemon did wrong, in words that follow "it sent".
pub(super) type Violation = String;

impl State {
    pub(super) fn new(info: JobInfo, connections: Connections) -> Self {
        let state = |rank| match info.local.contains(&rank) {
            true => PeerState::Expected,
            false => PeerState::Unserved,
        };
        Self {
            ranks: (0..info.size).map(state).map(Rank::new).collect(),
            fence: Fence::new(info.size),
            info,
            connections,
            first_failure: None,
            survival: None,
            is_closing: false,
            reports: Vec::new(),
        }
    }

    pub(super) fn poll(&mut self, events: &mut Vec<Event>) -> Result<(), Error> {
        for side in [Side::Processes, Side::Links] {
            self.connections.poll(side, events);
            events.drain(..).try_for_each(|event| self.handle(side, event))?;
        }
        Ok(())
    }

    pub(super) fn is_over(&mut self) -> bool {
        self.connections.transport(Side::Processes).is_none()
            || self.is_closing && self.connections.all.is_empty()
    }

    pub(super) fn shut_down(&mut self) {
        if mem::replace(&mut self.is_closing, true) {
            return;
        }
        for id in Vec::from_iter(self.connections.all.keys().copied()) {
            self.connections.close(id, SHUTDOWN_TIMEOUT);
        }
    }

    pub(super) fn handle(&mut self, side: Side, event: Event) -> Result<(), Error> {
        let id = |connection| ConnectionKey(side, connection);
        match event {
            Event::Requested { connection, payload } => self.admit(id(connection), &payload),
            Event::Connected { connection } if side == Side::Links => {
                self.handle_link_opened(id(connection))
            }
            Event::Message { connection, message } => {
                if let Err(violation) = self.handle_message(id(connection), &message) {
                    self.disconnect(id(connection), &violation);
                }
            }
            Event::Writable { connection } => self.connections.handle_writable(id(connection)),
            Event::Ended { connection, reason, .. } => self.handle_end(id(connection), &reason),
            Event::TurnedAway { reason, .. } => self.report_rejection(reason.to_string()),
            Event::EndpointFailed { reason } if side == Side::Processes => {
                return Err(Error::io("serve the job's processes", io::Error::other(reason)));
            }
            _ => {}
        }
        Ok(())
    }

    fn report_rejection(&mut self, reason: String) {
        self.reports.push(DaemonEvent::TurnedAway { reason });
    }

    fn admit(&mut self, id: ConnectionKey, payload: &[u8]) {
        let hello = self.check_hello(id.0, payload);
        let Some(transport) = self.connections.transport(id.0) else { return };
        let (kind, rank) = match hello {
            Err(reason) => {
                _ = transport.reject(id.1, &reason);
                return self.report_rejection(reason);
            }
            Ok(_) if transport.accept(id.1).is_err() => return,
            Ok(Hello::Link) => return,
            Ok(Hello::Daemon) => (Kind::Daemon, None),
            Ok(Hello::Application { rank }) => (Kind::Application(Vec::new()), rank),
        };
        self.connections.add(id, kind);
        let JobInfo { job, size, local, secret } = &self.info;
        let (job, size, secret) = (job.to_string(), *size, secret.expose().into());
        let welcome = Control::Welcome { job, size, first: local.start, end: local.end, secret };
        self.connections.send_control(id, 0, &welcome);
        if self.survival.is_some() {
            self.connections.send_control(id, 0, &Control::Survives);
        }
        if let Some(failure) = &self.first_failure {
            self.connections.send(id, failure);
        }
        if let Some(rank) = rank {
            self.grant(id, rank);
        }
    }

    fn check_hello(&self, side: Side, payload: &[u8]) -> Result<Hello, String> {
        let hello = Hello::decode(payload)?;
        if self.is_closing {
            return Err(Error::ShutDown.to_string());
        }
        if (side == Side::Links) != (hello == Hello::Link) {
            return Err("processes use a daemon's socket, and daemons its link address".into());
        }
        if let Hello::Application { rank: Some(rank) } = hello {
            match self.answer_claim(rank) {
                Control::Taken => return Err(format!("rank {rank} is held by another process")),
                Control::Refused { reason } => return Err(reason),
                _ => {}
            }
        }
        Ok(hello)
    }

    fn handle_message(&mut self, from: ConnectionKey, message: &Message) -> Result<(), Violation> {
        let Some(connection) = self.connections.all.get(&from) else { return Ok(()) };
        let (number, payload) = (message.tag(), message.payload());
        match (Control::of(message)?, &connection.kind) {
            (Control::Serving { job, size, first, end }, Kind::Link(None)) => {
                self.handle_serving(from, &job, size, first..end)?
            }
            (_, Kind::Link(None)) => return Err("a message before it named its ranks".into()),
            (Control::Open { to, from: caller, probe }, _) => {
                self.handle_open((from, number), to, caller, probe)?
            }
            (Control::Opened, _) => self.handle_opened((from, number)),
            (Control::Data, _) => self.handle_data((from, number), payload),
            (Control::Close { reason }, _) => self.handle_close((from, number), &reason),
            (Control::Enter { rank }, _) if self.holds_rank(from, rank) => {
                self.handle_enter(rank, payload)?
            }
            (Control::State { rank, state, how }, Kind::Link(_)) if self.holds_rank(from, rank) => {
                self.set_state(rank, state.0, &how)
            }
            (Control::Claim { rank }, Kind::Application(_)) => {
                let answer = self.answer_claim(rank);
                self.connections.send_control(from, number, &answer);
                if answer == Control::Done {
                    self.grant(from, rank);
                }
            }
            (Control::Claim { .. }, Kind::Daemon) => {
                let reason = "a daemon has no rank".into();
                self.connections.send_control(from, number, &Control::Refused { reason });
            }
            (Control::Ping, Kind::Application(_) | Kind::Daemon) => {
                self.connections.send_control(from, number, &Control::Done)
            }
            (Control::Leaving, Kind::Application(held)) => {
                self.reports.extend(held.iter().map(|&rank| DaemonEvent::Leaving { rank }));
                self.connections.send_control(from, number, &Control::Done);
            }
            (Control::List, _) if connection.outbox.bytes() > super::relay::BACKLOG_LIMIT_BYTES => {
                return Err("requests without reading the answers".into());
            }
            (Control::List, Kind::Application(_) | Kind::Daemon) => {
                let states = protocol::encode_states(self.ranks.iter().map(|rank| rank.state));
                self.connections.send(from, &Control::Done.with_payload(number, states));
            }
            _ => return Err("a message that is not its to send".into()),
        }
        Ok(())
    }

    fn disconnect(&mut self, id: ConnectionKey, violation: &str) {
        self.connections.close(id, Duration::ZERO);
        self.report_rejection(format!("a caller was cut off: it sent {violation}"));
        self.remove_connection(id, Some(&format!("was cut off: it sent {violation}")));
    }

    fn handle_end(&mut self, id: ConnectionKey, reason: &EndReason) {
        let in_order = matches!(reason, EndReason::Closed | EndReason::PeerClosed);
        let how = match id.0 {
            _ if in_order || self.is_closing => return self.remove_connection(id, None),
            Side::Processes => "ended without leaving the job".into(),
            Side::Links => format!("was lost with its daemon: {reason}"),
        };
        let unopened = self.connections.all.get(&id).is_none_or(|it| it.kind == Kind::Link(None));
        if id.0 == Side::Links && unopened && *reason != EndReason::Aborted {
            self.reports.push(DaemonEvent::LinkFailed { reason: reason.to_string() });
        }
        self.remove_connection(id, Some(&how));
    }
}
