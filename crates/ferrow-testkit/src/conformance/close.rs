use std::time::Duration;

use ferrow_core::{ConnectOptions, EndReason, Error, Outcome, Outcomes, SendError, Token};

use super::{Fixture, checks, numbered};

checks![
    closing_delivers_what_both_sides_had_queued,
    a_connection_can_be_closed_before_it_opens,
    closing_on_a_frozen_peer_ends_by_the_deadline_and_claims_nothing,
    a_peer_that_goes_away_ends_the_connection_after_its_messages,
    a_stale_id_is_an_error_and_never_names_a_later_connection,
];

const LONG_TIMEOUT: Duration = Duration::from_secs(100);

fn closing_delivers_what_both_sides_had_queued(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let sent: Vec<_> = (0..8).map(|number| numbered(number, 5000)).collect();
    for message in &sent {
        test.send(outgoing, message);
        test.server().send_owned(incoming, message, None).unwrap();
    }
    test.client().close(outgoing, LONG_TIMEOUT).unwrap();
    assert_eq!(test.client().send(outgoing, "late".into(), None), Err(SendError::Closed));

    let all = Outcomes { acknowledged: 8, ..Outcomes::default() };
    assert_eq!(test.stage.end_of(test.client, outgoing), (EndReason::Closed, all));
    assert_eq!(test.stage.end_of(test.server, incoming), (EndReason::PeerClosed, all));
    test.expect(test.server, incoming, &sent);
    test.expect(test.client, outgoing, &sent);
}

fn a_connection_can_be_closed_before_it_opens(test: &mut Fixture<'_>) {
    let outgoing = test.dial(&ConnectOptions::default());
    test.send(outgoing, &numbered(1, 10));
    test.client().close(outgoing, LONG_TIMEOUT).unwrap();
    assert_eq!(test.stage.end_of(test.client, outgoing).1.acknowledged, 1);
    let incoming = *test.stage[test.server].requests().last().unwrap();
    test.expect(test.server, incoming, &[numbered(1, 10)]);
}

fn closing_on_a_frozen_peer_ends_by_the_deadline_and_claims_nothing(test: &mut Fixture<'_>) {
    let (outgoing, _) = test.connect();
    test.stage[test.server].frozen = true;
    test.client().send(outgoing, "anybody?".into(), Some(Token(1))).unwrap();
    test.client().close(outgoing, Duration::from_millis(50)).unwrap();

    let (reason, outcomes) = test.stage.end_of(test.client, outgoing);
    assert_eq!(reason, EndReason::Aborted);
    assert_eq!((outcomes.acknowledged, outcomes.unknown + outcomes.not_sent), (0, 1));
    let completions = test.stage[test.client].completions();
    assert!(matches!(completions[..], [(Token(1), Outcome::Unknown | Outcome::NotSent)]));
}

fn a_peer_that_goes_away_ends_the_connection_after_its_messages(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    test.client().send_owned(outgoing, &numbered(1, 10), Some(Token(1))).unwrap();
    test.stage.until("it is acknowledged", |stage| !stage[test.client].completions().is_empty());
    test.stage.remove(test.client);

    let (reason, _) = test.stage.end_of(test.server, incoming);
    assert!(!matches!(reason, EndReason::Closed | EndReason::PeerClosed), "{reason:?}");
    test.expect(test.server, incoming, &[numbered(1, 10)]);
}

fn a_stale_id_is_an_error_and_never_names_a_later_connection(test: &mut Fixture<'_>) {
    let (stale, _) = test.connect();
    test.client().close(stale, Duration::ZERO).unwrap();
    test.stage.end_of(test.client, stale);
    let (fresh, _) = test.connect();

    assert_ne!(stale, fresh);
    assert_eq!(test.client().send(stale, "lost".into(), None), Err(SendError::Closed));
    assert!(matches!(test.client().close(stale, LONG_TIMEOUT), Err(Error::UnknownConnection(_))));
    assert_eq!((test.client().counters(stale), test.client().peer_info(stale)), (None, None));
}
