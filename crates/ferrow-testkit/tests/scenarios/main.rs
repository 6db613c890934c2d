//! The scenario driver, in the simulator.

mod faulty;
mod found;
mod loans;

use ferrow_testkit::scenario::{Driver, Script};

#[test]
fn generated_scenarios_pass_and_reach_every_kind_of_event_and_fault() {
    let mut driver = Driver::simulated();
    driver.check(0..1600).unwrap();
    assert_eq!(driver.coverage().unreached(), [""; 0]);
    assert!(driver.coverage().count("arrived in place") > 1000);
}

#[test]
fn a_script_gives_the_same_trace_every_time_and_from_its_text() {
    for seed in 0..100 {
        let script = Script::generate(seed);
        let copy: Script = script.to_string().parse().unwrap();
        assert_eq!(copy, script);
        let [first, second] = [script, copy].map(|it| Driver::simulated().run(&it).unwrap());
        assert_eq!(first.to_string(), second.to_string(), "seed {seed}");
    }
}

#[test]
fn a_script_reads_the_same_however_it_was_saved() {
    let saved = "\u{feff}# A note\r\n\r\n\ta :  send\t1 bytes=3   id=1 # why\r\nsleep 2000us";
    assert_eq!(saved.parse::<Script>(), "a: send 1 id=1 bytes=3\nsleep 2ms\n".parse());
}

#[test]
fn a_bad_script_is_refused_with_its_line_and_the_cause() {
    for (line, cause) in [
        ("explode", "\"explode\" is not a step"),
        ("z: sync", "a worker is a letter"),
        ("a: connect 1", "to= is missing"),
        ("a: send 1 id=1 bites=3", "\"bites=3\" does not belong here"),
        ("a: send 1 id=1 count=100000 bytes=100000", "where the limit is"),
        ("a: write 1 id=1 offset=327680 bytes=1", "where the limit is 0"),
        ("a: loan id=1 offset=268435456 bytes=1", "where the limit is 0"),
        ("a: forward 1 id=2", "of= is missing"),
        ("sleep 5", "as in 20ms"),
        ("network cut-every=9..3", "a range goes upwards"),
    ] {
        let error = format!("cut\n{line}").parse::<Script>().unwrap_err().to_string();
        assert!(error.starts_with("line 2: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_step_that_makes_no_sense_is_skipped_and_the_trace_says_so() {
    let script = "a: send 7 id=1\nrestart a".parse().unwrap();
    let trace = Driver::simulated().run(&script).unwrap().to_string();
    assert!(trace.contains("# skipped: a: send 7 id=1 bytes=0\n"), "{trace}");
    assert!(trace.contains("# skipped: restart a\n"), "{trace}");
}
