//! The programs of `jobs`, under MPICH's and Open MPI's launchers.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use ferrow_trials::Hosts;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::jobs::AS_A_RANK;
use crate::sandbox::{Run, Sandbox};

const MPIEXEC: &str = "mpiexec.hydra";

fn playing(mut mpiexec: Command, sandbox: &Sandbox, flags: &[&str], part: &str) -> Command {
    mpiexec.args(flags).arg(env::current_exe().unwrap()).args(AS_A_RANK).stdin(Stdio::null());
    mpiexec.env("PART", part).env("FERROW_DIR", sandbox.path("run")).env_remove("FERROW_HOST");
    ferrow_os::die_with_parent(&mut mpiexec);
    mpiexec
}

fn on_one_node(sandbox: &Sandbox, flags: &[&str], part: &str) -> Command {
    let mut mpiexec = Command::new(MPIEXEC);
    mpiexec.args(["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]);
    playing(mpiexec, sandbox, flags, part)
}

/// Hydra reaches the other hosts by a script that stands for `rsh`. Each takes `slots` ranks in turn.
fn on_nodes(hosts: &Hosts, slots: u32, sandbox: &Sandbox, ranks: &str, part: &str) -> Command {
    let enter = |host| {
        let command = hosts.command(host, "sh");
        let words = command.get_args().map(|word| word.to_str().unwrap());
        let (program, words) = (command.get_program().display(), Vec::from_iter(words).join(" "));
        format!("{}) shift; exec {program} {words} -c \"$*\";;\n", hosts.address(host))
    };
    let script = format!("#!/bin/sh\ncase $1 in\n{}esac\n", String::from_iter((0..3).map(enter)));
    sandbox.write("rsh", script);
    fs::set_permissions(sandbox.path("rsh"), Permissions::from_mode(0o700)).unwrap();
    let list = Vec::from_iter((0..3).map(|host| format!("{}:{slots}", hosts.address(host))));
    let mut mpiexec = hosts.command(0, MPIEXEC);
    mpiexec.args(["-launcher", "rsh", "-launcher-exec"]).arg(sandbox.path("rsh"));
    let flags = ["-localhost", hosts.address(0), "-hosts", &list.join(","), "-n", ranks];
    playing(mpiexec, sandbox, &flags, part)
}

/// How many ranks reached the next by shared memory, and how many by TCP.
fn routes(mut job: Command) -> [usize; 2] {
    let output = String::from_utf8(job.succeeds()).unwrap();
    ["by shm", "by tcp"].map(|route| output.matches(route).count())
}

#[test]
fn the_all_reduce_runs_unchanged_and_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    for flags in [&["-n", "4"][..], &["-pmi-port", "-n", "4"]] {
        assert_eq!(routes(on_one_node(&sandbox, flags, "all-reduce")), [4, 0]);
    }
    on_one_node(&sandbox, &["-n", "1"], "ring").succeeds();
    assert_eq!(fs::read_dir(sandbox.path("run")).unwrap().count(), 0);
}

#[test]
fn it_runs_under_open_mpis_launcher_too() {
    let (sandbox, flags) = (Sandbox::new(), ["--allow-run-as-root", "--oversubscribe", "-n", "4"]);
    let hosts = Hosts::new(1).unwrap();
    let job = playing(hosts.command(0, "mpirun.openmpi"), &sandbox, &flags, "all-reduce");
    assert_eq!(routes(job), [4, 0]);
}

#[test]
fn ranks_on_several_nodes_share_memory_only_within_each() {
    let (hosts, sandbox) = (Hosts::new(3).unwrap(), Sandbox::new());
    assert_eq!(routes(on_nodes(&hosts, 2, &sandbox, "6", "all-reduce")), [3, 3]);
    // Ranks 3 and 0 are on one node, under two daemons.
    assert_eq!(routes(on_nodes(&hosts, 1, &sandbox, "4", "all-reduce")), [1, 3]);
}

#[test]
fn a_killed_rank_ends_the_job_on_every_node() {
    let (hosts, sandbox) = (Hosts::new(3).unwrap(), Sandbox::new());
    let mut job = on_nodes(&hosts, 2, &sandbox, "5", "wait").stdout(Stdio::null()).start();
    let processes = [0, 1, 2, 3, 4].map(|rank| {
        let said = job.says(&format!("rank {rank} is process "));
        Pid::from_raw(said.split_whitespace().nth(4).unwrap().parse().unwrap())
    });
    kill(processes[2], Signal::SIGKILL).unwrap();
    assert!(!job.end().0.success());
    let is_over = |it: &Pid| fs::read(format!("/proc/{it}/cmdline")).unwrap_or_default().is_empty();
    crate::sandbox::eventually(|| processes.iter().all(is_over));
}

#[test]
fn a_rank_that_gives_up_fails_the_job() {
    let sandbox = Sandbox::new();
    let output = on_one_node(&sandbox, &["-n", "4"], "give up").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("it gives up"), "{output:?}");
}

#[test]
fn a_launcher_that_is_not_there_is_an_error_that_says_so() {
    let sandbox = Sandbox::new();
    for (descriptor, problem) in [("0", "non-socket"), ("999", "PMI_FD 999"), ("x", "not a number")]
    {
        let mut rank = Command::new(env::current_exe().unwrap());
        rank.args(AS_A_RANK).env("PART", "ring").env("FERROW_DIR", sandbox.path("run"));
        let output = rank.env("PMI_FD", descriptor).stdin(Stdio::null()).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(problem), "{output:?}");
    }
}
