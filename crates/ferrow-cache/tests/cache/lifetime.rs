use std::io::{self, Read};
use std::process::{Command, Stdio};

use ferrow_cache::{Client, Error};
use ferrow_core::TransportFactory;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::fixture::{
    PATIENCE, Running, bytes_layout, create, load, noise, put, row_of, transports, wait_until,
};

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
        assert!(matches!(cache.get(0), Err(Error::Dropped(_))));
    }
    let used_bytes = || local.server_info().unwrap().memory_used_bytes;
    assert_eq!(row.bytes(), b"old");
    assert_eq!(used_bytes(), info.memory_bytes + successor.memory_bytes);
    drop(row);
    wait_until(|| remote.server_info().unwrap().memory_used_bytes == successor.memory_bytes);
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
    assert!(matches!(local.list(), Err(Error::Connect { .. })));
}

#[test]
fn an_abandoned_load_frees_its_name_and_its_memory() {
    let server = Running::new();
    let [loading, other] = server.both();
    let mut loader = loading.load("rows").unwrap();
    loader.push_rows(&bytes_layout(1024), 1024, &noise(1 << 20)).unwrap();
    drop(loader);
    wait_until(|| other.server_info().unwrap().memory_used_bytes == 0);
    load(&other, "rows", 3, b"row").unwrap();
}

/// The test runs itself again, as the loader.
#[test]
fn a_killed_loader_leaves_nothing_and_nobody_waiting() {
    const ADDRESS: &str = "FERROW_TEST_LOAD_INTO";
    if let Ok(address) = std::env::var(ADDRESS) {
        let client =
            Client::connect(transports(None), address.parse::<ferrow_cache::Servers>().unwrap())
                .unwrap();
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
    let waiter = client.watch("rows").unwrap();
    loader.kill().unwrap();
    loader.wait().unwrap();
    assert!(matches!(waiter.wait_ready(PATIENCE), Err(Error::Dropped(_))));
    assert_eq!(client.list().unwrap(), []);
    wait_until(|| client.server_info().unwrap().memory_used_bytes == 0);
}

#[test]
fn a_forked_child_connects_afresh_and_leaves_its_parent_connected() {
    let server = Running::new();
    let client = server.local();
    let mut cache = create(&client, "rows");
    put(&cache, 0..1, 100_000);
    // SAFETY: the child takes no lock but the allocator's, which is made whole across a fork.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        let reads = cache.get(0).is_ok_and(|row| row == row_of(0, 100_000));
        let writes = cache.put(1, row_of(1, 100_000).borrowed()).is_ok_and(|it| it.added == 1);
        drop((cache, client));
        // SAFETY: this ends the child without running the parent's exit handlers.
        unsafe { nix::libc::_exit(i32::from(!(reads && writes))) }
    };
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
    assert_eq!(cache.get(1).unwrap(), row_of(1, 100_000));
    assert_eq!(put(&cache, 0..3, 100_000).added, 1);
}

#[test]
fn a_server_without_clients_stops_after_its_idle_time() {
    let builder = ferrow_cache::Server::builder(transports(None).create().unwrap());
    builder.idle_timeout(std::time::Duration::from_millis(20)).build().unwrap().run().unwrap();
}
