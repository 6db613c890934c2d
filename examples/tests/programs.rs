//! Each program runs, and prints what it should.

use std::process::Command;

#[track_caller]
fn prints(program: &str, expected: &str) {
    let output = Command::new(program).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
}

#[test]
fn two_processes_exchange_a_message() {
    prints(env!("CARGO_BIN_EXE_two_processes"), "the child says hello\n");
}

#[test]
fn wire_alone_loses_and_repeats_nothing() {
    prints(env!("CARGO_BIN_EXE_wire_alone"), "100 messages arrived once and in order\n");
}

#[test]
fn socket_alone_echoes_over_each_kind_of_address() {
    prints(env!("CARGO_BIN_EXE_socket_alone"), "tcp echoes\nunix echoes\nshm echoes\n");
}

#[test]
fn a_transport_of_ones_own_conforms_and_serves_the_cache() {
    prints(env!("CARGO_BIN_EXE_own_transport"), "it conforms\n2000 rows came back\n");
}

#[test]
fn each_feature_of_the_facade_works() {
    prints(env!("CARGO_BIN_EXE_each_feature"), "core\ncache\nfabric\noob\nruntime\nsocket\n");
}

#[test]
fn the_parameter_server_outlives_a_worker() {
    let expected = "2 workers finished 300 shards, and the weight is 3.00\n";
    prints(env!("CARGO_BIN_EXE_parameter_server"), expected);
}

#[test]
fn the_service_answers_fails_and_gives_up() {
    let expected = "MANY CALLS AT ONCE\nthe server failed the call: there is nothing to shout\n\
        no reply came in time; the call may have run\n";
    prints(env!("CARGO_BIN_EXE_service"), expected);
}

#[test]
fn the_recorder_gets_every_frame_and_the_display_the_last() {
    let output = Command::new(env!("CARGO_BIN_EXE_fan_out")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    let (recorder, display) = said.split_once('\n').unwrap();
    assert_eq!(recorder, "the recorder saw 100 frames up to frame 99, and missed 0");
    let numbers = display.split([' ', ',', '\n']).filter_map(|word| word.parse::<u32>().ok());
    assert!(
        matches!(Vec::from_iter(numbers)[..], [seen, 99, missed] if seen + missed == 100),
        "{said}"
    );
}
