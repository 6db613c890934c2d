use std::io::{self, Read};
use std::process::{Command, Stdio};

use ferrow_cache::{Client, Error};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::fixture::{Running, bytes_layout, load, noise, transports, wait_until};

#[test]
fn a_dropped_cache_counts_until_its_last_row_is_let_go() {
    let server = Running::new();
    let [local, remote] = server.both();
    let info = load(&local, "rows", 3, b"old").unwrap();
    let caches = [local.open("rows").unwrap(), remote.open("rows").unwrap()];
    let row = local.open("rows").unwrap().get(0).unwrap();
    assert_eq!([(); 2].map(|()| remote.drop_cache("rows").unwrap()), [true, false]);

    let successor = load(&local, "rows", 3, b"new").unwrap();
    for mut cache in caches {
        assert!(matches!(cache.get(0), Err(Error::Dropped { .. })));
    }
    let used_bytes = || local.server_info().unwrap().used_bytes;
    assert_eq!(row.bytes(), b"old");
    assert_eq!(used_bytes(), info.memory_bytes + successor.memory_bytes);
    drop(row);
    wait_until(|| remote.server_info().unwrap().used_bytes == successor.memory_bytes);
}

#[test]
fn local_rows_outlive_the_server_and_remote_readers_are_told() {
    let server = Running::new();
    let [local, remote] = server.both();
    load(&local, "rows", 3, b"row").unwrap();
    let (mut near, mut far) = (local.open("rows").unwrap(), remote.open("rows").unwrap());
    drop(server);
    assert_eq!(near.get(0).unwrap().bytes(), b"row");
    assert!(matches!(far.get(0), Err(Error::Disconnected { .. })));
    assert!(matches!(local.list(), Err(Error::Disconnected { .. })));
}

#[test]
fn an_abandoned_load_frees_its_name_and_its_memory() {
    let server = Running::new();
    let [loading, other] = server.both();
    let mut loader = loading.load("rows").unwrap();
    loader.push_rows(&bytes_layout(1024), 1024, &noise(1 << 20)).unwrap();
    drop(loader);
    wait_until(|| other.server_info().unwrap().used_bytes == 0);
    load(&other, "rows", 3, b"row").unwrap();
}

/// The test runs itself again, as the loader.
#[test]
fn a_killed_loader_leaves_nothing() {
    const ADDRESS: &str = "FERROW_TEST_LOAD_INTO";
    if let Ok(address) = std::env::var(ADDRESS) {
        let client = Client::connect(transports(None), &address.parse().unwrap()).unwrap();
        let stalling = io::repeat(1).take(16 << 20).chain(io::stdin());
        _ = client.load("rows").unwrap().push_from(&bytes_layout(100), 1 << 20, stalling);
        return;
    }
    let server = Running::new();
    let mut loader = Command::new(std::env::current_exe().unwrap())
        .arg("a_killed_loader_leaves_nothing")
        .env(ADDRESS, server.unix.to_string())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let client = server.local();
    wait_until(|| client.stat("rows").is_ok_and(|info| info.rows > 0));
    loader.kill().unwrap();
    loader.wait().unwrap();
    wait_until(|| client.list().unwrap().is_empty());
    assert_eq!(client.server_info().unwrap().used_bytes, 0);
}

#[test]
fn a_forked_child_reads_local_rows_and_leaves_its_parent_connected() {
    let server = Running::new();
    let client = server.local();
    load(&client, "rows", 3, b"row").unwrap();
    let mut cache = client.open("rows").unwrap();
    // SAFETY: the child takes no lock but the allocator's, which is made whole across a fork.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        let reads = cache.get(0).is_ok_and(|row| row.bytes() == b"row");
        let is_told = matches!(client.list(), Err(Error::Forked));
        drop((cache, client));
        // SAFETY: this ends the child without running the parent's exit handlers.
        unsafe { nix::libc::_exit(i32::from(!(reads && is_told))) }
    };
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
    assert_eq!(client.stat("rows").unwrap().rows, 1);
}
