//! The shortest soak.

use std::process::Command;

#[test]
fn a_soak_that_leaks_does_all_its_work_and_then_fails_naming_what_grew() {
    let mut soak = Command::new(env!("CARGO_BIN_EXE_ferrow-trials"));
    let output = soak.args(["soak", "--minutes=0", "--leak"]).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    for gauge in ["soak's memory", "soak's descriptors", "soak's threads"] {
        assert!(complaint.contains(gauge), "{complaint}");
    }
}
