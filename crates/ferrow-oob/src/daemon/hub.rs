//! All that a daemon knows, and which part of it each event goes to.

use std::ops::Range;
use std::time::Duration;
use std::{io, mem};

use ferrow_core::{EndReason, Event, Message, Secret};

use super::News;
use super::fence::Fence;
use super::parties::{Kind, Parties, PartyId, Side};
use super::ranks::Rank;
use crate::protocol::{self, Greeting, Note};
use crate::{Error, JobId, PeerState};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Terms {
    pub(super) job: JobId,
    pub(super) size: u32,
    pub(super) own: Range<u32>,
    pub(super) secret: Secret,
}

pub(super) struct Hub {
    pub(super) terms: Terms,
    pub(super) parties: Parties,
    pub(super) ranks: Vec<Rank>,
    pub(super) fence: Fence,
    /// The first rank that died, which those who connect later are told of.
    pub(super) first_death: Option<Message>,
    pub(super) is_closing: bool,
    pub(super) news: Vec<News>,
}

/// What a party did wrong, as it follows "it sent".
pub(super) type Breach = String;

impl Hub {
    pub(super) fn new(terms: Terms, parties: Parties) -> Self {
        let state = |rank| match terms.own.contains(&rank) {
            true => PeerState::Expected,
            false => PeerState::Unserved,
        };
        Self {
            ranks: (0..terms.size).map(state).map(Rank::new).collect(),
            fence: Fence::new(terms.size),
            terms,
            parties,
            first_death: None,
            is_closing: false,
            news: Vec::new(),
        }
    }

    pub(super) fn turn(&mut self, events: &mut Vec<Event>) -> Result<(), Error> {
        for side in [Side::Processes, Side::Links] {
            self.parties.poll(side, events);
            events.drain(..).try_for_each(|event| self.handle(side, event))?;
        }
        Ok(())
    }

    pub(super) fn is_over(&mut self) -> bool {
        self.parties.transport(Side::Processes).is_none()
            || self.is_closing && self.parties.all.is_empty()
    }

    pub(super) fn shut_down(&mut self) {
        if mem::replace(&mut self.is_closing, true) {
            return;
        }
        for id in Vec::from_iter(self.parties.all.keys().copied()) {
            self.parties.close(id, SHUTDOWN_TIMEOUT);
        }
    }

    pub(super) fn handle(&mut self, side: Side, event: Event) -> Result<(), Error> {
        let id = |connection| PartyId(side, connection);
        match event {
            Event::Requested { connection, payload } => self.admit(id(connection), &payload),
            Event::Connected { connection } if side == Side::Links => {
                self.greet_link(id(connection))
            }
            Event::Message { connection, message } => {
                if let Err(breach) = self.handle_message(id(connection), &message) {
                    self.cut_off(id(connection), &breach);
                }
            }
            Event::Writable { connection } => self.parties.handle_room(id(connection)),
            Event::Ended { connection, reason, .. } => self.handle_end(id(connection), &reason),
            Event::TurnedAway { reason, .. } => self.turn_away(reason.to_string()),
            Event::EndpointFailed { reason } if side == Side::Processes => {
                return Err(Error::io("serve the job's processes", io::Error::other(reason)));
            }
            _ => {}
        }
        Ok(())
    }

    fn turn_away(&mut self, reason: String) {
        self.news.push(News::TurnedAway { reason });
    }

    fn admit(&mut self, id: PartyId, payload: &[u8]) {
        let greeting = self.vet(id.0, payload);
        let Some(transport) = self.parties.transport(id.0) else { return };
        let (kind, rank) = match greeting {
            Err(reason) => {
                _ = transport.reject(id.1, &reason);
                return self.turn_away(reason);
            }
            Ok(_) if transport.accept(id.1).is_err() => return,
            Ok(Greeting::Link) => return,
            Ok(Greeting::Daemon) => (Kind::Voice, None),
            Ok(Greeting::Application { rank }) => (Kind::Application(Vec::new()), rank),
        };
        self.parties.add(id, kind);
        let Terms { job, size, own, secret } = &self.terms;
        let (job, size, secret) = (job.to_string(), *size, secret.expose().into());
        self.parties.tell(
            id,
            0,
            &Note::Welcome { job, size, first: own.start, end: own.end, secret },
        );
        if let Some(death) = &self.first_death {
            self.parties.send(id, death);
        }
        if let Some(rank) = rank {
            self.grant(id, rank);
        }
    }

    fn vet(&self, side: Side, payload: &[u8]) -> Result<Greeting, String> {
        let greeting = Greeting::decode(payload)?;
        if self.is_closing {
            return Err(Error::ShutDown.to_string());
        }
        if (side == Side::Links) != (greeting == Greeting::Link) {
            return Err("processes use a daemon's socket, and daemons its link address".into());
        }
        if let Greeting::Application { rank: Some(rank) } = greeting {
            match self.answer_claim(rank) {
                Note::Taken => return Err(format!("rank {rank} is held by another process")),
                Note::Refused { reason } => return Err(reason),
                _ => {}
            }
        }
        Ok(greeting)
    }

    fn handle_message(&mut self, from: PartyId, message: &Message) -> Result<(), Breach> {
        let Some(party) = self.parties.all.get(&from) else { return Ok(()) };
        let (number, payload) = (message.tag(), message.payload());
        match (Note::of(message)?, &party.kind) {
            (Note::Serving { job, size, first, end }, Kind::Link(None)) => {
                self.handle_serving(from, &job, size, first..end)?
            }
            (_, Kind::Link(None)) => return Err("a message before it named its ranks".into()),
            (Note::Open { to, from: caller, probe }, _) => {
                self.handle_open((from, number), to, caller, probe)?
            }
            (Note::Opened, _) => self.handle_opened((from, number)),
            (Note::Data, _) => self.handle_data((from, number), payload),
            (Note::Close { reason }, _) => self.end_stream((from, number), &reason),
            (Note::Enter { rank }, _) if self.speaks_for(from, rank) => {
                self.handle_enter(rank, payload)?
            }
            (Note::State { rank, state, how }, Kind::Link(_)) if self.speaks_for(from, rank) => {
                self.set_state(rank, state.0, &how)
            }
            (Note::Claim { rank }, Kind::Application(_)) => {
                let answer = self.answer_claim(rank);
                self.parties.tell(from, number, &answer);
                if answer == Note::Done {
                    self.grant(from, rank);
                }
            }
            (Note::Claim { .. }, Kind::Voice) => {
                let reason = "a daemon has no rank".into();
                self.parties.tell(from, number, &Note::Refused { reason });
            }
            (Note::Ping, Kind::Application(_) | Kind::Voice) => {
                self.parties.tell(from, number, &Note::Done)
            }
            (Note::Leaving, Kind::Application(held)) => {
                self.news.extend(held.iter().map(|&rank| News::Leaving { rank }));
                self.parties.tell(from, number, &Note::Done);
            }
            (Note::List, _) if party.outbox.bytes() > super::relay::BACKLOG_LIMIT_BYTES => {
                return Err("requests without reading the answers".into());
            }
            (Note::List, Kind::Application(_) | Kind::Voice) => {
                let states = protocol::encode_states(self.ranks.iter().map(|rank| rank.state));
                self.parties.send(from, &Note::Done.carrying(number, states));
            }
            _ => return Err("a message that is not its to send".into()),
        }
        Ok(())
    }

    fn cut_off(&mut self, id: PartyId, breach: &str) {
        self.parties.close(id, Duration::ZERO);
        self.turn_away(format!("a caller was cut off: it sent {breach}"));
        self.part(id, Some(&format!("was cut off: it sent {breach}")));
    }

    fn handle_end(&mut self, id: PartyId, reason: &EndReason) {
        let in_order = matches!(reason, EndReason::Closed | EndReason::PeerClosed);
        let how = match id.0 {
            _ if in_order || self.is_closing => return self.part(id, None),
            Side::Processes => "ended without leaving the job".into(),
            Side::Links => format!("was lost with its daemon: {reason}"),
        };
        let unopened = self.parties.all.get(&id).is_none_or(|it| it.kind == Kind::Link(None));
        if id.0 == Side::Links && unopened && *reason != EndReason::Aborted {
            self.news.push(News::LinkFailed { reason: reason.to_string() });
        }
        self.part(id, Some(&how));
    }
}
