//! Any bytes, as what processes and other daemons send to a daemon.
//!
//! The input is steps. Each is a byte that picks a caller and what it does, a tag, the lengths of
//! metadata and of a payload in a byte each, and then those. A caller that is not connected sends
//! its metadata as its greeting.

use std::sync::Arc;
use std::time::Duration;

use ferrow_core::{
    Address, Bytes, ConnectOptions, ConnectionId, Counters, EndReason, Error, Event, Message,
    MessageRef, PeerInfo, Secret, SendError, Token, Transport, Wait,
};
use parking_lot::Mutex;

use super::DaemonEvent;
use super::connections::{ConnectionKey, Connections, Kind, OtherEnd, Side};
use super::state::State;
use crate::protocol::{
    Control, Hello, JobInfo, PeerState, WireState, values::Values, values::append_pair,
};

/// The last two callers are daemons.
const CALLERS: usize = 6;
const LEAVES: u8 = 0x40;
const DIES: u8 = 0x80;

/// Checks that the daemon's tables agree after every step, and that all it says can be read. Says
/// whether nobody was turned away.
pub fn check(mut input: &[u8]) -> bool {
    let (job, secret) = ("j".parse().unwrap(), Secret::from_key([7; 32]));
    let recorder = Recorder::default();
    let connections =
        Connections::new(Box::new(recorder.clone()), Some(Box::new(recorder.clone())));
    let mut state = State::new(JobInfo { job, size: 3, local: 0..2, secret }, connections);
    let (mut callers, mut connections) = ([None; CALLERS], (0..).map(ConnectionId::from_raw));
    while let [step, tag, metadata, payload, ref rest @ ..] = *input
        && let Some((metadata, rest)) = rest.split_at_checked(metadata.into())
        && let Some((payload, rest)) = rest.split_at_checked(payload.into())
    {
        input = rest;
        let caller = usize::from(step % LEAVES) % CALLERS;
        let side = if caller < CALLERS - 2 { Side::Processes } else { Side::Links };
        let [metadata, payload] = [metadata, payload].map(Bytes::copy_from_slice);
        let known = callers[caller]
            .filter(|&it| state.connections.all.contains_key(&ConnectionKey(side, it)));
        let connection = *callers[caller].insert(known.or_else(|| connections.next()).unwrap());
        let event = match step {
            _ if known.is_none() && side == Side::Links => Event::Connected { connection },
            _ if known.is_none() => Event::Requested { connection, payload: metadata },
            DIES.. => ended(connection, EndReason::PeerRestarted),
            LEAVES.. => ended(connection, EndReason::PeerClosed),
            _ => {
                let message = Message::new(payload).with_metadata(metadata).with_tag(tag.into());
                Event::Message { connection, message }
            }
        };
        state.handle(side, event).unwrap();
        check_tables(&state);
        recorder.0.lock().drain(..).for_each(|message| read_as_process(&message));
    }

    let is_refusal = |reports: &DaemonEvent| {
        matches!(reports, DaemonEvent::TurnedAway { .. } | DaemonEvent::LinkFailed { .. })
    };
    let is_sound = !state.reports.iter().any(is_refusal);
    for ConnectionKey(side, connection) in Vec::from_iter(state.connections.all.keys().copied()) {
        state.handle(side, ended(connection, EndReason::PeerClosed)).unwrap();
        check_tables(&state);
    }
    assert!(state.connections.all.is_empty());
    is_sound
}

/// Two ranks and a linked daemon's third, which open streams and pass a fence.
pub fn samples() -> Vec<Vec<u8>> {
    let step = |caller: u8, tag: u8, metadata: &[u8], payload: &[u8]| {
        [&[caller, tag, metadata.len() as u8, payload.len() as u8], metadata, payload].concat()
    };
    let control =
        |caller, tag, control: Control| step(caller, tag, control.message(0).metadata(), b"");
    let enter = |caller, rank| {
        let mut entry = Vec::new();
        append_pair(&mut entry, "k", &[caller]);
        step(caller, 0, Control::Enter { rank }.message(0).metadata(), &entry)
    };
    let steps = [
        step(0, 0, &Hello::Application { rank: Some(0) }.encode(), b""),
        control(0, 2, Control::Open { to: 1, from: None, probe: false }),
        step(1, 0, &Hello::Application { rank: None }.encode(), b""),
        control(1, 2, Control::Claim { rank: 1 }),
        control(1, 3, Control::Opened),
        control(0, 2, Control::Data),
        step(4, 0, b"", b""),
        control(4, 0, Control::Serving { job: "j".into(), size: 3, first: 2, end: 3 }),
        control(
            4,
            0,
            Control::State { rank: 2, state: WireState(PeerState::Connected), how: String::new() },
        ),
        control(4, 2, Control::Open { to: 0, from: Some(2), probe: true }),
        control(0, 4, Control::Open { to: 2, from: None, probe: false }),
        enter(0, 0),
        enter(4, 2),
        enter(1, 1),
        step(2, 0, &Hello::Daemon.encode(), b""),
        control(2, 2, Control::List),
        control(0, 2, Control::Close { reason: String::new() }),
        control(0, 6, Control::Leaving),
        step(1 | DIES, 0, b"", b""),
    ];
    vec![steps.concat()]
}

fn ended(connection: ConnectionId, reason: EndReason) -> Event {
    Event::Ended { connection, reason, outcomes: Default::default() }
}

fn check_tables(state: &State) {
    let other_end = |(id, number): &(_, _)| &state.connections.all[id].streams[number].other_end;
    for (&id, connection) in &state.connections.all {
        for (&number, stream) in &connection.streams {
            let end = (id, number);
            assert!(match stream.other_end {
                OtherEnd::Waiting(rank) => state.ranks[rank as usize].waiting.contains_key(&end),
                OtherEnd::Joined(other) =>
                    matches!(other_end(&other), OtherEnd::Joined(it) if *it == end),
            });
        }
    }
    for (number, rank) in (0..).zip(&state.ranks) {
        let holders =
            state.connections.all.iter().filter(|(_, connection)| match &connection.kind {
                Kind::Application(held) => held.contains(&number),
                Kind::Link(served) => served.as_ref().is_some_and(|it| it.contains(&number)),
                Kind::Daemon => false,
            });
        assert!(holders.map(|(&id, _)| id).eq(rank.via), "rank {number} has other holders");
        assert!(rank.waiting.is_empty() || rank.state == PeerState::Expected);
        assert!(rank.waiting.keys().all(|end| matches!(other_end(end), OtherEnd::Waiting(_))));
    }
    assert!(
        (0..state.info.size).any(|rank| state.fence.entry(rank).is_none()),
        "a fence is overdue"
    );
}

/// A search of a fence's values must find what their index does.
fn read_as_process(message: &Message) {
    if Control::of(message).unwrap() == Control::Values {
        let mut values = Values::default();
        values.add_fence(vec![message.payload().clone()]);
        let searched = [0, 1, 2].map(|rank| values.get(rank, "k"));
        values.add_fence(vec![Bytes::new()]);
        assert_eq!([0, 1, 2].map(|rank| values.get(rank, "k")), searched);
    }
}

/// A transport that takes everything, and keeps what is sent.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<Message>>>);

#[rustfmt::skip]
impl Transport for Recorder {
    fn send_owned(&mut self, _: ConnectionId, message: &Message, _: Option<Token>) -> Result<(), SendError> {
        self.0.lock().push(message.clone());
        Ok(())
    }
    fn accept(&mut self, _: ConnectionId) -> Result<(), Error> { Ok(()) }
    fn reject(&mut self, _: ConnectionId, _: &str) -> Result<(), Error> { Ok(()) }
    fn set_paused(&mut self, _: ConnectionId, _: bool) -> Result<(), Error> { Ok(()) }
    fn close(&mut self, _: ConnectionId, _: Duration) -> Result<(), Error> { Ok(()) }
    fn flush(&mut self) {}
    fn poll(&mut self, _: &mut Vec<Event>) {}
    fn prepare_wait(&mut self) -> Wait { Wait::PollAgain }
    fn peer_info(&self, _: ConnectionId) -> Option<PeerInfo> { None }
    fn counters(&self, _: ConnectionId) -> Option<Counters> { None }
    fn listen(&mut self, _: &Address) -> Result<Address, Error> { unreachable!() }
    fn connect(&mut self, _: &Address, _: &ConnectOptions) -> Result<ConnectionId, Error> { unreachable!() }
    fn peer(&mut self, _: &Address, _: &ConnectOptions) -> Result<ConnectionId, Error> { unreachable!() }
    fn send(&mut self, _: ConnectionId, _: MessageRef<'_>, _: Option<Token>) -> Result<(), SendError> { unreachable!() }
}

#[test]
fn no_caller_can_make_the_daemons_tables_disagree() {
    ferrow_testkit::check_mutants(&samples(), 3000, check);
}
