use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use ferrow_core::{Address, ConnectOptions, ConnectionId, EndReason, Outcomes, Transport, Wait};

use crate::clock::Clock;
use crate::node::Node;

/// How long a condition has to come true, by the stage's clock.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Names a [`Node`] of a [`Stage`], which is indexed by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(usize);

/// Drives several transports on one thread. As befits a test, its methods panic on failure.
pub struct Stage {
    clock: Box<dyn Clock>,
    nodes: BTreeMap<NodeId, Node>,
    added: usize,
}

impl Stage {
    /// An empty stage that runs by `clock`.
    pub fn new(clock: impl Clock + 'static) -> Self {
        Self { clock: Box::new(clock), nodes: BTreeMap::new(), added: 0 }
    }

    /// The time, by the stage's clock.
    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    /// Puts `transport` on the stage.
    pub fn add(&mut self, transport: Box<dyn Transport>) -> NodeId {
        self.added += 1;
        self.nodes.insert(NodeId(self.added), Node::new(transport));
        NodeId(self.added)
    }

    /// Takes a node off the stage. Dropping it drops its transport.
    pub fn remove(&mut self, node: NodeId) -> Node {
        self.nodes.remove(&node).expect("the node is on the stage")
    }

    /// Polls until `done`, which is asked after every round.
    ///
    /// # Panics
    /// After two minutes, with `what` and the last events.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now() + TIMEOUT;
        if !done(self) && !self.run(deadline, done) {
            let last = self.nodes.iter().map(|(id, node)| (id, node.events.rchunks(8).next()));
            panic!("waited in vain until {what}; the last events: {:#?}", last.collect::<Vec<_>>());
        }
    }

    /// Polls for `duration`, to show that something does not happen.
    pub fn run_for(&mut self, duration: Duration) {
        self.run(self.now() + duration, |_| false);
    }

    fn run(&mut self, deadline: Instant, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        while self.now() < deadline {
            self.awake().for_each(Node::poll);
            if done(self) {
                return true;
            }
            let waits: Vec<_> = self.awake().map(|node| node.transport.prepare_wait()).collect();
            let timers = waits.iter().map(|wait| match wait {
                Wait::PollAgain => Some(self.now()),
                Wait::Sleep { deadline, .. } | Wait::NoDescriptor { deadline } => *deadline,
            });
            self.clock.pass(&waits, timers.flatten().fold(deadline, Instant::min));
        }
        false
    }

    fn awake(&mut self) -> impl Iterator<Item = &mut Node> {
        self.nodes.values_mut().filter(|node| !node.frozen)
    }

    /// Has `server` listen at `address` and `client` connect. Returns the two ends, the client's
    /// first.
    #[track_caller]
    pub fn join(
        &mut self,
        client: NodeId,
        server: NodeId,
        address: &Address,
    ) -> (ConnectionId, ConnectionId) {
        let address = self[server].transport.listen(address).expect("listening");
        self.connect(client, server, &address, &ConnectOptions::default())
    }

    /// Connects `client` to `address`, which leads to `server`. Returns the two ends, the
    /// client's first.
    #[track_caller]
    pub fn connect(
        &mut self,
        client: NodeId,
        server: NodeId,
        address: &Address,
        options: &ConnectOptions,
    ) -> (ConnectionId, ConnectionId) {
        let outgoing = self[client].transport.connect(address, options).expect("connecting");
        self.until("the connection opens", |stage| {
            assert_eq!(stage[client].end_of(outgoing), None, "the connection did not open");
            stage[client].open().contains(&outgoing)
        });
        let incoming = *self[server].requests().last().expect("the server had a request");
        self.until("the server's end opens", |stage| stage[server].open().contains(&incoming));
        (outgoing, incoming)
    }

    /// Waits until `connection` ends, and says how it did.
    #[track_caller]
    pub fn end_of(&mut self, node: NodeId, connection: ConnectionId) -> (EndReason, Outcomes) {
        self.until("the connection ends", |stage| stage[node].end_of(connection).is_some());
        let (reason, outcomes) = self[node].end_of(connection).expect("it has ended");
        (reason.clone(), outcomes)
    }
}

impl Index<NodeId> for Stage {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[&node]
    }
}

impl IndexMut<NodeId> for Stage {
    fn index_mut(&mut self, node: NodeId) -> &mut Node {
        self.nodes.get_mut(&node).expect("the node is on the stage")
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").field("nodes", &self.nodes).finish_non_exhaustive()
    }
}
