use std::time::Duration;

use ferrow_core::{Class, ConnectOptions, EndReason, Error, Event, Outcome, Outcomes, Token};

use super::{Scene, checks, numbered};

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

fn a_request_shows_its_payload_and_class(scene: &mut Scene<'_>) {
    let sent = numbered(1, ConnectOptions::MAX_PAYLOAD_BYTES).payload().clone();
    scene.dial(
        &ConnectOptions::default().with_payload(sent.clone()).with_class(Class::ReliableUnordered),
    );
    let incoming = scene.request();
    let events = &scene.stage[scene.server].events;
    assert!(
        events
            .iter()
            .any(|event| matches!(event, Event::Requested { payload, .. } if *payload == sent))
    );
    assert_eq!(scene.server().peer_info(incoming).unwrap().class, Class::ReliableUnordered);
}

fn sends_wait_until_the_request_is_accepted(scene: &mut Scene<'_>) {
    scene.stage[scene.server].accepts = false;
    let outgoing = scene.dial(&ConnectOptions::default());
    let early = numbered(1, 100);
    scene.client().send_owned(outgoing, &early, None).unwrap();
    let incoming = scene.request();
    assert_eq!(scene.stage[scene.client].open(), []);

    scene.server().accept(incoming).unwrap();
    scene.expect(scene.server, incoming, &[early]);
}

fn a_rejected_client_learns_the_reason_and_that_nothing_was_sent(scene: &mut Scene<'_>) {
    scene.stage[scene.server].accepts = false;
    let outgoing = scene.dial(&ConnectOptions::default());
    scene.client().send(outgoing, "early".into(), Some(Token(5))).unwrap();
    let incoming = scene.request();
    scene.server().reject(incoming, "not today").unwrap();

    let (reason, outcomes) = scene.stage.end_of(scene.client, outgoing);
    assert_eq!(reason, EndReason::Rejected("not today".into()));
    assert_eq!(outcomes, Outcomes { not_sent: 1, ..Outcomes::default() });
    assert_eq!(scene.stage[scene.client].completions(), [(Token(5), Outcome::NotSent)]);
    scene.stage.end_of(scene.server, incoming);
}

fn an_ignored_request_expires_on_both_sides(scene: &mut Scene<'_>) {
    scene.stage[scene.server].accepts = false;
    let outgoing = scene.dial(&ConnectOptions::default().with_timeout(Duration::from_millis(200)));
    assert_eq!(scene.stage.end_of(scene.client, outgoing).0, EndReason::TimedOut);
    for incoming in scene.stage[scene.server].requests() {
        scene.stage.end_of(scene.server, incoming);
        assert!(matches!(scene.server().accept(incoming), Err(Error::UnknownConnection(_))));
    }
}

fn a_dial_to_nobody_is_refused(scene: &mut Scene<'_>) {
    scene.stage.remove(scene.server);
    let outgoing = scene.dial(&ConnectOptions::default());
    let (reason, _) = scene.stage.end_of(scene.client, outgoing);
    assert!(matches!(reason, EndReason::Refused(_)), "{reason:?}");
}

fn a_dial_can_wait_for_its_listener(scene: &mut Scene<'_>) {
    scene.stage.remove(scene.server);
    let outgoing = scene.dial(&ConnectOptions::default().waiting_for_listener());
    scene.stage.run_for(Duration::from_millis(20));
    scene.stage[scene.client].transport.listen(&scene.listening).unwrap();
    scene.stage.until("it opens", |stage| stage[scene.client].open().contains(&outgoing));
}

fn a_live_address_cannot_be_taken(scene: &mut Scene<'_>) {
    let second = scene.stage[scene.client].transport.listen(&scene.listening);
    assert!(matches!(second, Err(Error::AddressInUse(_))), "{second:?}");
    scene.connect();
}

fn each_connect_makes_a_connection_of_its_own(scene: &mut Scene<'_>) {
    let pairs = [scene.connect(), scene.connect()];
    for (number, (outgoing, _)) in (0..).zip(pairs) {
        scene.client().send_owned(outgoing, &numbered(number, 10), None).unwrap();
    }
    for (number, (_, incoming)) in (0..).zip(pairs) {
        scene.expect(scene.server, incoming, &[numbered(number, 10)]);
    }
}

fn a_transport_can_connect_to_itself(scene: &mut Scene<'_>) {
    let (outgoing, incoming) = scene.stage.connect(
        scene.server,
        scene.server,
        &scene.listening,
        &ConnectOptions::default(),
    );
    scene.server().send_owned(outgoing, &numbered(1, 10), None).unwrap();
    scene.expect(scene.server, incoming, &[numbered(1, 10)]);
}
