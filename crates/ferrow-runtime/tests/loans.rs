//! Loans and reading in place, through the handles and the router.

use std::time::Duration;

use ferrow_core::{Address, ConnectOptions, Loan, Message, Transport, TransportFactory};
use ferrow_runtime::{Connection, Endpoint, Error, Route, Router};
use ferrow_socket::SocketTransport;
use tempfile::TempDir;

const AMPLE: Duration = Duration::from_secs(100);
const BYTES: usize = 64 << 10;

fn sockets() -> Box<dyn Transport> {
    SocketTransport::builder().create().unwrap()
}

fn endpoint() -> Endpoint {
    Endpoint::new(sockets()).unwrap()
}

fn serve(server: &Endpoint, directory: &TempDir) -> Address {
    server.accept_all().unwrap();
    server.listen(&format!("shm://{}/s", directory.path().display()).parse().unwrap()).unwrap()
}

fn connect(client: &Endpoint, address: &Address) -> Connection {
    client.connect(address, &ConnectOptions::default()).unwrap()
}

/// Both ends of a new connection.
fn join(client: &Endpoint, server: &Endpoint, address: &Address) -> (Connection, Connection) {
    let near = connect(client, address);
    near.send("hello").unwrap();
    (near, server.recv_timeout(AMPLE).unwrap().0)
}

fn filled(loan: Result<Loan, Error>, byte: u8) -> Message {
    let mut loan = loan.unwrap();
    loan.fill(byte);
    Message::new(loan)
}

/// The byte that all of the payload is, and whether it lies in place.
fn seen(message: &Message) -> (u8, bool) {
    assert_eq!(message.payload()[..], [message.payload()[0]; BYTES]);
    (message.payload()[0], message.is_in_place())
}

fn ask_for_in_place(connection: &Connection) {
    assert!(matches!(connection.recv_in_place_timeout(Duration::ZERO), Err(Error::TimedOut)));
}

#[tokio::test]
async fn only_a_call_that_asks_gets_a_payload_in_place() {
    let (directory, client, server) = (tempfile::tempdir().unwrap(), endpoint(), endpoint());
    let (near, far) = join(&client, &server, &serve(&server, &directory));
    near.send(&filled(near.loan(BYTES), 0)).and_then(|()| near.flush()).unwrap();
    assert_eq!(seen(&far.recv_in_place().unwrap()), (0, false), "it came before the first call");

    (1..=8).for_each(|byte| near.send(&filled(client.loan(BYTES), byte)).unwrap());
    assert_eq!(seen(&far.recv_in_place().unwrap()), (1, true));
    assert_eq!(seen(&far.recv().unwrap()), (2, false));
    assert_eq!(seen(&far.recv_in_place_async().await.unwrap()), (3, true));
    assert_eq!(seen(&far.recv_async().await.unwrap()), (4, false));
    assert_eq!(seen(&server.recv().unwrap().1), (5, false));
    assert_eq!(seen(&server.recv_async().await.unwrap().1), (6, false));
    assert_eq!(seen(&server.recv_in_place().unwrap().1), (7, true));
    assert_eq!(seen(&server.recv_in_place_async().await.unwrap().1), (8, true));
}

#[test]
fn an_endpoint_reads_in_place_on_present_and_future_connections_and_views_outlive_it() {
    let (directory, client, server) = (tempfile::tempdir().unwrap(), endpoint(), endpoint());
    let address = serve(&server, &directory);
    let present = connect(&client, &address);
    assert!(matches!(server.recv_in_place_timeout(Duration::ZERO), Err(Error::TimedOut)));
    let future = connect(&client, &address);
    let (message, unsent) = (filled(client.loan(BYTES), 7), client.loan(BYTES));
    let held = [present, future].map(|connection| {
        connection.send(&message).unwrap();
        server.recv_in_place_timeout(AMPLE).unwrap().1
    });
    drop((message, client, server));
    assert_eq!(held.each_ref().map(seen), [(7, true); 2]);
    assert_eq!(seen(&filled(unsent, 8)), (8, false));
}

#[test]
fn a_reader_that_falls_behind_pins_a_bounded_number_of_loans_and_loses_none() {
    let (directory, client, server) = (tempfile::tempdir().unwrap(), endpoint(), endpoint());
    let (near, far) = join(&client, &server, &serve(&server, &directory));
    ask_for_in_place(&far);
    (0..50).for_each(|byte| near.send(&filled(near.loan(BYTES), byte)).unwrap());
    near.flush().unwrap();
    (0..50).for_each(|byte| assert_eq!(seen(&far.recv_in_place().unwrap()), (byte, byte < 32)));
    near.send(&filled(near.loan(BYTES), 50)).unwrap();
    assert_eq!(seen(&far.recv_in_place().unwrap()), (50, true));
}

#[test]
fn routers_lend_from_the_route_that_shares_memory_though_it_is_not_the_best() {
    let router = || {
        let far_away = Route::new("far", 2, sockets()).reaching(|_| Err("not this peer".into()));
        let router = Router::new([far_away, Route::new("near", 1, sockets())]).unwrap();
        Endpoint::new(Box::new(router)).unwrap()
    };
    let (directory, client, server) = (tempfile::tempdir().unwrap(), router(), endpoint());
    // This reaches the connection while it is still looking for its route.
    assert!(matches!(client.recv_in_place_timeout(Duration::ZERO), Err(Error::TimedOut)));
    let (near, far) = join(&client, &server, &serve(&server, &directory));
    ask_for_in_place(&far);
    near.send(&filled(client.loan(BYTES), 1)).unwrap();
    assert_eq!(seen(&far.recv_in_place().unwrap()), (1, true));
    far.send(&filled(far.loan(BYTES), 2)).unwrap();
    assert_eq!(seen(&near.recv_in_place().unwrap()), (2, true));
}
