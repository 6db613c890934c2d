use std::time::Duration;

use ferrow_core::{ConnectOptions, EndReason, Outcome, Token};
use ferrow_oob::{Error, PeerState, RankRoute, Role};
use ferrow_testkit::{RealTime, check_conformance};

use crate::fixture::{AMPLE, TestDaemon, address, send, stage};

#[test]
fn the_channel_conforms() {
    let (host, mut ranks) = (TestDaemon::new(256), 0..);
    let builder = host.builder();
    let factory = || Ok(builder.open().unwrap().1);
    check_conformance(&factory, || address(ranks.next().unwrap()), RealTime);
}

#[test]
fn messages_for_a_rank_that_is_yet_to_connect_wait_for_it_in_order() {
    let (host, mut stage) = (TestDaemon::new(2), stage());
    let (channel, early) = host.join(&mut stage, 0);
    let outgoing = send(&mut stage, early, 1, "first");
    stage[early].transport.send(outgoing, "second".into(), None).unwrap();
    assert_eq!(channel.peers().unwrap(), [PeerState::Connected, PeerState::Expected]);

    let (_, late) = host.join(&mut stage, 1);
    stage.until("both arrive", |stage| {
        stage[late].open().first().is_some_and(|id| stage[late].received(*id).len() == 2)
    });
    let incoming = stage[late].open()[0];
    let texts = stage[late].received(incoming).iter().map(|message| message.payload());
    assert_eq!(Vec::from_iter(texts), ["first", "second"]);
    assert_eq!(stage[late].transport.peer_info(incoming).unwrap().address, address(0));
}

#[test]
fn a_rank_that_never_connects_is_waited_for_until_the_timeout() {
    let (host, mut stage) = (TestDaemon::new(2), stage());
    let (_, node) = host.join(&mut stage, 0);
    let options = ConnectOptions::default().with_timeout(Duration::from_millis(50));
    let outgoing = stage[node].transport.connect(&address(1), &options).unwrap();
    stage[node].transport.send(outgoing, "anybody?".into(), None).unwrap();
    let (reason, outcomes) = stage.end_of(node, outgoing);
    assert_eq!((reason, outcomes.not_sent), (EndReason::TimedOut, 1));
}

#[test]
fn a_message_is_acknowledged_by_its_rank_and_not_by_the_daemon() {
    let (host, mut stage) = (TestDaemon::new(2), stage());
    let [(channel, sender), (_, receiver)] = [0, 1].map(|rank| host.join(&mut stage, rank));
    let (outgoing, _) = stage.connect(sender, receiver, &address(1), &ConnectOptions::default());
    stage[receiver].frozen = true;
    stage[sender].transport.send(outgoing, "row".into(), Some(Token(1))).unwrap();
    stage[sender].transport.flush();
    // The daemon answers in order, so by now it has the message.
    channel.ping_daemon(AMPLE).unwrap();
    stage.run_for(Duration::from_millis(20));
    assert_eq!(stage[sender].completions(), []);

    stage[receiver].frozen = false;
    stage.until("it has an outcome", |stage| !stage[sender].completions().is_empty());
    assert_eq!(stage[sender].completions(), [(Token(1), Outcome::Acknowledged)]);
}

#[test]
fn a_ping_is_answered_by_a_rank_that_waits_and_by_no_other() {
    let host = TestDaemon::new(4);
    let [asker, waiting, _busy] = [0, 1, 2].map(|rank| host.channel(rank));
    std::thread::scope(|scope| {
        scope.spawn(|| waiting.fence());
        asker.ping(1, AMPLE).unwrap();
        asker.ping(0, AMPLE).unwrap();
        assert!(matches!(asker.ping(2, Duration::from_millis(20)), Err(Error::TimedOut)));
        host.daemon.rank_exited(3);
        assert_eq!(asker.ping(3, AMPLE).unwrap_err().to_string(), "rank 3 has exited");
    });
}

#[test]
fn a_daemon_reaches_its_own_ranks_and_names_the_next_transport_for_the_rest() {
    let ([near, far], mut stage) = (TestDaemon::pair(2), stage());
    let _ranks = [near.join(&mut stage, 0), far.join(&mut stage, 1)];
    assert_eq!(
        [0, 1].map(|rank| near.daemon.reach(rank)),
        [RankRoute::Own, RankRoute::NextTransport]
    );

    let voice = stage.add(near.builder().role(Role::Daemon).open().unwrap().1);
    send(&mut stage, voice, 0, "yours");
    stage.until("it has an outcome", |stage| !stage[voice].completions().is_empty());
    assert_eq!(stage[voice].completions()[0].1, Outcome::Acknowledged);
    let other = send(&mut stage, voice, 1, "not yours");
    assert!(stage.end_of(voice, other).0.to_string().ends_with("try the next transport"));
}

#[test]
fn a_caller_in_a_fence_wakes_the_transport_for_what_it_reads() {
    let (host, mut stage) = (TestDaemon::new(2), stage());
    let [(first, sender), (second, receiver)] = [0, 1].map(|rank| host.join(&mut stage, rank));
    let (outgoing, incoming) =
        stage.connect(sender, receiver, &address(1), &ConnectOptions::default());
    std::thread::scope(|scope| {
        scope.spawn(|| second.fence().unwrap());
        for count in 1..=500 {
            stage[sender].transport.send(outgoing, "row".into(), None).unwrap();
            stage.until("it arrives", |stage| stage[receiver].received(incoming).len() == count);
        }
        first.fence().unwrap();
    });
}
