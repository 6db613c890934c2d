//! RMA through the handles, over real sockets.

use std::time::Duration;

use ferrow_core::{
    Access, ConnectOptions, Message, Region, RmaError, Transfer, Transport, TransportFactory,
};
use ferrow_runtime::{Connection, Endpoint, Error, Route, Router};
use ferrow_socket::{Settings, SocketTransport};

fn sockets() -> Box<dyn Transport> {
    // Without heartbeats, nothing would rescue a caller that missed its wake-up.
    let settings = Settings::default().keepalive(None).send_queue_bytes(4096);
    SocketTransport::builder().settings(settings).create().unwrap()
}

/// An owner with a registered region, and a connection to it.
fn owner(size: usize) -> (Endpoint, Region, Connection) {
    let owner = Endpoint::new(sockets()).unwrap();
    let address = owner.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    owner.accept_all().unwrap();
    let region = Region::new(size, Access::ReadWrite).unwrap();
    owner.register(&region).unwrap();
    let user = Endpoint::new(sockets()).unwrap();
    (owner, region, user.connect(&address, &ConnectOptions::default()).unwrap())
}

#[test]
fn threads_share_a_connection_while_the_owner_makes_no_call() {
    let (_owner, region, connection) = owner(4 * 3001);
    std::thread::scope(|scope| {
        for lane in 0..4 {
            let (connection, handle) = (&connection, region.handle());
            scope.spawn(move || {
                for fill in 0..50 {
                    let write = Transfer::write(handle, lane * 3001, vec![fill; 3001]);
                    drop(connection.transfer(&write).unwrap());
                    let read = Transfer::read(handle, lane * 3001, 3001).fenced();
                    assert!(
                        connection.transfer(&read).unwrap().wait().unwrap() == vec![fill; 3001]
                    );
                }
            });
        }
    });
}

#[tokio::test]
async fn a_transfer_outlives_its_data_its_completion_and_the_owners_clone() {
    let (owner, region, connection) = owner(3 << 20);
    let handle = region.handle();
    drop(region);
    let write = Transfer::write(handle, 0, vec![5; 3 << 20]).with_notice(Message::new("landed"));
    std::mem::forget(connection.transfer_async(&write).await.unwrap());
    drop(write);
    assert_eq!(owner.recv_async().await.unwrap().1.payload(), "landed");
    let read = connection.transfer_async(&Transfer::read(handle, 0, 3 << 20)).await.unwrap();
    assert!(read.wait_async().await.unwrap() == vec![5; 3 << 20]);
}

#[tokio::test]
async fn a_read_into_a_region_goes_on_without_its_completion_and_then_lets_go_of_it() {
    let (_owner, region, connection) = owner(3 << 20);
    region.write(0, &vec![5; 3 << 20]).unwrap();
    for let_go in [drop, std::mem::forget] {
        let local = Region::from_owner(vec![0_u32; 3 << 18], Access::Read).unwrap();
        let read = Transfer::read_into(region.handle(), 0, &local, 0..local.size());
        let_go(connection.transfer_async(&read).await.unwrap());
        drop(read);
        let fence = Transfer::read(region.handle(), 0, 0).fenced();
        connection.transfer_async(&fence).await.unwrap().wait_async().await.unwrap();
        assert!(local.into_owner::<Vec<u32>>().unwrap() == vec![0x0505_0505; 3 << 18]);
    }
}

#[test]
fn dropping_the_last_handle_waits_for_a_transfer() {
    let (owner, region, connection) = owner(64 << 20);
    let write = Transfer::write(region.handle(), 0, vec![5; 64 << 20]);
    drop(connection.transfer(&write.with_notice(Message::new("landed"))).unwrap());
    drop(connection);
    assert_eq!(owner.recv_timeout(Duration::from_secs(60)).unwrap().1.payload(), "landed");
}

#[tokio::test]
async fn a_deregistered_region_is_its_owners_alone() {
    let (owner, region, connection) = owner(4);
    let write = Transfer::write(region.handle(), 0, "late");
    owner.deregister_async(&region).await.unwrap();
    let refused = connection.transfer(&write).unwrap().wait();
    assert!(matches!(refused, Err(Error::Rma(RmaError::UnknownRegion))), "{refused:?}");
    assert!(matches!(owner.deregister(&region), Err(Error::Rma(RmaError::UnknownRegion))));
    assert_eq!(region.into_bytes().unwrap(), [0; 4][..]);
}

#[test]
fn a_wait_and_a_close_give_up_on_an_owner_that_does_not_poll() {
    let owner = Endpoint::builder().caller_driven().build(sockets()).unwrap();
    let address = owner.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap();
    let user = Endpoint::new(sockets()).unwrap();
    let accepting = std::thread::spawn(move || owner.accept());
    let connection = user.connect(&address, &ConnectOptions::default()).unwrap();
    let far = accepting.join().unwrap().unwrap();

    let read = Transfer::read(Region::new(9000, Access::Read).unwrap().handle(), 0, 9000);
    let completion = connection.transfer(&read).unwrap();
    assert!(matches!(completion.wait_timeout(Duration::from_millis(10)), Err(Error::TimedOut)));
    assert!(matches!(connection.transfer_timeout(&read, Duration::ZERO), Err(Error::TimedOut)));
    assert!(matches!(connection.close(Duration::from_millis(10)), Err(Error::Ended { .. })));
    drop(far);
    assert!(matches!(completion.wait(), Err(Error::Rma(RmaError::Interrupted(_)))));
    assert!(matches!(connection.transfer(&read), Err(Error::Ended { .. })));
}

#[test]
fn one_region_serves_peers_on_different_routes() {
    let directory = tempfile::tempdir().unwrap();
    let places = ["tcp://127.0.0.1:0".into(), format!("shm://{}/ring", directory.path().display())];
    let mut addresses = Vec::new();
    let routes = places.map(|place: String| {
        let mut transport = sockets();
        addresses.push(transport.listen(&place.parse().unwrap()).unwrap());
        Route::new(&place, 1, transport)
    });
    let owner = Endpoint::new(Box::new(Router::new(routes).unwrap())).unwrap();
    owner.accept_all().unwrap();
    let region = Region::new(6, Access::Write).unwrap();
    owner.register(&region).unwrap();

    let user = Endpoint::new(sockets()).unwrap();
    for (offset, address) in [0, 3].into_iter().zip(&addresses) {
        let connection = user.connect(address, &ConnectOptions::default()).unwrap();
        let write = Transfer::write(region.handle(), offset, address.scheme().to_owned());
        connection.transfer(&write).unwrap().wait().unwrap();
    }
    owner.deregister(&region).unwrap();
    assert_eq!(region.into_bytes().unwrap(), "tcpshm");
}
