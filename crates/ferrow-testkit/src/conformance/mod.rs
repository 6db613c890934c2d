mod alignment;
mod close;
mod connect;
mod loans;
mod peers;
mod receive_into;
mod rma;
mod send;

use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrow_core::{
    Address, ConnectOptions, ConnectionId, Message, SendError, Transport, TransportFactory,
};

use crate::clock::Clock;
use crate::stage::{NodeId, Stage};

/// A queue or a holder that takes more than this is taken to have no bound.
const MOST_BOUNDED_BYTES: usize = 512 << 20;

type Check = (&'static str, fn(&mut Fixture<'_>));

/// Lists check functions with their names, which are their claims.
macro_rules! checks {
    ($($check:ident),* $(,)?) => {
        pub(super) const CHECKS: &[super::Check] = &[$((stringify!($check), $check)),*];
    };
}
use checks;

/// Holds the transports of `factory` to the contract of [`Transport`], and to that of
/// [`Rma`](ferrow_core::Rma) if they offer it.
///
/// Each call of `address` gives a fresh address to listen at, such as `tcp://127.0.0.1:0`.
/// `clock` is [`RealTime`](crate::RealTime) for anything but a simulator.
///
/// # Panics
/// After all checks have run, with the names of those that failed.
pub fn check_conformance(
    factory: &dyn TransportFactory,
    address: impl FnMut() -> Address,
    clock: impl Clock + Clone + 'static,
) {
    let has_rma = factory.create().expect("making a transport").rma().is_some();
    let rma = if has_rma { rma::CHECKS } else { &[] };
    let all = [
        connect::CHECKS,
        send::CHECKS,
        loans::CHECKS,
        receive_into::CHECKS,
        close::CHECKS,
        peers::CHECKS,
        rma,
    ];
    run(&all.concat(), factory, address, clock);
}

/// Checks that the transports of `factory` deliver every payload [aligned](Message::alignment).
/// Ferrow's own do, but the contract does not require it.
///
/// # Panics
/// As [`check_conformance`] does, whose arguments it takes.
pub fn check_alignment(
    factory: &dyn TransportFactory,
    address: impl FnMut() -> Address,
    clock: impl Clock + Clone + 'static,
) {
    run(alignment::CHECKS, factory, address, clock);
}

fn run(
    checks: &[Check],
    factory: &dyn TransportFactory,
    mut address: impl FnMut() -> Address,
    clock: impl Clock + Clone + 'static,
) {
    let mut failed = Vec::new();
    for &(claim, check) in checks {
        let passed = catch_unwind(AssertUnwindSafe(|| {
            let mut stage = Stage::new(clock.clone());
            let [client, server] =
                [(); 2].map(|()| stage.add(factory.create().expect("making a transport")));
            let listening = stage[server].transport.listen(&address()).expect("listening");
            let address = &mut address;
            check(&mut Fixture { stage, client, server, listening, address, tokens: 0 });
        }));
        failed.extend(passed.is_err().then_some(claim));
    }
    assert!(failed.is_empty(), "the transport does not conform; these claims failed: {failed:#?}");
}

/// What every check starts with: a client, and a server that listens and accepts.
struct Fixture<'a> {
    stage: Stage,
    client: NodeId,
    server: NodeId,
    listening: Address,
    address: &'a mut dyn FnMut() -> Address,
    tokens: u64,
}

impl Fixture<'_> {
    fn client(&mut self) -> &mut dyn Transport {
        &mut *self.stage[self.client].transport
    }

    fn server(&mut self) -> &mut dyn Transport {
        &mut *self.stage[self.server].transport
    }

    /// Has the client send `message`, without a token.
    #[track_caller]
    fn send(&mut self, connection: ConnectionId, message: &Message) {
        self.client().send_owned(connection, message, None).unwrap();
    }

    /// Has `node` send `message` as soon as its queue takes it.
    #[track_caller]
    fn send_when_room(&mut self, node: NodeId, connection: ConnectionId, message: &Message) {
        self.stage.until("there is room", |stage| {
            let result = stage[node].transport.send_owned(connection, message, None);
            assert!(matches!(result, Ok(()) | Err(SendError::Full)), "{result:?}");
            result.is_ok()
        });
    }

    /// Starts a connection from the client.
    fn dial(&mut self, options: &ConnectOptions) -> ConnectionId {
        self.stage[self.client].transport.connect(&self.listening, options).expect("connecting")
    }

    /// Opens a connection, and returns the client's end and the server's.
    fn connect(&mut self) -> (ConnectionId, ConnectionId) {
        self.stage.connect(self.client, self.server, &self.listening, &ConnectOptions::default())
    }

    /// Waits for the server's first request.
    fn request(&mut self) -> ConnectionId {
        self.stage.until("the request arrives", |stage| !stage[self.server].requests().is_empty());
        self.stage[self.server].requests()[0]
    }

    /// Waits until `node` has as many messages as `expected`, and checks that they are those.
    #[track_caller]
    fn expect(&mut self, node: NodeId, connection: ConnectionId, expected: &[Message]) {
        self.stage.until("the messages arrive", |stage| {
            stage[node].received(connection).len() >= expected.len()
        });
        let received = self.stage[node].received(connection);
        assert_eq!(received.len(), expected.len(), "more arrived than was sent");
        let wrong =
            received.iter().zip(expected).position(|(got, sent)| got.borrowed() != sent.borrowed());
        assert_eq!(wrong, None, "the message at this position differs from the one sent");
    }
}

/// A message whose tag is `number`, with bytes that no other number gives.
fn numbered(number: u64, bytes: usize) -> Message {
    let mut payload = vec![0; bytes];
    fastrand::Rng::with_seed(number).fill(&mut payload);
    Message::new(payload).with_tag(number)
}
