//! One publisher and many subscribers.

use std::thread;
use std::time::Duration;

use ferrow_core::{Error, Message, MessageRef};
use ferrow_runtime::{Subscriber, Subscription};
use ferrow_socket::Settings;

mod pairs;
use pairs::{AMPLE, endpoint, endpoint_with, for_each_scheme, serve};

fn tagged(tag: u64) -> MessageRef<'static> {
    MessageRef::from("frame").with_tag(tag).with_metadata(b"m")
}

fn tags(subscriber: &Subscriber) -> Vec<u64> {
    let tags =
        Vec::from_iter(std::iter::from_fn(|| subscriber.recv().ok()).map(|it| it.message().tag()));
    assert!(subscriber.recv().unwrap_err().is_closed());
    tags
}

#[test]
fn each_subscriber_gets_the_topics_of_its_prefixes() {
    for_each_scheme(|server, address, _| {
        let (publisher, client) = (server.publisher().unwrap(), endpoint());
        let all = Subscription::holding(10);
        let wishes = [all.clone(), all.clone().prefix("cam/"), all.prefix("cam/é").prefix("log")];
        let subscribers = wishes.map(|it| client.subscribe(&address, &it).unwrap());
        for (tag, topic) in (0..).zip(["cam/é", "cam/b", "logs", "", "ca"]) {
            publisher.publish(topic, tagged(tag)).unwrap();
        }
        assert!(matches!(publisher.publish(&"x".repeat(256), ""), Err(Error::Limit(_))));
        drop(publisher);
        let first = subscribers[0].recv().unwrap();
        assert_eq!((first.topic(), first.message().borrowed()), ("cam/é", tagged(0)));
        assert!(matches!(client.recv_timeout(Duration::ZERO), Err(Error::TimedOut)));
        assert_eq!(subscribers.each_ref().map(tags), [&[1, 2, 3, 4][..], &[0, 1], &[0, 2]]);
    });
}

#[test]
fn a_full_queue_holds_the_publisher_for_its_own_topics_until_it_is_read_or_left() {
    for_each_scheme(|server, address, _| {
        let publisher = server.publisher().unwrap();
        let slow = endpoint().subscribe(&address, &Subscription::holding(4).prefix("a")).unwrap();
        let publish = |topic, timeout| publisher.publish_timeout(topic, tagged(0), timeout);
        (0..4).for_each(|_| publish("a", Duration::ZERO).unwrap());
        assert!(matches!(publish("a", Duration::from_millis(20)), Err(Error::TimedOut)));
        publish("b", Duration::ZERO).unwrap();
        (0..2).for_each(|_| drop(slow.recv().unwrap()));
        (0..2).for_each(|_| publish("a", AMPLE).unwrap());
        drop(slow);
        publish("a", AMPLE).unwrap();
    });
}

#[test]
fn one_that_keeps_the_newest_holds_nobody_up_and_counts_what_it_lost() {
    for_each_scheme(|server, address, _| {
        let publisher = server.publisher().unwrap();
        let subscribe = |it| endpoint().subscribe(&address, &it).unwrap();
        let (every, idle) =
            (subscribe(Subscription::holding(3)), subscribe(Subscription::newest(2)));
        // Nothing polls this one, as if its process were stopped.
        let transport = ferrow_socket::SocketTransport::new().unwrap();
        let frozen =
            ferrow_runtime::Endpoint::builder().caller_driven().build(Box::new(transport)).unwrap();
        let frozen = frozen.subscribe(&address, &Subscription::newest(3)).unwrap();
        let reader = thread::spawn(move || tags(&every));
        let frame = vec![1; 256 << 10];
        (0..200)
            .for_each(|tag| publisher.publish("", MessageRef::new(&frame).with_tag(tag)).unwrap());
        let thawed = thread::spawn(move || (tags(&frozen), frozen.dropped()));
        drop(publisher);
        assert!(reader.join().unwrap().into_iter().eq(0..200));
        for (seen, dropped) in [thawed.join().unwrap(), (tags(&idle), idle.dropped())] {
            assert!(seen.is_sorted() && seen.ends_with(&[198, 199]) && dropped > 100, "{seen:?}");
            assert_eq!(seen.len() as u64 + dropped, 200);
        }
    });
}

#[test]
fn on_shared_memory_all_subscribers_read_one_loan() {
    let directory = tempfile::tempdir().unwrap();
    let (server, address) = serve(&format!("shm://{}/frames", directory.path().display()));
    let early = thread::spawn({
        let address = address.clone();
        move || {
            [(); 2].map(|()| {
                endpoint().subscribe(&address, &Subscription::holding(1).in_place()).unwrap()
            })
        }
    });
    let publisher = server.publisher().unwrap();
    assert_eq!(publisher.wait_for_subscribers(2, AMPLE).unwrap(), 2);
    let mut loan = server.loan(1 << 20).unwrap();
    loan.fill(9);
    publisher.publish("frames", &Message::new(loan)).unwrap();
    for subscriber in early.join().unwrap() {
        let sample = subscriber.recv().unwrap();
        assert!(sample.message().is_in_place() && sample.message().payload()[..] == [9; 1 << 20]);
    }
}

#[test]
fn a_sample_that_is_too_large_for_one_subscriber_reaches_the_others() {
    let (server, address) = serve("tcp://127.0.0.1:0");
    let publisher = server.publisher().unwrap();
    let small = endpoint_with(Settings::default().max_payload_bytes(100));
    let [small, large] =
        [small, endpoint()].map(|it| it.subscribe(&address, &Subscription::holding(1)).unwrap());
    assert!(matches!(publisher.publish("", &[0; 101]), Err(Error::Send(_))));
    large.recv().unwrap();
    publisher.publish("", tagged(1)).unwrap();
    drop(publisher);
    assert_eq!((tags(&small), small.dropped(), tags(&large)), (vec![1], 1, vec![1]));
}
