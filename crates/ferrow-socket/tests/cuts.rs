//! Real TCP connections, broken by a proxy.

use std::time::Duration;

use ferrow_core::{ConnectOptions, ConnectionId, Message, Secret};
use ferrow_socket::{Settings, SocketTransport};
use ferrow_testkit::{Cut, NodeId, Proxy, RealTime, Stage};

struct Scene {
    stage: Stage,
    proxy: Proxy,
    ends: [(NodeId, ConnectionId); 2],
}

fn connect_through(settings: Settings, plan: impl FnMut() -> Cut + Send + 'static) -> Scene {
    let mut stage = Stage::new(RealTime);
    let builder = SocketTransport::builder().settings(settings).secret(Secret::from_key([7; 32]));
    let [client, server] = [(); 2].map(|()| stage.add(Box::new(builder.build().unwrap())));
    let address = stage[server].transport.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    let proxy = Proxy::start(&address, plan).unwrap();
    let (outgoing, incoming) =
        stage.connect(client, server, &proxy.address(), &ConnectOptions::default());
    Scene { stage, proxy, ends: [(client, outgoing), (server, incoming)] }
}

impl Scene {
    /// Sends `messages` both ways, and checks that exactly those arrive and are acknowledged.
    fn exchange(&mut self, messages: &[Message]) {
        for (node, connection) in self.ends {
            for message in messages {
                self.stage[node].transport.send_owned(connection, message, None).unwrap();
            }
        }
        let ends = self.ends;
        self.stage.until("all is acknowledged", |stage| {
            ends.iter().all(|(node, connection)| {
                stage[*node].transport.counters(*connection).unwrap().queued_messages == 0
            })
        });
        for (node, connection) in ends {
            let received = self.stage[node].received(connection).iter().map(Message::borrowed);
            assert!(received.eq(messages.iter().map(Message::borrowed)));
        }
    }
}

fn numbered(count: u64, bytes: usize) -> Vec<Message> {
    let random = |seed| {
        let mut payload = vec![0; bytes];
        fastrand::Rng::with_seed(seed).fill(&mut payload);
        payload
    };
    (0..count).map(|number| Message::new(random(number)).with_tag(number)).collect()
}

#[test]
fn a_cut_at_any_offset_in_either_direction_leaves_no_gap_and_no_duplicate() {
    // Each direction carries at least 148 bytes of handshake and 240 of records.
    for offset in 1..=388 {
        for cut in [Cut::after(offset, u64::MAX), Cut::after(u64::MAX, offset)] {
            let mut first = Some(cut);
            let mut scene =
                connect_through(Settings::default(), move || first.take().unwrap_or(Cut::NEVER));
            scene.exchange(&numbered(8, 4));
            scene.stage.until("the cut is counted", |_| scene.proxy.cuts() == 1);
            assert_eq!(scene.stage[scene.ends[1].0].requests().len(), 1);
        }
    }
}

#[test]
fn a_bit_that_is_flipped_anywhere_after_the_hellos_changes_nothing_that_is_delivered() {
    for offset in 113..=388 {
        for cut in [Cut::after(offset, u64::MAX), Cut::after(u64::MAX, offset)] {
            let mut first = Some(cut.flipping_a_bit());
            let mut scene =
                connect_through(Settings::default(), move || first.take().unwrap_or(Cut::NEVER));
            scene.exchange(&numbered(8, 4));
            scene.stage.until("the bit is flipped", |_| scene.proxy.cuts() == 1);
        }
    }
}

#[test]
fn messages_larger_than_any_socket_lasts_get_through() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut scene = connect_through(Settings::default(), move || {
        Cut::after(random.u64(1..100_000), random.u64(1..100_000))
    });
    scene.exchange(&numbered(3, 1 << 20));
    assert!(scene.proxy.cuts() > 30);
}

#[test]
fn a_peer_that_returns_takes_over_from_its_socket_that_still_looks_open() {
    let mut first = Some(Cut::after(1000, u64::MAX).leaving_server_open());
    let never_suspicious = Settings::default().keepalive(None).reconnect_timeout(Duration::MAX);
    let mut scene = connect_through(never_suspicious, move || first.take().unwrap_or(Cut::NEVER));
    scene.exchange(&numbered(20, 100));
    let (server, incoming) = scene.ends[1];
    assert_eq!(scene.stage[server].transport.counters(incoming).unwrap().reconnects, 1);
}
