//! RMA when things go wrong, on the simulator.

use std::time::Duration;

use ferrow_core::{
    Access, Class, ConnectOptions, ConnectionId, EndReason, Message, Region, RmaError, Token,
    Transfer,
};
use ferrow_testkit::{Faults, NodeId, Simulator, Stage};
use ferrow_wire::Settings;

const SIZE: usize = 600_000;

struct Pair {
    simulator: Simulator,
    stage: Stage,
    initiator: NodeId,
    target: NodeId,
    outgoing: ConnectionId,
    incoming: ConnectionId,
    region: Region,
}

impl Pair {
    /// `direct` says for the initiator and the target whether its network has RMA.
    fn new(seed: u64, direct: [bool; 2], settings: Settings, faults: Faults, class: Class) -> Self {
        let simulator = Simulator::new(seed);
        simulator.set_faults(faults);
        let mut stage = Stage::new(simulator.clone());
        let [initiator, target] = direct.map(|direct| {
            let host = if direct { simulator.host().with_direct_rma() } else { simulator.host() };
            stage.add(host.transport(settings.clone(), None).unwrap())
        });
        let address = stage[target].transport.listen(&"sim://target:1".parse().unwrap()).unwrap();
        let options = ConnectOptions::default().with_class(class);
        let (outgoing, incoming) = stage.connect(initiator, target, &address, &options);
        let region = Region::new(SIZE, Access::ReadWrite).unwrap();
        stage[target].transport.rma().unwrap().register(&region).unwrap();
        Self { simulator, stage, initiator, target, outgoing, incoming, region }
    }

    /// A pair whose initiator has a window on the region.
    fn with_window() -> Self {
        let faults = Faults::default().delay(Duration::from_millis(1));
        let mut pair = Self::new(0, [true; 2], Settings::default(), faults, Class::ReliableOrdered);
        pair.start(&pair.write(1), 0).unwrap();
        pair.finish(0).unwrap();
        pair
    }

    fn write(&self, fill: u8) -> Transfer {
        let notice = Message::new(vec![fill]);
        Transfer::write(self.region.handle(), 0, vec![fill; SIZE]).with_notice(notice)
    }

    fn start(&mut self, transfer: &Transfer, token: u64) -> Result<(), RmaError> {
        let rma = self.stage[self.initiator].transport.rma().unwrap();
        rma.transfer(self.outgoing, transfer, Token(token))
    }

    fn finish(&mut self, token: u64) -> Result<ferrow_core::Bytes, RmaError> {
        let node = self.initiator;
        self.stage.until("it is over", |stage| stage[node].result_of(Token(token)).is_some());
        self.stage[node].result_of(Token(token)).unwrap().clone()
    }
}

#[test]
fn emulated_transfers_survive_cuts_and_each_notice_arrives_once() {
    for seed in 0..6 {
        let settings = Settings::default().max_payload_bytes(10).send_queue_bytes(1);
        let faults =
            Faults::default().delay(Duration::from_micros(500)).partial_io().cut_every(1..200_000);
        let mut pair = Pair::new(seed, [false; 2], settings, faults, Class::ReliableOrdered);
        for round in 1..=3 {
            pair.start(&pair.write(round), round.into()).unwrap();
            pair.finish(round.into()).unwrap();
        }
        pair.start(&Transfer::read(pair.region.handle(), 0, SIZE), 0).unwrap();
        assert!(pair.finish(0).unwrap() == vec![3; SIZE]);
        let local = Region::read_only((0..SIZE).map(|at| (at % 251) as u8).collect::<Vec<_>>());
        let (local, back) = (local.unwrap(), Region::new(SIZE, Access::Read).unwrap());
        pair.start(&Transfer::write_from(pair.region.handle(), 0, &local, 0..SIZE), 4).unwrap();
        pair.finish(4).unwrap();
        pair.start(&Transfer::read_into(pair.region.handle(), 0, &back, 0..SIZE), 5).unwrap();
        pair.finish(5).unwrap();
        assert!(back.into_bytes().unwrap() == local.into_bytes().unwrap());
        let notices = pair.stage[pair.target].received(pair.incoming);
        assert_eq!(notices.iter().map(|notice| notice.payload()[0]).collect::<Vec<_>>(), [1, 2, 3]);
        let counters = pair.stage[pair.initiator].transport.counters(pair.outgoing).unwrap();
        assert!(counters.reconnects > 3);
    }
}

#[test]
fn a_direct_transfer_bypasses_the_stream_and_is_interrupted_with_it() {
    let mut pair = Pair::with_window();
    let transport = &pair.stage[pair.initiator].transport;
    assert!(transport.peer_info(pair.outgoing).unwrap().direct_rma);
    assert!(transport.counters(pair.outgoing).unwrap().bytes_sent < 1000);

    pair.start(&pair.write(2), 1).unwrap();
    pair.simulator.cut();
    assert!(matches!(pair.finish(1), Err(RmaError::Interrupted(_))));
    pair.start(&pair.write(3), 2).unwrap();
    pair.finish(2).unwrap();
    let notices = pair.stage[pair.target].received(pair.incoming);
    assert_eq!(notices.iter().map(|notice| notice.payload()[0]).collect::<Vec<_>>(), [1, 3]);
}

#[test]
fn a_region_without_a_window_is_looked_up_once() {
    let mut pair =
        Pair::new(0, [true, false], Settings::default(), Faults::default(), Class::ReliableOrdered);
    let [first, second, third] = [0, 1, 2].map(|token| {
        pair.start(&Transfer::read(pair.region.handle(), 0, 8), token).unwrap();
        pair.finish(token).unwrap();
        pair.stage[pair.initiator].transport.counters(pair.outgoing).unwrap().bytes_sent
    });
    // A lookup is as long as a request to read.
    assert_eq!((second - first, third - second), (first / 2, first / 2));
}

#[test]
fn a_region_that_is_registered_late_gets_its_window() {
    let mut pair = Pair::with_window();
    pair.region = Region::new(SIZE, Access::ReadWrite).unwrap();
    pair.start(&Transfer::read(pair.region.handle(), 0, 8), 1).unwrap();
    pair.finish(1).unwrap_err();
    pair.stage[pair.target].transport.rma().unwrap().register(&pair.region).unwrap();
    pair.start(&pair.write(2), 2).unwrap();
    pair.finish(2).unwrap();
    let counters = pair.stage[pair.initiator].transport.counters(pair.outgoing).unwrap();
    assert!(counters.bytes_sent < 1000);
}

#[test]
fn a_peer_that_keeps_its_window_loses_its_connection() {
    let mut pair = Pair::with_window();
    let (target, handle) = (pair.target, pair.region.handle());
    // Without credit the initiator stays alive, and never hears that it should let go.
    pair.stage[pair.initiator].transport.set_paused(pair.outgoing, true).unwrap();
    let flood = Message::new(vec![0; 20 << 20]);
    pair.stage[target].transport.send_owned(pair.incoming, &flood, None).unwrap();
    let rma = pair.stage[target].transport.rma().unwrap();
    rma.deregister(handle).unwrap();
    assert_eq!(rma.register(&pair.region), Err(RmaError::Deregistering));

    pair.stage.run_for(Duration::from_secs(59));
    assert!(!pair.stage[target].has_deregistered(handle));
    let (reason, _) = pair.stage.end_of(target, pair.incoming);
    assert!(matches!(reason, EndReason::PeerLost(why) if why.contains("deregistered region")));
    pair.stage.until("it is deregistered", |stage| stage[target].has_deregistered(handle));
    assert!(pair.region.into_bytes().is_ok());
}

#[test]
fn two_sides_that_close_with_transfers_under_way_do_not_wait_for_each_other() {
    for direct in [false, true] {
        let faults = Faults::default().delay(Duration::from_millis(1));
        let mut pair =
            Pair::new(1, [direct; 2], Settings::default(), faults, Class::ReliableOrdered);
        let write = pair.write(1);
        let ends = [(pair.initiator, pair.outgoing), (pair.target, pair.incoming)];
        for (node, connection) in ends {
            let rma = pair.stage[node].transport.rma().unwrap();
            rma.register(&pair.region).unwrap();
            rma.transfer(connection, &write, Token(0)).unwrap();
            pair.stage[node].transport.close(connection, Duration::MAX).unwrap();
        }
        for (node, connection) in ends {
            assert_eq!(pair.stage.end_of(node, connection).0, EndReason::Closed);
            assert!(pair.stage[node].result_of(Token(0)).is_some());
        }
    }
}

#[test]
fn what_can_be_told_at_once_is_refused_at_once() {
    let small = Settings::default().max_payload_bytes(4);
    let mut pair =
        Pair::new(0, [false; 2], small.clone(), Faults::default(), Class::ReliableOrdered);
    let handle = pair.region.handle();
    let huge = pair.start(&Transfer::read(handle, 0, usize::MAX), 0);
    assert!(matches!(huge, Err(RmaError::Limit(why)) if why.contains("limit is 2147483648")));
    let wordy = pair.start(&Transfer::read(handle, 0, 1).with_notice(Message::new("wordy")), 0);
    assert!(matches!(wordy, Err(RmaError::Notice(_))));

    let mut pair = Pair::new(0, [false; 2], small, Faults::default(), Class::Unreliable);
    assert_eq!(pair.start(&pair.write(1), 0), Err(RmaError::Unsupported));
}
