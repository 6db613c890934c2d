use ferrow_core::{Access, Class, ConnectOptions, ConnectionId, Message, Region, Token, Transfer};

use super::{Fixture, checks, numbered};
use crate::alignment::is_aligned;

checks![
    payloads_are_aligned_whatever_their_size_and_metadata,
    payloads_are_aligned_on_every_kind_of_connection,
    loans_and_their_slices_are_aligned_copied_and_in_place,
    notices_are_aligned,
];

/// Messages on both sides of each alignment. Their lengths are odd, so that in a stream their
/// payloads start at every offset.
fn shapes() -> Vec<Message> {
    let sizes = [0, 1, 8, 61, 1000, 4095, 4096, 4097, 20_001, 70_003];
    let shapes = [0, 1, 3, 4, 8, 37, 1021].into_iter().flat_map(|it| sizes.map(|size| (size, it)));
    let shapes = shapes.chain([(9, Message::MAX_METADATA_BYTES), ((1 << 20) + 1, 3), (4096, 3)]);
    let message =
        |(number, (size, extra))| numbered(number, size).with_metadata(vec![number as u8; extra]);
    (0..).zip(shapes).map(message).collect()
}

impl Fixture<'_> {
    /// Checks that the server gets `sent`, and then where it lies.
    #[track_caller]
    fn expect_aligned(&mut self, connection: ConnectionId, sent: &[Message]) {
        self.expect(self.server, connection, sent);
        for message in self.stage[self.server].take_received(connection) {
            let (payload, metadata) = (message.payload(), message.metadata().len());
            assert!(
                is_aligned(payload),
                "a payload of {} bytes, with {metadata} of metadata, lies at {:p}",
                payload.len(),
                payload.as_ptr()
            );
        }
    }
}

fn payloads_are_aligned_whatever_their_size_and_metadata(test: &mut Fixture<'_>) {
    let ((outgoing, incoming), sent) = (test.connect(), shapes());
    for message in &sent {
        test.send_when_room(test.client, outgoing, message);
    }
    test.expect_aligned(incoming, &sent);
    for message in sent {
        test.client().send(outgoing, message.borrowed(), None).unwrap();
        test.expect_aligned(incoming, &[message]);
    }
}

fn payloads_are_aligned_on_every_kind_of_connection(test: &mut Fixture<'_>) {
    let (server, usual) = (test.server, ConnectOptions::default());
    let mut ends = Vec::new();
    for class in [Class::ReliableUnordered, Class::Unreliable] {
        let options = usual.clone().with_class(class);
        ends.push((
            test.client,
            test.stage.connect(test.client, server, &test.listening, &options),
        ));
    }
    let own = test.stage[server].transport.peer(&test.listening, &usual).unwrap();
    ends.push((server, (own, own)));
    for (sender, (outgoing, incoming)) in ends {
        for bytes in [0, 100, 5000, 70_000] {
            // It is misaligned at its sender, which shows if the same memory is handed on.
            let odd =
                Message::new(numbered(1, bytes + 1).payload().slice(1..)).with_metadata("odd");
            test.send_when_room(sender, outgoing, &odd);
            test.expect_aligned(incoming, &[odd]);
        }
    }
}

fn loans_and_their_slices_are_aligned_copied_and_in_place(test: &mut Fixture<'_>) {
    for (outgoing, incoming) in [test.connect(), test.connect_in_place()] {
        let loan = test.lend(1, 50_000);
        let slice = |start| Message::new(loan.payload().slice(start..)).with_metadata("odd");
        let sent = [0, 1, 8, 32, 64, 4097, 49_001, 50_000].map(slice);
        for message in &sent {
            test.send_when_room(test.client, outgoing, message);
        }
        test.expect_aligned(incoming, &sent);
    }
}

fn notices_are_aligned(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let region = Region::new(1000, Access::ReadWrite).unwrap();
    let Some(target) = test.server().rma() else { return };
    target.register(&region).unwrap();
    for (number, bytes) in (0..).zip([0, 5, 100, 5001]) {
        let notice = numbered(number, bytes).with_metadata("odd");
        let transfer = match number % 2 {
            0 => Transfer::write(region.handle(), 0, vec![1; 333]),
            _ => Transfer::read(region.handle(), 0, 333),
        };
        let (transfer, rma) = (transfer.with_notice(notice.clone()), test.client().rma());
        rma.unwrap().transfer(outgoing, &transfer, Token(number)).unwrap();
        test.expect_aligned(incoming, &[notice]);
    }
}
