//! A few seeds of the cache against its model.

use std::process::{Command, Stdio};

#[test]
fn the_cache_matches_its_model_through_kills_power_cuts_and_damage() {
    let mut trial = Command::new(env!("CARGO_BIN_EXE_ferrow-trials"));
    let output =
        trial.args(["cache-model", "--seeds=10"]).stderr(Stdio::inherit()).output().unwrap();
    let tally = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success());
    // Whether a read or a kill meets its put is up to the scheduler, so only the attempt is due.
    for kind in
        ["read during a put", "kill during a put", "kill during a load", "power cut", "flipped bit"]
    {
        assert!(tally.contains(kind), "no seed reached a {kind}:\n{tally}");
    }
}
