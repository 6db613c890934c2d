use std::time::Duration;

use ferrow_core::{ConnectOptions, Message};
use ferrow_oob::{DaemonEvent, Error};

use crate::fence::exchange;
use crate::fixture::{AMPLE, TestDaemon, address, crash, send, stage};

#[test]
fn many_streams_cross_a_link_both_ways_whole_and_in_order() {
    let ([near, far], mut stage) = (TestDaemon::pair(2), stage());
    let [(_, left), (_, right)] = [near.join(&mut stage, 0), far.join(&mut stage, 1)];
    let mut random = fastrand::Rng::with_seed(7);
    let sent = [0, 1, 70_000, 1 << 20, 5].map(|bytes| {
        let mut payload = vec![0; bytes];
        random.fill(&mut payload);
        Message::new(payload).with_tag(random.u64(..))
    });
    let ends =
        [(left, right, 1), (right, left, 0)].repeat(12).into_iter().map(|(from, to, rank)| {
            let (outgoing, incoming) =
                stage.connect(from, to, &address(rank), &ConnectOptions::default());
            [(from, outgoing), (to, incoming)]
        });
    let ends = Vec::from_iter(ends.flatten());
    for &(node, end) in &ends {
        sent.iter().for_each(|it| stage[node].transport.send_owned(end, it, None).unwrap());
    }
    for (node, end) in ends {
        stage.until("all arrive", |stage| stage[node].received(end).len() == sent.len());
        let received = stage[node].received(end).iter().map(Message::borrowed);
        assert!(received.eq(sent.iter().map(Message::borrowed)));
    }
}

#[test]
fn a_message_crosses_from_one_daemon_to_a_rank_that_joins_the_other_later() {
    let ([near, far], mut stage) = (TestDaemon::pair(2), stage());
    let (_, sender) = near.join(&mut stage, 0);
    send(&mut stage, sender, 1, "across");
    let (_, receiver) = far.join(&mut stage, 1);
    stage.until("it is acknowledged", |stage| !stage[sender].completions().is_empty());

    let incoming = stage[receiver].open()[0];
    assert_eq!(stage[receiver].received(incoming)[0].payload(), "across");
    assert_eq!(stage[receiver].transport.peer_info(incoming).unwrap().address, address(0));
}

#[test]
fn a_fence_spans_three_daemons_that_all_link_at_once_after_a_rank_has_entered() {
    let hosts = [0..2, 2..3, 3..6].map(|ranks| TestDaemon::serving(6, ranks));
    let channels =
        [0, 0, 1, 2, 2, 2].into_iter().zip(0..).map(|(at, rank)| hosts[at].channel(rank));
    let channels = Vec::from_iter(channels);
    channels[0].put("early", b"bird").unwrap();
    _ = channels[0].fence_timeout(Duration::ZERO);
    channels[0].ping_daemon(AMPLE).unwrap();
    for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
        hosts[from].daemon.link(&hosts[to].link_address).unwrap();
    }
    std::thread::scope(|scope| {
        channels.iter().for_each(|channel| _ = scope.spawn(|| channel.fence().unwrap()));
    });
    assert_eq!(channels[5].get(0, "early").unwrap(), "bird");
    exchange(&channels, 100);
}

#[test]
fn a_death_at_one_daemon_fails_the_fence_at_the_other() {
    let [near, far] = TestDaemon::pair(2);
    let survivor = near.channel(0);
    crash(far.channel(1));
    assert!(matches!(survivor.fence(), Err(Error::CommunicationFailed { rank: 1, .. })));
}

#[test]
fn the_ranks_of_a_lost_daemon_have_failed() {
    let [near, far] = TestDaemon::pair(2);
    let survivor = near.channel(0);
    drop(far);
    let events = survivor.failure(AMPLE).unwrap().to_string();
    assert!(events.contains("rank 1 was lost with its daemon"), "{events}");
}

#[test]
fn a_daemon_of_another_size_or_with_the_same_ranks_is_not_linked() {
    for (other, hint) in
        [(TestDaemon::serving(3, 1..3), "of 3 ranks"), (TestDaemon::serving(2, 0..2), "0..2")]
    {
        let host = TestDaemon::serving(2, 0..1);
        host.daemon.link(&other.link_address).unwrap();
        // Whichever side looks first cuts the link.
        let refusal = host.wait_for_event(|events| {
            matches!(events, DaemonEvent::TurnedAway { .. } | DaemonEvent::LinkFailed { .. })
        });
        let text = format!("{refusal:?}");
        assert!(text.contains(hint) || text.contains("LinkFailed"), "{text}");
        assert_eq!(host.daemon.peers()[1], ferrow_oob::PeerState::Unserved);
    }
}
