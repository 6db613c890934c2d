use std::time::Duration;

use ferrow_core::{ConnectOptions, EndReason, Error, Outcome, Outcomes, SendError, Token};

use super::{Scene, checks, numbered};

checks![
    closing_delivers_what_both_sides_had_queued,
    a_connection_can_be_closed_before_it_opens,
    closing_on_a_frozen_peer_ends_by_the_deadline_and_claims_nothing,
    a_peer_that_goes_away_ends_the_connection_after_its_messages,
    a_stale_id_is_an_error_and_never_names_a_later_connection,
];

const AMPLE: Duration = Duration::from_secs(100);

fn closing_delivers_what_both_sides_had_queued(scene: &mut Scene<'_>) {
    let (outgoing, incoming) = scene.connect();
    let sent: Vec<_> = (0..8).map(|number| numbered(number, 5000)).collect();
    for message in &sent {
        scene.client().send_owned(outgoing, message, None).unwrap();
        scene.server().send_owned(incoming, message, None).unwrap();
    }
    scene.client().close(outgoing, AMPLE).unwrap();
    assert_eq!(scene.client().send(outgoing, "late".into(), None), Err(SendError::Closed));

    let all = Outcomes { acknowledged: 8, ..Outcomes::default() };
    assert_eq!(scene.stage.end_of(scene.client, outgoing), (EndReason::Closed, all));
    assert_eq!(scene.stage.end_of(scene.server, incoming), (EndReason::PeerClosed, all));
    scene.expect(scene.server, incoming, &sent);
    scene.expect(scene.client, outgoing, &sent);
}

fn a_connection_can_be_closed_before_it_opens(scene: &mut Scene<'_>) {
    let outgoing = scene.dial(&ConnectOptions::default());
    scene.client().send_owned(outgoing, &numbered(1, 10), None).unwrap();
    scene.client().close(outgoing, AMPLE).unwrap();
    assert_eq!(scene.stage.end_of(scene.client, outgoing).1.acknowledged, 1);
    let incoming = *scene.stage[scene.server].requests().last().unwrap();
    scene.expect(scene.server, incoming, &[numbered(1, 10)]);
}

fn closing_on_a_frozen_peer_ends_by_the_deadline_and_claims_nothing(scene: &mut Scene<'_>) {
    let (outgoing, _) = scene.connect();
    scene.stage[scene.server].frozen = true;
    scene.client().send(outgoing, "anybody?".into(), Some(Token(1))).unwrap();
    scene.client().close(outgoing, Duration::from_millis(50)).unwrap();

    let (reason, outcomes) = scene.stage.end_of(scene.client, outgoing);
    assert_eq!(reason, EndReason::Aborted);
    assert_eq!((outcomes.acknowledged, outcomes.unknown + outcomes.not_sent), (0, 1));
    assert!(matches!(
        scene.stage[scene.client].completions()[..],
        [(Token(1), Outcome::Unknown | Outcome::NotSent)]
    ));
}

fn a_peer_that_goes_away_ends_the_connection_after_its_messages(scene: &mut Scene<'_>) {
    let (outgoing, incoming) = scene.connect();
    scene.client().send_owned(outgoing, &numbered(1, 10), Some(Token(1))).unwrap();
    scene.stage.until("it is acknowledged", |stage| !stage[scene.client].completions().is_empty());
    scene.stage.remove(scene.client);

    let (reason, _) = scene.stage.end_of(scene.server, incoming);
    assert!(!matches!(reason, EndReason::Closed | EndReason::PeerClosed), "{reason:?}");
    scene.expect(scene.server, incoming, &[numbered(1, 10)]);
}

fn a_stale_id_is_an_error_and_never_names_a_later_connection(scene: &mut Scene<'_>) {
    let (stale, _) = scene.connect();
    scene.client().close(stale, Duration::ZERO).unwrap();
    scene.stage.end_of(scene.client, stale);
    let (fresh, _) = scene.connect();

    assert_ne!(stale, fresh);
    assert_eq!(scene.client().send(stale, "lost".into(), None), Err(SendError::Closed));
    assert!(matches!(scene.client().close(stale, AMPLE), Err(Error::UnknownConnection(_))));
    assert_eq!((scene.client().counters(stale), scene.client().peer_info(stale)), (None, None));
}
