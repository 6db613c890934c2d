use std::thread;
use std::time::Duration;

use ferrow_oob::{Channel, Error};

use crate::fixture::{TestDaemon, crash};

/// Has every rank put a value of `bytes`, and check all the others', several times over.
pub(crate) fn exchange(channels: &[Channel], bytes: usize) {
    let value = |rank: u32, round: u32| vec![(rank * 16 + round) as u8; bytes];
    thread::scope(|scope| {
        for channel in channels {
            scope.spawn(move || {
                for round in 0..5 {
                    channel.put("key", &value(channel.rank().unwrap(), round)).unwrap();
                    channel.fence().unwrap();
                    for rank in 0..channel.size() {
                        assert!(channel.get(rank, "key").unwrap() == value(rank, round));
                    }
                }
            });
        }
    });
}

#[test]
fn after_a_fence_every_rank_has_what_all_have_put() {
    let host = TestDaemon::new(8);
    let channels = Vec::from_iter((0..8).map(|rank| host.channel(rank)));
    exchange(&channels, 0);
    exchange(&channels, (1 << 20) - 11);
    assert_eq!(channels[0].get(1, "another key"), None);
}

#[test]
fn a_put_past_the_limit_is_refused_and_loses_no_other() {
    let host = TestDaemon::new(1);
    let channel = host.channel(0);
    channel.put("small", b"kept").unwrap();
    let refusal = channel.put("large", &vec![0; 1 << 20]).unwrap_err().to_string();
    assert!(refusal.contains("\"large\"") && refusal.contains("1048576"), "{refusal}");
    channel.fence().unwrap();
    assert_eq!(channel.get(0, "small").unwrap(), "kept");
}

#[test]
fn a_fence_that_timed_out_is_the_one_that_the_next_call_waits_for() {
    let host = TestDaemon::new(2);
    let [early, late] = [0, 1].map(|rank| host.channel(rank));
    for _ in 0..2 {
        assert!(matches!(early.fence_timeout(Duration::ZERO), Err(Error::TimedOut)));
    }
    late.fence().unwrap();
    early.fence().unwrap();
    assert!(matches!(late.fence_timeout(Duration::from_millis(20)), Err(Error::TimedOut)));
}

#[test]
fn a_rank_that_dies_fails_the_fence_for_those_in_it_and_those_yet_to_come() {
    let host = TestDaemon::new(3);
    let [waiting, late, dying] = [0, 1, 2].map(|rank| host.channel(rank));
    _ = waiting.fence_timeout(Duration::ZERO);
    waiting.peers().unwrap();
    crash(dying);
    for channel in [waiting, late] {
        assert!(matches!(channel.fence(), Err(Error::CommunicationFailed { rank: 2, .. })));
    }
}

#[test]
fn a_rank_that_exits_without_ever_connecting_fails_the_fence() {
    let host = TestDaemon::new(2);
    let waiting = host.channel(0);
    host.daemon.rank_exited(1);
    let error = waiting.fence().unwrap_err();
    assert_eq!(error.to_string(), "the fence cannot complete: rank 1 has exited");
    assert!(waiting.failure(Duration::ZERO).is_none());
}
