//! Claims about a whole process: killed peers, leaks, the library, signals and forks.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use ferrow_core::{
    Access, Address, ConnectOptions, Event, Message, Region, RegionHandle, RmaError, Token,
    Transfer, TransportFactory,
};
use ferrow_fabric::{FabricBuilder, Settings};
use ferrow_testkit::{RealTime, Stage};
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{SysconfVar, sysconf};

use crate::addresses::sockets_and_fabric;
use crate::reactor::{Side, until};
use crate::rma::run;
use crate::{noise, pair};

on_every_provider![
    a_peer_killed_mid_transfer_is_noticed_and_every_buffer_comes_back,
    cycles_of_connect_and_close_leak_nothing,
];

const ROLE: &str = "FERROW_TEST_ROLE";

/// This very test, in a new process that finds `role` in its environment.
fn again(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(ROLE, role).args(["--exact", thread::current().name().unwrap()]);
    command.args(["--include-ignored", "--nocapture"]);
    command
}

/// Runs `story` where no other test disturbs it.
pub(crate) fn alone(environment: &[(&str, &str)], story: impl FnOnce()) {
    if env::var_os(ROLE).is_some() {
        // The providers' sockets of the other tests come along.
        let open = fs::read_dir("/proc/self/fd").unwrap().map(|it| it.unwrap().file_name());
        for descriptor in Vec::from_iter(open.map(|it| it.to_str().unwrap().parse().unwrap())) {
            if descriptor > 2 {
                _ = nix::unistd::close::<i32>(descriptor);
            }
        }
        return story();
    }
    let output = again("alone").envs(environment.iter().copied()).stderr(Stdio::inherit()).output();
    assert!(String::from_utf8_lossy(&output.unwrap().stdout).contains("1 passed"));
}

const MIB: usize = 1 << 20;

/// Serves a region, and writes without end to the one whose handle it is sent.
fn be_the_victim(address: &Address) {
    let mut stage = Stage::new(RealTime);
    let own = stage.add(FabricBuilder::new().admit_anyone().create().unwrap());
    let region = Region::new(32 * MIB, Access::ReadWrite).unwrap();
    stage[own].transport.rma().unwrap().register(&region).unwrap();
    println!("\nat {}", stage[own].transport.listen(address).unwrap());
    stage.until("a handle comes", |stage| {
        stage[own].open().first().is_some_and(|id| !stage[own].received(*id).is_empty())
    });
    let connection = stage[own].open()[0];
    let theirs = RegionHandle::from_bytes(stage[own].received(connection)[0].payload()).unwrap();
    stage[own].transport.send(connection, (&region.handle().to_bytes()).into(), None).unwrap();
    let write = Transfer::write(theirs, 0, vec![7; 4 * MIB]);
    while run(&mut stage, (own, connection), &write).is_ok() {}
}

fn a_peer_killed_mid_transfer_is_noticed_and_every_buffer_comes_back(address: &Address) {
    if env::var_os(ROLE).is_some() {
        return be_the_victim(address);
    }
    let mut victim = again("victim").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines();
    let theirs = lines.find_map(|line| line.unwrap().strip_prefix("at ")?.parse().ok()).unwrap();
    // With no keepalive and no resuming, only the provider or the lifeline can tell.
    let settings = Settings::default().keepalive(None).reconnect_timeout(Duration::ZERO);
    let (mut stage, [own, other]) = pair(&FabricBuilder::new().admit_anyone().settings(settings));
    let (bystander, _) = stage.join(other, own, address);
    let region = Region::new(4 * MIB, Access::Write).unwrap();
    stage[own].transport.rma().unwrap().register(&region).unwrap();
    let connection = stage[own].transport.connect(&theirs, &ConnectOptions::default()).unwrap();
    stage[own].transport.send(connection, (&region.handle().to_bytes()).into(), None).unwrap();
    stage.until("its writes land", |stage| {
        let mut first = [0];
        region.read(0, &mut first).unwrap();
        first == [7] && !stage[own].received(connection).is_empty()
    });
    let handle = RegionHandle::from_bytes(stage[own].received(connection)[0].payload()).unwrap();
    let data = bytes::Bytes::from(vec![9; 32 * MIB]);
    run(&mut stage, (own, connection), &Transfer::read(handle, 0, 1)).unwrap();

    let transport = &mut stage[own].transport;
    transport.send_owned(connection, &Message::new(data.clone()), None).unwrap();
    let write = Transfer::write(handle, 0, data.clone());
    transport.rma().unwrap().transfer(connection, &write, Token(u64::MAX)).unwrap();
    transport.flush();
    victim.kill().unwrap();
    victim.wait().unwrap();
    drop(write);

    stage.end_of(own, connection);
    let result = stage[own].result_of(Token(u64::MAX));
    assert!(matches!(result, Some(Err(RmaError::Interrupted(_)))), "{result:?}");
    run(&mut stage, (other, bystander), &Transfer::write(region.handle(), 0, "alive")).unwrap();
    stage[own].transport.rma().unwrap().deregister(region.handle()).unwrap();
    stage.until("every buffer is back", |stage| {
        stage[own].has_deregistered(region.handle()) && data.is_unique()
    });
    assert_eq!(region.into_bytes().unwrap()[..5], *b"alive");
}

/// Descriptors, threads, mappings, and the bytes that malloc has handed out.
pub(crate) fn holdings() -> [usize; 4] {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    let mappings = fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    // SAFETY: it has no preconditions.
    let heap = unsafe { libc::mallinfo2() };
    [count("/proc/self/fd"), count("/proc/self/task"), mappings, heap.uordblks + heap.hblkhd]
}

/// A domain does not close while it has a registration, so a leaked one shows as all of these.
fn cycles_of_connect_and_close_leak_nothing(address: &Address) {
    let usual = if address.scheme() == "ofi+tcp" { 1000 } else { 20 };
    let cycles = env::var("FERROW_TEST_CYCLES").map_or(usual, |count| count.parse().unwrap());
    // Without its caches, malloc counts only what is in use.
    let exact = ("GLIBC_TUNABLES", "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0");
    alone(&[exact, ("FI_OFI_RXM_MSG_RX_SIZE", "128")], || {
        let (mut sides, message) = ([Side::new(), Side::new()], noise(1000));
        let bound = sides[1].reactor.listen(address).unwrap();
        let mut holdings_after = |cycles| {
            for _ in 0..cycles {
                let channel = sides[0].reactor.connect(&bound).unwrap();
                until(&mut sides, |sides| sides[0].channel.is_some());
                until(&mut sides, |sides| sides[0].try_send(&message, 1, None));
                until(&mut sides, |sides| sides[1].received.pop().is_some());
                sides[0].reactor.close(channel);
                until(&mut sides, |sides| sides.iter().all(|side| side.closed.is_some()));
                sides.iter_mut().for_each(Side::forget_channel);
            }
            holdings()
        };
        let (before, after) = (holdings_after(10), holdings_after(cycles));
        eprintln!("{address}: {before:?}, and after {cycles} cycles {after:?}");
        assert_eq!(before[..2], after[..2], "descriptors and threads");
        assert!(after[2] <= before[2] + 8, "mappings");
        assert!(after[3] <= before[3] + (64 << 10), "memory");
        assert!(message.is_unique());
    });
}

#[test]
fn on_tcp_a_call_for_which_there_is_no_memory_is_refused_and_leaves_nothing() {
    alone(&[], || {
        let mut sides = [Side::new(), Side::new()];
        let bound = sides[1].reactor.listen(&"ofi+tcp://127.0.0.1:0".parse().unwrap()).unwrap();
        let descriptors = holdings()[0];
        sides[0].reactor.connect(&bound).unwrap();
        let pages = fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = pages.split(' ').next().unwrap().parse().unwrap();
        let page_bytes = sysconf(SysconfVar::PAGE_SIZE).unwrap().unwrap() as u64;
        // A queue's buffers take more than this leaves.
        let (soft, hard) = getrlimit(Resource::RLIMIT_AS).unwrap();
        setrlimit(Resource::RLIMIT_AS, pages * page_bytes + MIB as u64, hard).unwrap();
        until(&mut sides, |sides| sides[0].closed.is_some());
        setrlimit(Resource::RLIMIT_AS, soft, hard).unwrap();

        let fault = sides[0].closed.take().flatten().unwrap();
        assert!(fault.to_string().contains("memory"), "{fault}");
        until(&mut sides, |_| holdings()[0] == descriptors);
    });
}

#[test]
fn without_the_library_sockets_work_and_a_fabric_address_says_what_to_install() {
    alone(&[("FERROW_LIBFABRIC", "/nowhere/libfabric.so.1")], || {
        let (mut stage, [client, server]) = pair(&sockets_and_fabric());
        let refusal = stage[server].transport.listen(&"ofi+tcp://127.0.0.1:0".parse().unwrap());
        let message = refusal.unwrap_err().to_string();
        assert!(
            message.contains("libfabric1 on Debian") && message.contains("/nowhere"),
            "{message}"
        );
        stage.join(client, server, &"tcp://127.0.0.1:0".parse().unwrap());
    });
}

#[test]
fn the_library_is_loaded_on_first_use_and_takes_over_no_signal() {
    alone(&[], || {
        let is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so");
        let caught = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
            u64::from_str_radix(mask.trim(), 16).unwrap() as u32 & !(1 << 31)
        };
        let (before, (mut stage, [client, server])) = (caught(), pair(&sockets_and_fabric()));
        stage.join(client, server, &"tcp://127.0.0.1:0".parse().unwrap());
        assert!(!is_loaded());
        stage.join(client, server, &"ofi+shm://127.0.0.1:0".parse().unwrap());
        assert!(is_loaded());
        assert_eq!(caught(), before);
    });
}

#[test]
fn files_of_a_killed_process_with_the_same_id_do_not_keep_shm_from_connecting() {
    alone(&[], || {
        let files = [0, 1, 2].map(|count| {
            format!("/dev/shm/{}:{}:{count}", std::process::id(), nix::unistd::getuid())
        });
        files.iter().for_each(|file| fs::write(file, [0xff; 4096]).unwrap());
        let (mut stage, [client, server]) = pair(&FabricBuilder::new());
        stage.join(client, server, &"ofi+shm://127.0.0.1:0".parse().unwrap());
        assert!(files.iter().all(|file| !fs::exists(file).unwrap()));
    });
}

#[test]
fn a_forked_child_leaves_tcp_and_shm_connections_alone_and_makes_its_own() {
    let addresses = ["ofi+tcp://127.0.0.1:0", "ofi+shm://127.0.0.1:0"];
    a_forked_child_disturbs_nothing(addresses, |address| {
        let (mut stage, [client, server]) = pair(&FabricBuilder::new());
        stage.join(client, server, address);
    });
}

#[test]
#[ignore = "cargo xtask verbs runs it"]
fn a_forked_child_leaves_verbs_connections_alone_and_is_told_why_it_can_have_none() {
    a_forked_child_disturbs_nothing([crate::VERBS], |address| {
        let refusal = FabricBuilder::new().admit_anyone().build().unwrap().listen(address);
        assert!(refusal.unwrap_err().to_string().contains("spawn this process instead"));
    });
}

fn a_forked_child_disturbs_nothing<const N: usize>(addresses: [&str; N], in_child: fn(&Address)) {
    alone(&[], || {
        let addresses = addresses.map(|address| address.parse().unwrap());
        let (mut stage, [client, server]) = pair(&FabricBuilder::new().admit_anyone());
        let ends = addresses.each_ref().map(|address| stage.join(client, server, address));
        // SAFETY: the child leaves by `_exit`, and the C library keeps its allocator usable in it.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let story = std::panic::AssertUnwindSafe(move || {
                let has_failed = |event: &Event| matches!(event, Event::EndpointFailed { .. });
                stage.until("it fails", |stage| stage[client].events.iter().any(has_failed));
                drop(stage);
                addresses.iter().for_each(in_child);
            });
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(std::panic::catch_unwind(story).is_err().into()) }
        }
        let status = nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(child), None).unwrap();
        assert!(matches!(status, nix::sys::wait::WaitStatus::Exited(_, 0)), "{status:?}");
        for (outgoing, incoming) in ends {
            stage[client].transport.send(outgoing, "still here".into(), None).unwrap();
            stage.until("it arrives", |stage| !stage[server].received(incoming).is_empty());
            assert_eq!(stage[client].transport.counters(outgoing).unwrap().reconnects, 0);
        }
    });
}

#[test]
fn a_child_that_is_forked_while_another_thread_dials_can_use_tcp_and_shm() {
    alone(&[], || {
        let join = || {
            for scheme in ["ofi+tcp", "ofi+shm"] {
                let (mut stage, [client, server]) = pair(&FabricBuilder::new());
                stage.join(client, server, &format!("{scheme}://127.0.0.1:0").parse().unwrap());
            }
        };
        let fork = || {
            // SAFETY: the child leaves by `_exit`, and the C library keeps its allocator usable.
            let child = unsafe { libc::fork() };
            if child == 0 {
                nix::unistd::alarm::set(60);
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(std::panic::catch_unwind(join).is_err().into()) }
            }
            nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(child), None).unwrap()
        };
        // The first of these forks fall into the loading of the library.
        let dialler = thread::spawn(move || (0..10).for_each(|_| join()));
        while !dialler.is_finished() {
            let status = fork();
            assert!(matches!(status, nix::sys::wait::WaitStatus::Exited(_, 0)), "{status:?}");
        }
        dialler.join().unwrap();
    });
}
