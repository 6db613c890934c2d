//! What `shm://` lends, and what it has to copy.

use std::sync::Arc;

use ferrow_core::{Bytes, Loan, Message, Token, TransportFactory};
use ferrow_socket::SocketTransport;
use ferrow_testkit::{RealTime, Stage};

struct Shared(Arc<Loan>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[test]
fn a_loan_that_its_sender_can_write_again_is_copied() {
    let (directory, mut stage) = (tempfile::tempdir().unwrap(), Stage::new(RealTime));
    let address = format!("shm://{}/loans", directory.path().display()).parse().unwrap();
    let [client, server] =
        [(); 2].map(|()| stage.add(SocketTransport::builder().create().unwrap()));
    let (outgoing, incoming) = stage.join(client, server, &address);
    stage[server].transport.set_in_place(incoming, true).unwrap();

    // The buffer has been a payload once, and that must not count for its next loan.
    let sender = &mut stage[client].transport;
    let place = Bytes::from(sender.loan(50_000).unwrap()).as_ptr();
    let mut loan = Arc::new(sender.loan(50_000).unwrap());
    assert_eq!(loan.as_ptr(), place);
    let payload = Bytes::from_owner(Shared(loan.clone()));
    sender.send_owned(outgoing, &Message::new(payload), Some(Token(1))).unwrap();
    stage.until("it is acknowledged", |stage| !stage[client].completions().is_empty());

    Arc::get_mut(&mut loan).unwrap().fill(7);
    let last = Message::new(Arc::into_inner(loan).unwrap());
    stage[client].transport.send_owned(outgoing, &last, None).unwrap();
    stage.until("it arrives again", |stage| stage[server].received(incoming).len() == 2);
    let seen =
        stage[server].received(incoming).iter().map(|it| (it.payload()[0], it.is_in_place()));
    assert_eq!(Vec::from_iter(seen), [(0, false), (7, true)]);
}
