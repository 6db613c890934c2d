use ferrow_core::{ConnectionId, Error, Message, Transport};

use super::{Fixture, checks, numbered};

checks![
    messages_received_into_a_buffer_are_whole_and_in_order,
    a_buffer_that_is_too_small_is_untouched_and_loses_nothing,
    an_unknown_connection_takes_no_buffer,
];

const MIB: usize = 1 << 20;

impl Fixture<'_> {
    /// Has the server receive its message number `index` with `buffer`, unless that has come, and
    /// returns what its event brought. `refused` hears of every error.
    #[track_caller]
    fn receive_into(
        &mut self,
        (connection, index): (ConnectionId, usize),
        buffer: &mut [u8],
        refused: impl Fn(Error),
    ) -> Message {
        let (server, mut moved) = (self.server, 0);
        self.stage.until("the message arrives", |stage| {
            if stage[server].received(connection).len() > index {
                return true;
            }
            match stage[server].transport.receive_into(connection, buffer) {
                Ok(missing) => moved = missing.start.max(moved),
                Err(error) => refused(error),
            }
            false
        });
        let rest = self.stage[server].received(connection)[index].clone();
        assert_eq!(rest.payload_offset(), moved, "the event does not follow on what was moved");
        rest
    }
}

fn lent(transport: &mut dyn Transport, message: &Message) -> Message {
    let mut loan = transport.loan(message.payload().len()).unwrap();
    loan.copy_from_slice(message.payload());
    message.clone().with_payload(loan)
}

fn messages_received_into_a_buffer_are_whole_and_in_order(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let sizes = [3 * MIB + 1, 0, 7, MIB, 70_001, 3 * MIB, 5];
    let sent: Vec<_> =
        (0..).zip(sizes).map(|(n, it)| numbered(n, it).with_metadata("abc")).collect();
    for (index, message) in sent.iter().enumerate() {
        let message = if index == 5 { lent(test.client(), message) } else { message.clone() };
        test.send(outgoing, &message);
    }
    for (index, sent) in sent.iter().enumerate() {
        let mut buffer = vec![0xff; 3 * MIB + 1];
        let rest = test.receive_into((incoming, index), &mut buffer, |error| panic!("{error}"));
        let bytes = rest.copy_into(&mut buffer).unwrap();
        assert_eq!((rest.tag(), rest.metadata()), (sent.tag(), sent.metadata()));
        assert!(buffer[..bytes] == *sent.payload(), "message {index} was changed");
        assert!(
            buffer[bytes..] == vec![0xff; buffer.len() - bytes],
            "bytes beyond it were written"
        );
    }
}

fn a_buffer_that_is_too_small_is_untouched_and_loses_nothing(test: &mut Fixture<'_>) {
    const GIVEN: usize = 3 * MIB - 1;
    let (outgoing, incoming) = test.connect();
    let (sent, mut buffer) = (numbered(1, GIVEN + 1), vec![0; GIVEN]);
    let refused = |error| {
        assert!(
            matches!(error, Error::BufferTooSmall { needed, given: GIVEN } if needed == 3 * MIB)
        )
    };
    test.send(outgoing, &sent);
    let whole = test.receive_into((incoming, 0), &mut buffer, refused);
    refused(whole.copy_into(&mut buffer).unwrap_err());
    assert!(buffer == vec![0; GIVEN] && whole.payload() == sent.payload());
}

fn an_unknown_connection_takes_no_buffer(test: &mut Fixture<'_>) {
    let (outgoing, _) = test.connect();
    assert_eq!(test.client().receive_into(outgoing, &mut []).unwrap(), 0..0);
    test.client().close(outgoing, std::time::Duration::ZERO).unwrap();
    test.stage.end_of(test.client, outgoing);
    let refused = test.client().receive_into(outgoing, &mut []);
    assert!(matches!(refused, Err(Error::UnknownConnection(_))), "{refused:?}");
}
