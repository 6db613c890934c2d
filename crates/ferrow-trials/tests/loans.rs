//! Loans between processes on shared memory. The driver's model allows any loan to be copied, so
//! these scripts also count the loans that arrive in place.

use std::process::Command;

use ferrow_testkit::scenario::{Driver, Processes};

/// The most loans that the reader of one connection holds in place.
const MOST_HELD: usize = 32;

/// Runs `script`, and returns its trace.
#[track_caller]
fn run(script: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let processes = Processes::new(move |launch| {
        let mut worker = Command::new(env!("CARGO_BIN_EXE_ferrow-trials"));
        worker.args(["worker", &format!("shm://{}/{}", directory.path().display(), launch.worker)]);
        Ok(worker)
    });
    let mut driver = Driver::processes(processes.noticing_loss()).requiring_alignment();
    let trace = driver.run(&script.parse().unwrap()).unwrap().to_string();
    assert!(!trace.contains("skipped"), "{trace}");
    trace
}

/// Connects `reader` to `a`, and has it hold what it gets, in place.
fn holder(reader: char, connection: usize) -> String {
    format!(
        "a: accept {connection}
        {reader}: connect {connection} timeout=24h to=a
        {reader}: wait connection {connection}
        {reader}: in-place {connection}
        {reader}: hold {connection}
        a: wait connection {connection}\n"
    )
}

/// Has `a` send `count` loans, and waits until they have arrived.
fn lend(reader: char, connection: usize, first: usize, count: usize) -> String {
    format!(
        "a: send {connection} id={first} bytes=50000 count={count} loan
        {reader}: wait message {connection} id={}
        a: wait flush {connection}\n",
        first + count - 1
    )
}

fn in_place(trace: &str, connection: usize) -> usize {
    let received = format!("> received {connection} ");
    trace.lines().filter(|line| line.contains(&received) && line.ends_with("in-place")).count()
}

#[test]
fn a_slow_holder_pins_a_bounded_number_of_loans_and_others_still_read_in_place() {
    let mut script = holder('b', 1) + &holder('c', 2);
    script.extend((0..10).map(|round| lend('b', 1, 10 * round, 10)));
    script += "b: stall\n";
    script.extend((10..20).map(|round| lend('c', 2, 10 * round, 10) + "c: release 2\nc: hold 2\n"));
    let trace = run(&script);
    assert_eq!([1, 2].map(|it| in_place(&trace, it)), [MOST_HELD, 100], "{trace}");
}

#[test]
fn loans_still_arrive_in_place_after_many_holders_were_killed() {
    let mut script = holder('c', 100) + &lend('c', 100, 1000, 3);
    for round in 0..20 {
        script += &(holder('b', round) + &lend('b', round, 10 * round, 10));
        script += &format!("kill b\na: wait end {round}\nrestart b\n");
    }
    let trace = run(&(script + "c: release 100"));
    assert_eq!(Vec::from_iter((0..20).map(|it| in_place(&trace, it))), [10; 20], "{trace}");
}

#[test]
fn a_loan_that_two_hold_outlasts_the_death_of_one_and_of_its_sender() {
    let trace = run(&format!(
        "{}{}a: loan id=1 bytes=50000
        a: forward 1 id=2 of=1
        a: forward 2 id=3 of=1
        a: drop id=1
        b: wait message 1 id=2
        c: wait message 2 id=3
        kill b
        a: wait end 1
        {}kill a
        c: wait end 2
        c: release 2",
        holder('b', 1),
        holder('c', 2),
        lend('c', 2, 10, 20)
    ));
    assert_eq!([1, 2].map(|it| in_place(&trace, it)), [1, 21], "{trace}");
}
