use std::collections::VecDeque;
use std::time::Instant;

use ferrow_core::{Address, ConnectOptions, ConnectionId, Message, Token};

/// A connection of one route's transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Subflow {
    pub(super) route: usize,
    pub(super) id: ConnectionId,
}

/// The search for a path.
#[derive(Debug)]
pub(super) struct Search {
    pub(super) options: ConnectOptions,
    pub(super) deadline: Instant,
    /// The routes that reach the peer, each with its address there, best first.
    pub(super) candidates: Vec<(usize, Address)>,
    pub(super) tried: usize,
    pub(super) passed_over: Vec<(String, String)>,
}

/// A connection of the router.
#[derive(Debug)]
pub(super) struct Connection {
    pub(super) peer: Address,
    pub(super) subflow: Option<Subflow>,
    /// The subflow, while sends can go straight to it.
    pub(super) direct: Option<Subflow>,
    /// `Some` from a dial until a path is found.
    pub(super) search: Option<Search>,
    pub(super) dialled: bool,
    /// Whether `peer` is a name to find it by, and not just where a caller came from.
    pub(super) named: bool,
    pub(super) shared: bool,
    pub(super) paused: bool,
    pub(super) in_place: bool,
    pub(super) close_by: Option<Instant>,
    /// Sends that no transport has taken yet. So none can have gone by a path that lost.
    pub(super) backlog: VecDeque<(Message, Option<Token>)>,
    pub(super) backlog_bytes: usize,
    pub(super) dropped: u64,
    pub(super) owes_writable: bool,
    /// Ids that were merged into this one, each with the name that it was asked for by.
    pub(super) merged: Vec<(ConnectionId, Address)>,
}

impl Connection {
    pub(super) fn new(peer: Address, shared: bool) -> Self {
        Self {
            peer,
            subflow: None,
            direct: None,
            search: None,
            dialled: false,
            named: false,
            shared,
            paused: false,
            in_place: false,
            close_by: None,
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            dropped: 0,
            owes_writable: false,
            merged: Vec::new(),
        }
    }

    pub(super) fn hold(&mut self, message: Message, token: Option<Token>) {
        self.direct = None;
        self.backlog_bytes += message.footprint();
        self.backlog.push_back((message, token));
    }

    pub(super) fn release_first(&mut self) {
        self.backlog_bytes -=
            self.backlog.pop_front().map_or(0, |(message, _)| message.footprint());
    }
}
