use std::time::Duration;

use ferrow_core::{Class, ConnectOptions, EndReason, Error, Event, Outcome, Outcomes, Token};

use super::{Fixture, checks, numbered};

checks![
    a_request_shows_its_payload_and_class,
    sends_wait_until_the_request_is_accepted,
    a_rejected_client_learns_the_reason_and_that_nothing_was_sent,
    an_ignored_request_expires_on_both_sides,
    a_dial_to_nobody_is_refused,
    a_dial_can_wait_for_its_listener,
    a_live_address_cannot_be_taken,
    each_connect_makes_a_connection_of_its_own,
    a_transport_can_connect_to_itself,
];

fn a_request_shows_its_payload_and_class(test: &mut Fixture<'_>) {
    let sent = numbered(1, ConnectOptions::MAX_PAYLOAD_BYTES).payload().clone();
    test.dial(
        &ConnectOptions::default().with_payload(sent.clone()).with_class(Class::ReliableUnordered),
    );
    let incoming = test.request();
    let events = &test.stage[test.server].events;
    let is_it = |it: &Event| matches!(it, Event::Requested { payload, .. } if *payload == sent);
    assert!(events.iter().any(is_it));
    assert_eq!(test.server().peer_info(incoming).unwrap().class, Class::ReliableUnordered);
}

fn sends_wait_until_the_request_is_accepted(test: &mut Fixture<'_>) {
    test.stage[test.server].accepts = false;
    let outgoing = test.dial(&ConnectOptions::default());
    let early = numbered(1, 100);
    test.send(outgoing, &early);
    let incoming = test.request();
    assert_eq!(test.stage[test.client].open(), []);

    test.server().accept(incoming).unwrap();
    test.expect(test.server, incoming, &[early]);
}

fn a_rejected_client_learns_the_reason_and_that_nothing_was_sent(test: &mut Fixture<'_>) {
    test.stage[test.server].accepts = false;
    let outgoing = test.dial(&ConnectOptions::default());
    test.client().send(outgoing, "early".into(), Some(Token(5))).unwrap();
    let incoming = test.request();
    test.server().reject(incoming, "not today").unwrap();

    let (reason, outcomes) = test.stage.end_of(test.client, outgoing);
    assert_eq!(reason, EndReason::Rejected("not today".into()));
    assert_eq!(outcomes, Outcomes { not_sent: 1, ..Outcomes::default() });
    assert_eq!(test.stage[test.client].completions(), [(Token(5), Outcome::NotSent)]);
    test.stage.end_of(test.server, incoming);
}

fn an_ignored_request_expires_on_both_sides(test: &mut Fixture<'_>) {
    test.stage[test.server].accepts = false;
    let outgoing = test.dial(&ConnectOptions::default().with_timeout(Duration::from_millis(200)));
    assert_eq!(test.stage.end_of(test.client, outgoing).0, EndReason::TimedOut);
    for incoming in test.stage[test.server].requests() {
        test.stage.end_of(test.server, incoming);
        assert!(matches!(test.server().accept(incoming), Err(Error::UnknownConnection(_))));
    }
}

fn a_dial_to_nobody_is_refused(test: &mut Fixture<'_>) {
    test.stage.remove(test.server);
    let outgoing = test.dial(&ConnectOptions::default());
    let (reason, _) = test.stage.end_of(test.client, outgoing);
    assert!(matches!(reason, EndReason::Refused(_)), "{reason:?}");
}

fn a_dial_can_wait_for_its_listener(test: &mut Fixture<'_>) {
    test.stage.remove(test.server);
    let outgoing = test.dial(&ConnectOptions::default().waiting_for_listener());
    test.stage.run_for(Duration::from_millis(20));
    test.stage[test.client].transport.listen(&test.listening).unwrap();
    test.stage.until("it opens", |stage| stage[test.client].open().contains(&outgoing));
}

fn a_live_address_cannot_be_taken(test: &mut Fixture<'_>) {
    let second = test.stage[test.client].transport.listen(&test.listening);
    assert!(matches!(second, Err(Error::AddressInUse(_))), "{second:?}");
    test.connect();
}

fn each_connect_makes_a_connection_of_its_own(test: &mut Fixture<'_>) {
    let pairs = [test.connect(), test.connect()];
    for (number, (outgoing, _)) in (0..).zip(pairs) {
        test.send(outgoing, &numbered(number, 10));
    }
    for (number, (_, incoming)) in (0..).zip(pairs) {
        test.expect(test.server, incoming, &[numbered(number, 10)]);
    }
}

fn a_transport_can_connect_to_itself(test: &mut Fixture<'_>) {
    let (outgoing, incoming) =
        test.stage.connect(test.server, test.server, &test.listening, &ConnectOptions::default());
    test.server().send_owned(outgoing, &numbered(1, 10), None).unwrap();
    test.expect(test.server, incoming, &[numbered(1, 10)]);
}
