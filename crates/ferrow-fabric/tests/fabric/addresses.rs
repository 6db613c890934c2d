//! Addresses that work, addresses that cannot, and the fabric among other transports.

use std::io::Write;
use std::net::TcpStream;

use ferrow_core::{
    Access, Address, ConnectOptions, EndReason, Error, Message, Region, Secret, Transfer,
    TransportFactory,
};
use ferrow_fabric::{FabricBuilder, SCHEME_PREFIX, Settings, survey};
use ferrow_runtime::{Route, Router};
use ferrow_socket::{SocketBuilder, SocketTransport};
use ferrow_testkit::{RealTime, check_conformance};

use crate::{noise, pair};

on_every_provider![a_name_reaches_a_listener_and_a_wrong_secret_does_not];

pub(crate) fn sockets_and_fabric() -> SocketBuilder {
    SocketTransport::builder().guest(SCHEME_PREFIX, || FabricBuilder::new().network())
}

fn refusal(address: &str) -> Error {
    FabricBuilder::new().build().unwrap().listen(&address.parse().unwrap()).unwrap_err()
}

fn respelled(address: &Address, from: &str, to: &str) -> Address {
    address.to_string().replace(from, to).parse().unwrap()
}

#[test]
fn an_address_that_cannot_work_says_why_and_lists_tcp_and_the_others() {
    for (address, hint) in [
        ("ofi+warp://127.0.0.1:0", "has no warp here"),
        ("ofi+warp://127.0.0.1:0", "tcp (msg, rdm)"),
        ("ofi+shm+msg://127.0.0.1:0", "shm (rdm)"),
        ("ofi++rdm://127.0.0.1:0", "tcp (msg, rdm)"),
        ("ofi+tcp+dgram://127.0.0.1:0", "write +msg or +rdm"),
        ("ofi+shm:///run/name", "write ofi+shm://HOST:PORT"),
        ("tcp://127.0.0.1:0", "ofi+PROVIDER"),
        ("ofi+tcp://0.0.0.0:0", "without a shared secret"),
    ] {
        let message = refusal(address).to_string();
        assert!(message.contains(hint), "{message}");
    }
    let found = survey().unwrap().providers;
    assert!(found.iter().any(|it| it.name == "tcp" && it.msg && it.rdm), "{found:?}");
}

fn a_name_reaches_a_listener_and_a_wrong_secret_does_not(address: &Address) {
    let with = |secret| FabricBuilder::new().secret(Secret::new(secret).unwrap());
    let (mut stage, [client, server]) = pair(&with("open sesame"));
    let named =
        respelled(&stage[server].transport.listen(address).unwrap(), "127.0.0.1", "localhost");
    stage.connect(client, server, &named, &ConnectOptions::default());

    let stranger = stage.add(with("open barley").create().unwrap());
    let dial = stage[stranger].transport.connect(&named, &ConnectOptions::default()).unwrap();
    let (reason, _) = stage.end_of(stranger, dial);
    assert!(matches!(reason, EndReason::Unauthorized(_)), "{reason:?}");
}

#[test]
fn on_tcp_a_caller_of_another_kind_is_refused_and_the_listener_goes_on() {
    for (listens, calls) in [("tcp+rdm", "tcp+msg"), ("tcp+msg", "tcp+rdm"), ("tcp+rdm", "shm")] {
        let (mut stage, [client, server]) = pair(&FabricBuilder::new());
        let address = format!("ofi+{listens}://127.0.0.1:0").parse().unwrap();
        let bound = stage[server].transport.listen(&address).unwrap();
        let mut lost = TcpStream::connect(bound.host_and_port().unwrap()).unwrap();
        lost.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n").unwrap();

        let wrong = respelled(&bound, listens, calls);
        let dial = stage[client].transport.connect(&wrong, &ConnectOptions::default()).unwrap();
        let (reason, _) = stage.end_of(client, dial);
        assert!(
            reason.to_string().contains("same provider and type of endpoint"),
            "{calls}: {reason}"
        );
        stage.connect(client, server, &bound, &ConnectOptions::default());
    }
}

#[test]
fn one_transport_carries_tcp_sockets_and_fabrics_at_once() {
    let (mut stage, [client, server]) = pair(&sockets_and_fabric());
    let message = Message::new(noise(300_000)).with_metadata(noise(9));
    let ends = ["tcp", "ofi+tcp", "ofi+tcp+rdm"].map(|scheme| {
        (scheme, stage.join(client, server, &format!("{scheme}://127.0.0.1:0").parse().unwrap()))
    });
    for (scheme, (outgoing, incoming)) in ends {
        stage[client].transport.send_owned(outgoing, &message, None).unwrap();
        stage.until("it arrives", |stage| !stage[server].received(incoming).is_empty());
        assert!(stage[server].received(incoming)[0].borrowed() == message.borrowed());
        assert_eq!(
            stage[client].transport.peer_info(outgoing).unwrap().direct_rma,
            scheme != "tcp"
        );
    }
}

#[test]
fn on_tcp_a_sleeping_target_takes_many_writes_that_wait_in_its_socket() {
    // With no heartbeats, nothing else would wake it.
    let (mut stage, [client, server]) =
        pair(&sockets_and_fabric().settings(Settings::default().keepalive(None)));
    let (outgoing, _) = stage.join(client, server, &"ofi+tcp://127.0.0.1:0".parse().unwrap());
    let region = Region::new(1 << 20, Access::Write).unwrap();
    stage[server].transport.rma().unwrap().register(&region).unwrap();
    let write = Transfer::gather(region.handle(), 0, vec![noise(48 << 10); 21]);
    (0..20).for_each(|_| _ = crate::rma::run(&mut stage, (client, outgoing), &write).unwrap());
}

#[test]
fn a_router_with_a_fabric_route_conforms_on_tcp() {
    let router = || {
        let sockets = Route::new("sockets", 2, SocketTransport::builder().create()?);
        let routes = [sockets, Route::new("fabric", 1, FabricBuilder::new().create()?)];
        Ok(Box::new(Router::new(routes)?) as _)
    };
    check_conformance(&router, || "ofi+tcp://127.0.0.16:0".parse().unwrap(), RealTime);
}
