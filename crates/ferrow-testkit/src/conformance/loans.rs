//! A transport may copy every loan, so no check requires a payload to be in place. They require
//! that it makes no difference, and that what was in place once can be so again.

use std::ops::Range;
use std::time::Duration;

use ferrow_core::{ConnectionId, Error, Message, Outcome, Token};

use super::{Fixture, MOST_BOUNDED_BYTES, checks};
use crate::pattern;

checks![
    loans_of_every_size_arrive_whole_and_in_order_copied_and_in_place,
    one_loan_goes_to_several_connections_and_twice_to_one,
    a_slice_of_a_loan_arrives_as_that_slice,
    a_loan_that_arrived_can_be_sent_on,
    nothing_is_in_place_unless_its_receiver_asks,
    a_held_payload_never_changes_whatever_becomes_of_its_sender,
    a_loan_that_is_queued_is_not_lent_again,
    a_slow_holder_stops_nobody_and_pins_a_bounded_amount,
    a_loan_outlives_its_transport,
    a_loan_that_is_too_large_is_an_error,
];

/// Large enough to be worth sharing.
const BYTES: usize = 40_000;
/// More loans than a transport is likely to keep, so that it has to lend their memory again.
const MANY: u64 = 100;

/// What the loan of `number` holds, in memory that no transport can reach.
fn expected(number: u64, bytes: usize) -> Message {
    Message::new(pattern(number, bytes)).with_tag(number)
}

impl Fixture<'_> {
    /// A loan of the client's, filled with the pattern of `number`.
    pub(super) fn lend(&mut self, number: u64, bytes: usize) -> Message {
        let mut loan = self.client().loan(bytes).unwrap();
        assert_eq!(loan.len(), bytes);
        assert!(loan.as_ptr().addr().is_multiple_of(Message::LARGE_ALIGNMENT), "it is misaligned");
        loan.copy_from_slice(&pattern(number, bytes));
        Message::new(loan).with_tag(number)
    }

    /// Opens a connection on which the server reads in place.
    pub(super) fn connect_in_place(&mut self) -> (ConnectionId, ConnectionId) {
        let (outgoing, incoming) = self.connect();
        self.server().set_in_place(incoming, true).unwrap();
        (outgoing, incoming)
    }

    /// Sends a fresh loan to the server, and returns it as it arrived.
    #[track_caller]
    fn deliver(&mut self, ends: (ConnectionId, ConnectionId), number: u64) -> Message {
        let loan = self.lend(number, BYTES);
        self.send_when_room(self.client, ends.0, &loan);
        self.expect(self.server, ends.1, &[expected(number, BYTES)]);
        self.stage[self.server].take_received(ends.1).remove(0)
    }

    /// Sends loans that the server lets go of at once. Returns whether any was in place.
    fn churn(&mut self, ends: (ConnectionId, ConnectionId), numbers: Range<u64>) -> bool {
        numbers.filter(|number| self.deliver(ends, *number).is_in_place()).count() > 0
    }
}

#[track_caller]
fn assert_unchanged(held: &[Message], when: &str) {
    for message in held {
        let is_whole = *message.payload() == pattern(message.tag(), BYTES);
        assert!(is_whole, "loan {} changed {when}", message.tag());
    }
}

fn loans_of_every_size_arrive_whole_and_in_order_copied_and_in_place(test: &mut Fixture<'_>) {
    let sizes = [0, 1, 4096, (16 << 10) - 1, 16 << 10, 70_001, 5, (2 << 20) + 3, 20_000, 300_000];
    let metadata = [0, 3, Message::MAX_METADATA_BYTES].into_iter().cycle();
    for (outgoing, incoming) in [test.connect(), test.connect_in_place()] {
        let mut sent = Vec::new();
        for ((number, bytes), extra) in (0..).zip(sizes).zip(metadata.clone()) {
            let loan = test.lend(number, bytes).with_metadata(pattern(!number, extra));
            let between = expected(!number, 30);
            test.send_when_room(test.client, outgoing, &loan);
            test.send_when_room(test.client, outgoing, &between);
            sent.extend([expected(number, bytes).with_metadata(loan.metadata().clone()), between]);
        }
        test.expect(test.server, incoming, &sent);
    }
}

fn one_loan_goes_to_several_connections_and_twice_to_one(test: &mut Fixture<'_>) {
    let all = [test.connect_in_place(), test.connect(), test.connect_in_place()];
    let loan = test.lend(1, BYTES);
    for (token, (outgoing, _)) in (0..).map(Token).zip([all[0], all[1], all[2], all[2]]) {
        test.client().send_owned(outgoing, &loan, Some(token)).unwrap();
    }
    drop(loan);
    test.stage.until("the tokens come back", |stage| stage[test.client].completions().len() >= 4);
    let mut outcomes = test.stage[test.client].completions();
    outcomes.sort_by_key(|(token, _)| *token);
    assert_eq!(outcomes, [0, 1, 2, 3].map(|token| (Token(token), Outcome::Acknowledged)));

    let mut held = Vec::new();
    for ((_, incoming), copies) in all.into_iter().zip([1, 1, 2]) {
        test.expect(test.server, incoming, &vec![expected(1, BYTES); copies]);
        held.extend(test.stage[test.server].take_received(incoming));
    }
    while held.len() > 1 {
        held.remove(0);
        test.churn(all[0], 2..12);
        assert_unchanged(&held, "when another reader let go of it");
    }
}

fn a_slice_of_a_loan_arrives_as_that_slice(test: &mut Fixture<'_>) {
    let ranges = [0..50_000, 4096..90_000, 64..100_000, 3..70_000, 99_990..100_000, 500..500];
    let slices = |whole: Message| ranges.clone().map(|it| Message::new(whole.payload().slice(it)));
    for (outgoing, incoming) in [test.connect(), test.connect_in_place()] {
        for slice in slices(test.lend(1, 100_000)) {
            test.send_when_room(test.client, outgoing, &slice);
        }
        test.expect(test.server, incoming, &slices(expected(1, 100_000)));
    }
}

fn a_loan_that_arrived_can_be_sent_on(test: &mut Fixture<'_>) {
    let (first, (outgoing, incoming)) = (test.connect_in_place(), test.connect());
    test.client().set_in_place(outgoing, true).unwrap();
    let arrived = test.deliver(first, 1);
    test.send_when_room(test.server, incoming, &arrived);
    drop(arrived);
    test.churn(first, 2..12);
    test.expect(test.client, outgoing, &[expected(1, BYTES)]);
}

fn nothing_is_in_place_unless_its_receiver_asks(test: &mut Fixture<'_>) {
    let (ends, other) = (test.connect(), test.connect_in_place());
    test.client().set_in_place(ends.0, true).unwrap();
    assert!(!test.deliver(ends, 1).is_in_place(), "only other ends had asked");

    test.server().set_in_place(ends.1, true).unwrap();
    let mut held = [test.deliver(ends, 2)];
    test.send(ends.0, &expected(3, BYTES));
    test.expect(test.server, ends.1, &[expected(3, BYTES)]);
    assert!(!test.stage[test.server].take_received(ends.1)[0].is_in_place(), "it was no loan");

    let under_way = test.lend(4, BYTES);
    test.send(ends.0, &under_way);
    test.client().flush();
    test.server().set_in_place(ends.1, false).unwrap();
    test.expect(test.server, ends.1, &[expected(4, BYTES)]);
    assert!(!test.stage[test.server].received(ends.1)[0].is_in_place(), "that had been undone");

    held[0].make_private().unwrap();
    test.churn(other, 5..15);
    assert!(!held[0].is_in_place());
    assert_unchanged(&held, "after it was made private");

    test.client().close(ends.0, Duration::ZERO).unwrap();
    test.stage.end_of(test.client, ends.0);
    assert!(matches!(test.client().set_in_place(ends.0, true), Err(Error::UnknownConnection(_))));
}

fn a_held_payload_never_changes_whatever_becomes_of_its_sender(test: &mut Fixture<'_>) {
    let [open, closed, aborted] = [(); 3].map(|()| test.connect_in_place());
    let copied = test.connect();
    let all = (0..).zip([open, closed, aborted, copied].repeat(2));
    let mut held: Vec<_> = all.map(|(number, ends)| test.deliver(ends, number)).collect();
    // Any view of a payload holds it.
    let view = test.deliver(open, 8).payload().slice(..);
    held.push(Message::new(view).with_tag(8));
    test.churn(open, MANY..2 * MANY);
    assert_unchanged(&held, "while its sender went on");

    test.client().close(closed.0, Duration::from_secs(100)).unwrap();
    test.server().close(aborted.1, Duration::ZERO).unwrap();
    for (outgoing, incoming) in [closed, aborted] {
        test.stage.end_of(test.client, outgoing);
        test.stage.end_of(test.server, incoming);
    }
    // All at once, so that the transport has to lend all the memory that it takes to be free.
    let kept: Vec<_> = (2 * MANY..3 * MANY).map(|number| test.lend(number, BYTES)).collect();
    assert_unchanged(&held, "after its connection had ended");
    assert_unchanged(&kept, "before it was sent");
    drop(kept);

    test.stage.remove(test.client);
    test.stage.end_of(test.server, open.1);
    assert_unchanged(&held, "after its sender had gone");
    test.stage.remove(test.server);
    assert_unchanged(&held, "after its receiver's transport had gone");
}

fn a_loan_that_is_queued_is_not_lent_again(test: &mut Fixture<'_>) {
    for (outgoing, incoming) in [test.connect(), test.connect_in_place()] {
        test.stage[test.server].frozen = true;
        let mut sent = Vec::new();
        for number in 0..MANY {
            let loan = test.lend(number, BYTES);
            if test.client().send_owned(outgoing, &loan, None).is_ok() {
                sent.push(expected(number, BYTES));
            }
            test.stage[test.client].poll();
        }
        test.stage[test.server].frozen = false;
        test.expect(test.server, incoming, &sent);
        test.stage[test.server].take_received(incoming);
    }
}

fn a_slow_holder_stops_nobody_and_pins_a_bounded_amount(test: &mut Fixture<'_>) {
    let (slow, prompt) = (test.connect_in_place(), test.connect_in_place());
    let mut held: Vec<_> = (0..MANY).map(|number| test.deliver(slow, number)).collect();
    while held.last().is_some_and(Message::is_in_place) {
        assert!(held.len() * BYTES < MOST_BOUNDED_BYTES, "a holder pins without bound");
        held.push(test.deliver(slow, held.len() as u64));
    }
    let shares = held.iter().any(Message::is_in_place);
    assert_eq!(test.churn(prompt, 0..MANY), shares, "the holder has all that can be shared");
    assert_unchanged(&held, "while others were served");
    drop(held);
    assert_eq!(test.churn(slow, 0..MANY), shares, "what was let go of stays pinned");
}

fn a_loan_outlives_its_transport(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect_in_place();
    let mut loan = test.server().loan(BYTES).unwrap();
    loan.copy_from_slice(&pattern(1, BYTES));
    let foreign = Message::new(loan).with_tag(1);
    test.send(outgoing, &foreign);
    test.expect(test.server, incoming, &[expected(1, BYTES)]);

    let mut unfilled = test.server().loan(BYTES).unwrap();
    test.stage.remove(test.server);
    unfilled.copy_from_slice(&pattern(2, BYTES));
    assert_unchanged(&[foreign, Message::new(unfilled).with_tag(2)], "without its transport");
}

fn a_loan_that_is_too_large_is_an_error(test: &mut Fixture<'_>) {
    for bytes in [usize::MAX, isize::MAX as usize, 1 << 60] {
        assert!(matches!(test.client().loan(bytes), Err(Error::Limit(_))), "{bytes} bytes");
    }
}
