use std::time::Duration;

use ferrow_core::{ConnectOptions, EndReason, Event};
use ferrow_oob::{DaemonEvent, Error, PeerState};

use crate::fixture::{AMPLE, TestDaemon, address, crash, send, stage};

#[test]
fn a_process_whose_daemon_dies_has_lost_its_lifeline() {
    let (host, mut stage) = (TestDaemon::new(2), stage());
    let [(channel, node), (_, other)] = [0, 1].map(|rank| host.join(&mut stage, rank));
    let (outgoing, _) = stage.connect(node, other, &address(1), &ConnectOptions::default());
    host.daemon.abort();

    assert!(stage.end_of(node, outgoing).0.to_string().contains("lifeline lost"));
    stage.until("the transport fails", |stage| {
        matches!(stage[node].events.last(), Some(Event::EndpointFailed { .. }))
    });
    assert!(matches!(channel.fence(), Err(Error::LifelineLost(_))));
    assert!(matches!(channel.failure(AMPLE), Some(Error::LifelineLost(_))));
}

#[test]
fn a_death_is_told_to_the_daemon_the_other_ranks_and_those_who_come_later() {
    let (host, mut stage) = (TestDaemon::new(3), stage());
    let [(survivor, node), (dying, doomed)] = [0, 1].map(|rank| host.join(&mut stage, rank));
    let (outgoing, _) = stage.connect(node, doomed, &address(1), &ConnectOptions::default());
    drop(stage.remove(doomed));
    crash(dying);

    host.wait_for_event(|events| {
        matches!(events, DaemonEvent::CommunicationFailed { rank: 1, .. })
    });
    stage.end_of(node, outgoing);
    for channel in [survivor, host.channel(2)] {
        let events = channel.failure(AMPLE).unwrap().to_string();
        assert_eq!(events, "communication failed: rank 1 ended without leaving the job");
    }
    assert_eq!(host.daemon.peers()[1], PeerState::Failed);
}

#[test]
fn nothing_is_a_failure_in_an_orderly_shutdown() {
    let mut host = TestDaemon::new(3);
    let [leaving, staying, dying] = [0, 1, 2].map(|rank| host.channel(rank));
    drop(leaving);
    assert_eq!(staying.peers().unwrap()[0], PeerState::Left);
    host.daemon.shut_down();
    crash(dying);

    assert!(staying.failure(AMPLE).is_none());
    assert!(matches!(staying.fence(), Err(Error::ShutDown)));
    drop(staying);
    assert!(host.end().iter().all(|events| matches!(events, DaemonEvent::Changed { .. })));
    assert!(!host.session.path().exists());
}

#[test]
fn a_watched_transport_ends_every_connection_with_the_name_of_the_dead() {
    let (host, mut stage) = (TestDaemon::new(3), stage());
    let (channel, transport) = host.builder().rank(0).open().unwrap();
    let watched = stage.add(channel.fail_fast(transport));
    let (_, healthy) = host.join(&mut stage, 1);
    let (outgoing, _) = stage.connect(watched, healthy, &address(1), &ConnectOptions::default());
    host.daemon.rank_failed(2, "was killed by SIGKILL");

    let events = "communication failed: rank 2 was killed by SIGKILL";
    assert_eq!(stage.end_of(watched, outgoing).0, EndReason::EndpointFailed(events.into()));
    let last = stage[watched].events.last();
    assert!(matches!(last, Some(Event::EndpointFailed { reason }) if reason == events));
}

#[test]
fn a_message_to_a_rank_that_has_exited_is_refused_and_not_sent() {
    let (host, mut stage) = (TestDaemon::new(2), stage());
    let (channel, node) = host.join(&mut stage, 0);
    let waiting = send(&mut stage, node, 1, "early");
    channel.ping_daemon(Duration::MAX).unwrap();
    host.daemon.rank_exited(1);
    for connection in [waiting, send(&mut stage, node, 1, "late")] {
        let (reason, outcomes) = stage.end_of(node, connection);
        assert!(reason.to_string().ends_with("rank 1 has exited"), "{reason}");
        assert_eq!(outcomes.not_sent, 1);
    }
}
