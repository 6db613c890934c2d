//! `ferrow run` with programs that never join.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::sandbox::{Run, Running, Sandbox, eventually};

/// Leaves a child in a session of its own, which ignores SIGTERM and holds the output open.
const ESCAPE: &str = r#"(setsid sh -c 'trap "" TERM; echo $$ > escaped; exec sleep 600' &)
    until test -s escaped; do sleep 0.01; done"#;

fn script(sandbox: &Sandbox, flags: &[&str], script: &str) -> Command {
    sandbox.ferrow(&[&["run"], flags, &["--", "sh", "-c", script]].concat())
}

/// A shell that runs `script`, in which `ferrow` is the program under test.
fn shell(sandbox: &Sandbox, script: &str) -> Command {
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_ferrow"));
    let path = format!("{}:{}", program.parent().unwrap().display(), env!("PATH"));
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).current_dir(sandbox.path("")).stdin(Stdio::null());
    shell.env("PATH", path).env("FERROW_DIR", sandbox.path("run")).env("SHELL", "/bin/sh");
    shell
}

fn sorted_lines(output: Vec<u8>) -> Vec<String> {
    let mut lines = Vec::from_iter(String::from_utf8(output).unwrap().lines().map(String::from));
    lines.sort();
    lines
}

fn process_in(sandbox: &Sandbox, file: &str) -> Pid {
    let read = || fs::read_to_string(sandbox.path(file)).ok()?.strip_suffix('\n')?.parse().ok();
    eventually(|| read().is_some());
    Pid::from_raw(read().unwrap())
}

/// As `ps` shows it, or `None` once the process is gone.
fn state_of(process: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    stat.rsplit(") ").next()?.chars().next().filter(|state| *state != 'Z')
}

#[track_caller]
fn assert_nothing_is_left(sandbox: &Sandbox) {
    assert_eq!(state_of(process_in(sandbox, "escaped")), None);
    assert_eq!(fs::read_dir(sandbox.path("run")).unwrap().count(), 0);
}

fn with_an_escaped_child(sandbox: &Sandbox) -> Running {
    let text = format!("echo $PPID > daemon; echo $$ > rank; {ESCAPE}; echo ready >&2; sleep 600");
    let mut job = script(sandbox, &["-n", "1"], &text).process_group(0).start();
    job.says("ready");
    job
}

#[test]
fn each_rank_knows_its_place_and_only_the_first_has_the_input() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "typed");
    let text = r#"printf "$FERROW_RANK of $FERROW_SIZE: $(cat)""#;
    let mut job = script(&sandbox, &["-n", "3", "--tag-output"], text);
    let output = job.stdin(fs::File::open(sandbox.path("input")).unwrap()).succeeds();
    assert_eq!(sorted_lines(output), ["[0] 0 of 3: typed", "[1] 1 of 3: ", "[2] 2 of 3: "]);
}

#[test]
fn long_lines_that_are_written_in_pieces_arrive_whole() {
    let text =
        r#"for line in 1 2 3 4 5; do head -c 300000 /dev/zero | tr '\0' $FERROW_RANK; echo; done"#;
    let lines = sorted_lines(script(&Sandbox::new(), &["-n", "4"], text).succeeds());
    assert!(lines == Vec::from_iter((0..20).map(|line| (line / 5).to_string().repeat(300_000))));
}

#[test]
fn binary_output_of_one_rank_is_not_changed() {
    let (sandbox, mut bytes) = (Sandbox::new(), vec![0; 3 << 20]);
    fastrand::Rng::with_seed(1).fill(&mut bytes[..1 << 20]);
    sandbox.write("bytes", &bytes);
    assert!(
        script(&sandbox, &["-n", "2"], "test $FERROW_RANK = 0 || cat bytes").succeeds() == bytes
    );
}

#[test]
fn a_failed_rank_ends_the_job_with_its_status() {
    for (failure, status, phrase) in [
        ("exit 7", 7, "rank 1 exited with status 7"),
        ("kill -ALRM $$", 142, "rank 1 was killed by SIGALRM"),
        ("kill -40 $$", 168, "rank 1 was killed by signal 40"),
    ] {
        let text = format!("test $FERROW_RANK = 1 && {failure}; sleep 600");
        let (ended, said) =
            script(&Sandbox::new(), &["-n", "3", "--grace=1h"], &text).start().end();
        assert!(ended.code() == Some(status) && said.contains(phrase), "{ended}: {said}");
    }
}

#[test]
fn signals_are_passed_on_and_a_rank_that_ignores_the_last_is_killed() {
    let text = r#"trap 'echo "$FERROW_RANK saved" >&2' USR1; trap 'echo "$FERROW_RANK stays" >&2' TERM
        echo "$FERROW_RANK ready" >&2; while :; do sleep 0.01; done"#;
    let sandbox = Sandbox::new();
    let mut job = script(&sandbox, &["-n", "2", "--grace=1s"], text).start();
    for (word, signal) in [("ready", Signal::SIGUSR1), ("saved", Signal::SIGTERM)] {
        (0..2).for_each(|rank| _ = job.says(&format!("{rank} {word}")));
        job.signal(signal);
    }
    let (status, said) = job.end();
    assert!(status.code() == Some(137) && said.contains("--grace"), "{status}: {said}");
}

#[test]
fn a_job_is_stopped_continued_and_ended_as_one_process_would_be() {
    let sandbox = Sandbox::new();
    let text = "echo $$ > rank; exec sleep 600";
    let mut job = script(&sandbox, &["-n", "1"], text).process_group(0).start();
    let both = [process_in(&sandbox, "rank"), Pid::from_raw(job.child.id() as i32)];
    job.signal(Signal::SIGTSTP);
    eventually(|| both.map(state_of) == [Some('T'); 2]);
    job.signal(Signal::SIGCONT);
    eventually(|| both.map(state_of) == [Some('S'); 2]);
    job.signal(Signal::SIGTERM);
    let (status, said) = job.end();
    assert_eq!((status.signal(), &said[..]), (Some(Signal::SIGTERM as i32), ""));
}

#[test]
fn on_a_terminal_the_first_rank_reads_the_keys_and_ctrl_c_comes_once() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "rank.sh",
        r#"trap 'count=$((count + 1))' INT; trap 'echo "interrupted $count"; exit' USR1
        read word; echo "read $word"
        until test -n "$count"; do sleep 0.01; done; echo waiting; while :; do sleep 0.01; done"#,
    );
    let job = "script -qec 'echo $$ > launcher; exec env --default-signal=INT ferrow run -n 1 --grace 1h sh rank.sh' /dev/null";
    let mut terminal = shell(&sandbox, job).stdin(Stdio::piped()).stdout(Stdio::piped()).start();
    let mut keys = terminal.child.stdin.take().unwrap();
    let mut screen =
        BufReader::new(terminal.child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut shows = |phrase| screen.find(|line| line.contains(phrase)).unwrap();

    keys.write_all(b"hello\n").unwrap();
    shows("read hello");
    keys.write_all(b"\x03").unwrap();
    shows("waiting");
    // A second SIGINT would come ahead of this, by the same way.
    kill(process_in(&sandbox, "launcher"), Signal::SIGUSR1).unwrap();
    assert_eq!(shows("interrupted").trim(), "interrupted 1");
    terminal.end();
}

#[test]
fn no_child_of_a_rank_outlives_a_job_that_succeeds() {
    let sandbox = Sandbox::new();
    script(&sandbox, &["-n", "1", "--grace=0"], ESCAPE).succeeds();
    assert_nothing_is_left(&sandbox);
}

#[test]
fn nothing_outlives_a_sigkill_to_the_launcher_its_group_or_the_daemon() {
    for victim in ["launcher", "group", "daemon"] {
        let sandbox = Sandbox::new();
        let mut job = with_an_escaped_child(&sandbox);
        let launcher = Pid::from_raw(job.child.id() as i32);
        let (killed, phrase) = match victim {
            "launcher" => (kill(launcher, Signal::SIGKILL), "`ferrow run` was killed"),
            "group" => (killpg(launcher, Signal::SIGKILL), "`ferrow run` was killed"),
            _ => (kill(process_in(&sandbox, "daemon"), Signal::SIGKILL), "the daemon of job"),
        };
        killed.unwrap();
        let (_, said) = job.end();
        assert!(said.contains(phrase) && said.contains("watchdog"), "{victim}: {said}");
        assert_eq!(state_of(process_in(&sandbox, "rank")), None);
        assert_nothing_is_left(&sandbox);
    }
}

#[test]
fn a_child_that_the_launcher_inherited_is_not_the_jobs_to_kill() {
    let sandbox = Sandbox::new();
    let text = "sleep 600 >&- 2>&- & echo $! > bystander; exec ferrow run -n 1 true";
    shell(&sandbox, text).succeeds();
    let bystander = process_in(&sandbox, "bystander");
    assert!(state_of(bystander).is_some());
    kill(bystander, Signal::SIGKILL).unwrap();
}

#[test]
fn a_reader_that_leaves_ends_the_job_quietly_and_a_full_disk_is_an_error() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.ferrow(&["run", "-n", "2", "yes"]).stdout(Stdio::piped()).start();
    job.child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let (status, said) = job.end();
    assert_eq!((status.code(), &said[..]), (Some(141), ""));

    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let mut job = sandbox.ferrow(&["run", "-n", "2", "echo"]);
    job.stdout(full).fails(&["cannot write to standard output"]);
}

#[test]
fn a_reader_that_has_stalled_does_not_keep_a_job_from_being_ended() {
    let sandbox = Sandbox::new();
    let text = "head -c 100000 /dev/zero; echo ready >&2; exec yes";
    let mut job =
        script(&sandbox, &["-n", "1", "--grace=0.1"], text).stdout(Stdio::piped()).start();
    job.says("ready");
    job.signal(Signal::SIGTERM);
    assert!(!job.end().0.success());
}

#[test]
fn further_signals_do_not_prolong_the_wait_for_a_stalled_reader() {
    let sandbox = Sandbox::new();
    let text = "head -c 100000 /dev/zero; echo ready >&2; exec yes";
    let mut job = script(&sandbox, &["-n", "1", "--grace=1s"], text).stdout(Stdio::piped()).start();
    job.says("ready");
    eventually(|| {
        job.signal(Signal::SIGTERM);
        job.child.try_wait().unwrap().is_some()
    });
    assert_eq!(job.end().0.signal(), Some(Signal::SIGTERM as i32));
}

#[test]
fn ctrl_c_again_ends_the_wait_for_a_stalled_reader() {
    let sandbox = Sandbox::new();
    sandbox.write("rank.sh", "head -c 100000 /dev/zero; echo $$ > rank; exec yes");
    let job = "exec script -qec 'echo $$ > launcher; exec env --default-signal=INT ferrow run -n 1 --grace 1h sh rank.sh >&3' /dev/null 3>&1 >/dev/null";
    let mut terminal = shell(&sandbox, job).stdin(Stdio::piped()).stdout(Stdio::piped()).start();
    let mut keys = terminal.child.stdin.take().unwrap();
    let [rank, launcher] = ["rank", "launcher"].map(|name| process_in(&sandbox, name));

    keys.write_all(b"\x03").unwrap();
    eventually(|| state_of(rank).is_none());
    // Two signals count as one if the launcher has not run in between. `script` itself ends only
    // once the keys have stopped.
    eventually(|| {
        _ = keys.write_all(b"\x03");
        state_of(launcher).is_none()
    });
    assert_eq!(terminal.end().0.code(), Some(130));
    assert_eq!(fs::read_dir(sandbox.path("run")).unwrap().count(), 0);
}

#[test]
fn the_soft_limit_on_open_files_is_raised_and_the_hard_one_is_named() {
    let sandbox = Sandbox::new();
    let output = shell(&sandbox, "ulimit -Sn 64; ferrow run -n 256 echo").succeeds();
    assert_eq!(output, [b'\n'; 256]);
    shell(&sandbox, "ulimit -n 64; ferrow run -n 256 echo").fails(&["256 ranks", "ulimit -Hn"]);
}

#[test]
fn a_job_that_cannot_start_is_refused_with_the_reason() {
    let sandbox = Sandbox::new();
    for ranks in ["0", "-1", "2.5", "65537"] {
        sandbox.ferrow(&["run", "-n", ranks, "true"]).fails(&["from 1 to 65536"]);
    }
    sandbox.write("notes", "no program");
    for (program, status) in [("no-such-program", 127), ("./notes", 126)] {
        let (ended, said) = sandbox.ferrow(&["run", "-n", "2", program]).start().end();
        assert!(ended.code() == Some(status) && said.contains(program), "{ended}: {said}");
    }
    assert_eq!(fs::read_dir(sandbox.path("run")).unwrap().count(), 0);
    fs::set_permissions(sandbox.path("run"), fs::Permissions::from_mode(0o777)).unwrap();
    sandbox.ferrow(&["run", "-n", "1", "true"]).fails(&["other users can write", "FERROW_DIR"]);
}

#[test]
fn what_an_inherited_child_orphans_during_the_job_is_not_the_jobs_to_kill() {
    let sandbox = Sandbox::new();
    let text = r#"(until test -e started; do sleep 0.01; done; (sleep 600 & echo $! > pid); mv pid bystander) >&- 2>&- &
        exec ferrow run -n 1 -- sh -c 'touch started; until test -e bystander; do sleep 0.01; done'"#;
    shell(&sandbox, text).succeeds();
    let bystander = process_in(&sandbox, "bystander");
    assert!(state_of(bystander).is_some());
    kill(bystander, Signal::SIGKILL).unwrap();
}

#[test]
fn a_job_that_is_ended_while_it_starts_starts_no_more_ranks() {
    let sandbox = Sandbox::new();
    let text = "touch rank-$FERROW_RANK; test $FERROW_RANK != 0 || kill $PPID; exec sleep 600";
    let (status, _) = script(&sandbox, &["-n", "1000"], text).start().end();
    assert_eq!(status.code(), Some(143));
    assert!(!sandbox.path("rank-999").exists());
}

#[test]
fn what_a_rank_has_printed_is_shown_when_another_fails() {
    let sandbox = Sandbox::new();
    // Perl holds its lines back unless it writes to a terminal.
    sandbox.write(
        "rank.sh",
        r#"test $FERROW_RANK = 0 || { until test -e printed; do sleep 0.01; done; exit 3; }
        echo "python: $PYTHONUNBUFFERED"
        perl -e 'print "line $_\n" for 1..20; open FILE, ">printed"; sleep 600'"#,
    );
    let job = "script -qec 'env -u PYTHONUNBUFFERED ferrow run -n 2 sh rank.sh' /dev/null";
    let mut terminal = shell(&sandbox, job).stdin(Stdio::piped()).stdout(Stdio::piped()).start();
    let screen = std::io::read_to_string(terminal.child.stdout.take().unwrap()).unwrap();
    assert_eq!(terminal.end().0.code(), Some(3));
    let lines = String::from_iter((1..=20).map(|number| format!("line {number}\r\n")));
    assert!(screen.starts_with(&format!("python: 1\r\n{lines}")), "{screen:?}");
}

#[test]
fn a_cache_server_that_a_rank_started_outlives_the_job_however_that_ends() {
    for end in ["true", "exit 3", "kill -KILL $PPID"] {
        let sandbox = Sandbox::new();
        let text = format!("ferrow cache start 2> said; {end}");
        let mut job = shell(&sandbox, &format!("exec ferrow run -n 1 sh -c '{text}'")).start();
        assert_eq!(job.end().0.success(), end == "true");
        sandbox.cache(&["stop"]).succeeds();
    }
}
