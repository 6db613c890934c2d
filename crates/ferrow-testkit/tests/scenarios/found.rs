//! Scripts for faults that scenarios have found, and for corners that they seldom reach.

use ferrow_testkit::scenario::Driver;

/// Runs `script` on many networks' worth of chance, and returns the traces.
#[track_caller]
fn passes(script: &str) -> Vec<String> {
    let run = |seed| Driver::simulated().run(&format!("seed {seed}\n{script}").parse().unwrap());
    (0..60).map(|seed| run(seed).unwrap().to_string()).collect()
}

#[test]
fn a_request_outlasts_an_outage_that_an_open_connection_would() {
    for before_or_after in ["b: accept 1\nsleep 5s", "sleep 5s\nb: accept 1"] {
        passes(&format!(
            "a: connect 1 timeout=24h to=b
            sleep 10ms
            cut
            partition
            sleep 10ms
            {before_or_after}
            a: wait connection 1"
        ));
    }
}

#[test]
fn a_dial_that_gave_way_to_the_peers_makes_no_second_connection() {
    passes(
        "network delay=1ms partial-io
        a: accept 1
        b: accept 2
        a: stall
        b: peer 1 timeout=24h to=a
        a: peer 2 timeout=24h to=b
        b: disconnect 1 timeout=24h
        a: disconnect 2 timeout=24h",
    );
}

#[test]
fn a_request_that_was_held_up_and_repeated_makes_no_second_connection() {
    for microseconds in 2..6 {
        passes(&format!(
            "network hold-every=50..500
            b: accept 1
            a: connect 1 timeout=24h to=b
            sleep {microseconds}us
            cut
            a: disconnect 1 timeout=24h
            sleep 3s"
        ));
    }
}

#[test]
fn a_pause_holds_after_its_connection_has_merged() {
    let traces = passes(
        "tuning window=100
        a: peer 1 timeout=24h to=b
        a: send 1 id=1 bytes=1000
        sleep 10ms
        b: stall
        b: peer 2 timeout=24h to=a
        b: pause 2
        b: resume
        sleep 1s
        b: unpause 2",
    );
    for trace in traces {
        let at = |line| trace.find(line).expect(&trace);
        assert!(at("b> merged 2") < at("b: unpause") && at("b: unpause") < at("b> received"));
    }
}

#[test]
fn an_abort_in_the_middle_of_a_frame_tears_no_message_and_the_peer_finds_out() {
    // With no room for a last word, a listener's time runs out, and a dialler asks.
    for (aborts, peer, ending) in [("a", "b", "peer-lost"), ("b", "a", "peer-aborted")] {
        let traces = passes(&format!(
            "network buffer=1000
            b: accept 1
            a: connect 1 timeout=24h to=b
            sleep 10ms
            {peer}: stall
            {aborts}: send 1 id=1 bytes=600 count=3
            sleep 10ms
            {aborts}: disconnect 1 timeout=0
            {aborts}: wait end 1
            {peer}: wait end 1"
        ));
        for trace in traces {
            assert!(
                trace.contains("ended 1 aborted acknowledged=0 unknown=1 not-sent=2"),
                "{trace}"
            );
            assert!(trace.contains(&format!("{peer}> ended 1 {ending}")), "{trace}");
            assert_eq!(trace.matches("received").count(), 1, "{trace}");
        }
    }
}

#[test]
fn a_message_is_not_acknowledged_while_its_last_byte_is_missing() {
    // The window ends within the first message, at each byte around its end.
    for window in 60..70 {
        let script = format!(
            "tuning window={window}
            b: accept 1
            a: connect 1 timeout=24h to=b
            b: wait connection 1
            b: pause 1
            a: send 1 id=1 bytes=50
            sleep 5s
            b: disconnect 1 timeout=0"
        );
        let trace = Driver::simulated().run(&script.parse().unwrap()).unwrap().to_string();
        assert_eq!(trace.contains("b> received"), window >= 16 + 50, "{trace}");
    }
}

#[test]
fn a_transfer_gets_through_streams_too_short_lived_to_look_up_its_window() {
    passes(
        "tuning window=12
        network cut-every=200..400 direct-rma
        b: accept 1
        a: connect 1 timeout=24h to=b
        b: wait connection 1
        b: exchange 1 id=1
        a: wait exchange 1
        a: write 1 id=2 bytes=60
        a: wait transfer 1 id=2",
    );
}

#[test]
fn an_abort_is_heard_behind_any_number_of_packets() {
    // A turn ends after 256 packets. The first message takes three, and the others one each.
    for small in 250..258 {
        let sends = (0..small).map(|id| format!("a: send 1 id={id} silent\nsleep 10us\n"));
        let script = format!(
            "network shared-memory
            b: accept 1
            a: connect 1 timeout=24h to=b
            sleep 10ms
            b: stall
            a: send 1 id=1000 bytes=9000
            sleep 10us
            {}a: disconnect 1 timeout=0
            b: wait end 1",
            String::from_iter(sends)
        );
        let trace = Driver::simulated().run(&script.parse().unwrap()).unwrap().to_string();
        assert!(trace.contains("b> ended 1 peer-aborted"), "{trace}");
    }
}

#[test]
fn an_unreliable_connection_ends_after_a_loan_that_passed_its_credit() {
    let traces = passes(
        "tuning window=100
        network shared-memory
        b: accept 1
        a: connect 1 timeout=24h unreliable to=b
        b: wait connection 1
        b: pause 1
        a: send 1 id=1 bytes=50000 loan
        sleep 10ms
        b: disconnect 1 timeout=0",
    );
    assert!(traces.iter().all(|trace| trace.contains("b> received 1 id=1")), "{}", traces[0]);
}

#[test]
fn urgent_messages_get_through_streams_that_are_each_too_short_for_a_copy() {
    for window in [14, 100_000] {
        passes(&format!(
            "tuning window={window}
            network cut-every=34..1375
            a: accept 1
            b: connect 1 timeout=24h to=a
            b: send 1 id=1 bytes=1899 count=2 urgent
            b: disconnect 1 timeout=24h"
        ));
    }
}
