//! Programs that join the job that `ferrow run` starts. Each is this test program, run again.

#[path = "../../../ferrow/examples/all_reduce.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod all_reduce;

use std::error::Error;
use std::io::{self, Write};
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use ferrow::Job;
use ferrow::oob::PeerState;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::sandbox::{Run, Running, Sandbox, eventually};

pub(crate) const AS_A_RANK: [&str; 4] = ["--exact", "jobs::rank", "--ignored", "--nocapture"];

#[test]
#[ignore = "it is the program that the other tests start"]
fn rank() {
    let Ok(part) = env::var("PART") else { return };
    if let Err(error) = play(&part) {
        eprintln!("rank {} says: {error}", env::var("FERROW_RANK").unwrap_or_default());
        process::exit(if error.to_string() == "it gives up" { 3 } else { 1 });
    }
}

fn play(part: &str) -> Result<(), Box<dyn Error>> {
    if part == "all-reduce" {
        return all_reduce::train(300_001, 1);
    }
    let job = Job::join()?;
    let (rank, size) = (job.rank(), job.size());
    match part {
        "ring" => {
            job.send((rank + 1) % size, &rank.to_le_bytes())?;
            let (from, message) = job.recv()?;
            assert_eq!(
                (from, &message.payload()[..]),
                ((rank + size - 1) % size, &from.to_le_bytes()[..])
            );
            job.barrier()?;
        }
        "send and leave" if rank == 1 => job.send(0, "last words")?,
        "send and leave" => {
            eventually(|| job.channel().peers().unwrap()[1] == PeerState::Exited);
            assert_eq!(job.recv_from(1)?.payload(), "last words");
            assert!(job.send(1, "too late").unwrap_err().to_string().contains("rank 1"));
            assert!(job.send(2, "nobody").unwrap_err().to_string().contains("out of range"));
        }
        // Each rank waits in another way, and only rank 1 on the rank that is going to go.
        _ => {
            (0..size).try_for_each(|other| job.peer(other).map(drop))?;
            job.barrier()?;
            // In one write, since not every launcher keeps lines whole.
            io::stderr()
                .write_all(format!("rank {rank} is process {}\n", process::id()).as_bytes())?;
            match rank {
                0 => drop(job.peer(1)?.recv()?),
                1 => drop(job.recv_from(2)?),
                2 if part == "give up" => return Err("it gives up".into()),
                3 => job.barrier()?,
                _ => drop(job.recv_timeout(Duration::from_secs(600))?),
            }
        }
    }
    Ok(())
}

fn job(sandbox: &Sandbox, ranks: &str, part: &str) -> Command {
    let mut command = sandbox.ferrow(&["run", "-n", ranks, "--"]);
    command.arg(env::current_exe().unwrap()).args(AS_A_RANK).env("PART", part);
    command
}

/// Five ranks that all wait, and the process of rank 2.
fn waiting(sandbox: &Sandbox, routes_off: &str) -> (Running, Pid) {
    let mut command = job(sandbox, "5", "wait");
    let mut job = command.env("FERROW_ROUTES_OFF", routes_off).stdout(Stdio::null()).start();
    let said = [0, 1, 2, 3, 4].map(|rank| job.says(&format!("rank {rank} is process")));
    (job, Pid::from_raw(said[2].rsplit(' ').next().unwrap().parse().unwrap()))
}

#[track_caller]
fn assert_all_say(said: &str, ranks: &[u32], phrase: &str) {
    for rank in ranks {
        let own = format!("rank {rank} says");
        assert!(said.lines().any(|it| it.contains(&own) && it.contains(phrase)), "{rank}: {said}");
    }
}

#[test]
fn the_all_reduce_equals_the_serial_sum_on_each_route() {
    let sandbox = Sandbox::new();
    for (off, route) in [("", "by shm"), ("shm", "by tcp"), (" SHM, tcp", "by oob")] {
        let output = job(&sandbox, "4", "all-reduce").env("FERROW_ROUTES_OFF", off).succeeds();
        let output = String::from_utf8(output).unwrap();
        let good = output.lines().filter(|it| it.contains("serial sum") && it.contains(route));
        assert_eq!(good.count(), 4, "{output}");
    }
}

#[test]
fn a_job_works_with_one_rank_with_many_and_under_a_long_path() {
    let sandbox = Sandbox::new();
    let directory = sandbox.path("a long name ".repeat(12) + "end");
    for ranks in ["1", "64"] {
        job(&sandbox, ranks, "ring").env("FERROW_DIR", &directory).succeeds();
    }
    assert_eq!(fs::read_dir(directory).unwrap().count(), 0);
}

#[test]
fn what_a_rank_sent_before_it_left_can_be_read_afterwards() {
    job(&Sandbox::new(), "2", "send and leave").succeeds();
}

#[test]
fn killing_a_rank_ends_every_kind_of_wait_with_its_name_on_each_route() {
    for routes_off in ["", "shm", "shm,tcp"] {
        let sandbox = Sandbox::new();
        let (mut job, victim) = waiting(&sandbox, routes_off);
        kill(victim, Signal::SIGKILL).unwrap();
        let (status, said) = job.end();
        assert_eq!(status.code(), Some(137), "{said}");
        assert_all_say(&said, &[0, 1, 3, 4], "communication failed: rank 2");
        assert!(said.ends_with("rank 2 was killed by SIGKILL, which ended the job"), "{said}");
    }
}

#[test]
fn killing_the_launcher_costs_every_rank_its_lifeline() {
    let sandbox = Sandbox::new();
    let (mut job, _) = waiting(&sandbox, "");
    job.signal(Signal::SIGKILL);
    assert_all_say(&job.end().1, &[0, 1, 2, 3, 4], "lifeline lost: the daemon of job");
    assert_eq!(fs::read_dir(sandbox.path("run")).unwrap().count(), 0);
}

#[test]
fn the_status_is_that_of_the_rank_that_went_first_and_not_of_those_that_followed() {
    let (status, said) = job(&Sandbox::new(), "5", "give up").stdout(Stdio::null()).start().end();
    assert_eq!(status.code(), Some(3), "{said}");
}

#[test]
fn a_rank_that_exits_without_joining_fails_the_join_of_the_others() {
    let script = r#"test $FERROW_RANK = 1 || exec "$@""#;
    let sandbox = Sandbox::new();
    let mut job = sandbox.ferrow(&["run", "-n", "2", "sh", "-c", script, "sh"]);
    job.arg(env::current_exe().unwrap()).args(AS_A_RANK).env("PART", "ring").stdout(Stdio::null());
    job.fails(&["the fence cannot complete: rank 1 has exited"]);
}

#[test]
fn a_program_outside_a_job_or_with_a_bad_setting_is_told_why() {
    let mut alone = Command::new(env::current_exe().unwrap());
    alone.args(AS_A_RANK).env("PART", "ring").env_remove("FERROW_JOB_DIR").stdout(Stdio::null());
    alone.fails(&["not available: no daemon started this process"]);

    let sandbox = Sandbox::new();
    for (name, value, phrase) in [
        ("FERROW_ROUTES_OFF", "smh", "the routes are shm, tcp and oob"),
        ("FERROW_HOST", "0.0.0.0", "FERROW_HOST is \"0.0.0.0\""),
    ] {
        job(&sandbox, "1", "ring").env(name, value).stdout(Stdio::null()).fails(&[phrase]);
    }
}
