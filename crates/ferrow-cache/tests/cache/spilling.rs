use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::path::Path;

use ferrow_cache::{CacheOptions, Decline, Directory, Error, Rejection, Server};
use ferrow_core::TransportFactory;

use crate::fixture::{
    Running, bytes_layout, create, load, misses, noise, put, row_of, transports, wait_until,
};

fn second_server(directory: &Path) -> ErrorKind {
    let builder = Server::builder(transports(None).create().unwrap());
    match builder.spill_directory(directory).build() {
        Err(Error::Io { directory: Some(Directory::Spill), source, .. }) => source.kind(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn rows_and_an_index_that_outgrow_memory_are_read_from_disk() {
    let mut server = Running::spilling(1 << 20);
    for (name, rows, row_bytes) in
        [("small", 200_000, 20), ("large", 30, 150_528), ("long", 2, 2_500_000)]
    {
        let data = noise(rows * row_bytes);
        let info = load(&server.local(), name, row_bytes, &data).unwrap();
        assert!(
            info.rows_on_disk() > 0
                && server.local().server_info().unwrap().memory_used_bytes <= 1 << 20
        );
        for _ in 0..2 {
            for client in server.both() {
                let mut out = vec![0; data.len()];
                client
                    .open(name)
                    .unwrap()
                    .gather(&Vec::from_iter(0..rows as u64), &mut out)
                    .unwrap();
                assert!(out == data, "{name}");
            }
            server.restart();
        }
    }
}

#[test]
fn a_cache_can_opt_out_of_spilling_and_cannot_demand_it_without_a_directory() {
    let mut server = Running::spilling(1 << 20);
    let (cache, _) = server.local().create("rows", CacheOptions::new().spill(false)).unwrap();
    assert!(put(&cache, 0..20, 100_000).declined > 0 && server.files(".rows").is_empty());
    server.restart();
    assert_eq!(server.local().list().unwrap(), []);

    let refused = Running::new().local().create("rows", CacheOptions::new().spill(true));
    assert!(matches!(refused, Err(Error::Rejected { reason: Rejection::NoSpillDirectory, .. })));
}

#[test]
fn after_a_restart_clients_carry_on_and_the_rows_come_back_to_memory() {
    let mut server = Running::spilling(64 << 20);
    let client = server.local();
    client.create_session("empty").unwrap();
    let mut caches = server.both().map(|client| create(&client, "rows"));
    put(&caches[0], 0..1000, 10_000);
    let before = client.server_info().unwrap();
    server.restart();

    let after = client.server_info().unwrap();
    assert!(after.identity == before.identity && after.run != before.run);
    assert_eq!(client.sessions().unwrap()[1].name, "empty");
    assert_eq!(put(&caches[1], 990..1010, 10_000).added, 10);
    assert_eq!(put(&caches[0], 1000..1020, 10_000).added, 10);
    wait_until(|| client.stat("rows").unwrap().rows_in_memory() == 1020);
    caches.iter_mut().for_each(|cache| assert_eq!(misses(cache, 0..1020, 10_000), []));
}

#[test]
fn a_dropped_or_unfinished_cache_leaves_no_file_and_a_stale_handle_no_rows() {
    let mut server = Running::spilling(1 << 20);
    let client = server.local();
    let stale = create(&client, "../x");
    put(&stale, 0..1, 8);
    client.drop_cache("../x").unwrap();
    assert!(server.files(".rows").is_empty());
    create(&client, "../x");
    let mut loader = client.load("unfinished").unwrap();
    loader.push_rows(&bytes_layout(1 << 10), 12 << 10, &noise(12 << 20)).unwrap();
    server.restart();

    assert!(matches!(loader.finish(), Err(Error::Disconnected { .. })));
    assert!(matches!(stale.put(1, row_of(1, 8).borrowed()), Err(Error::Dropped(_))));
    assert_eq!(Vec::from_iter(client.list().unwrap().iter().map(|it| it.rows)), [0]);
    assert_eq!(server.files(".rows").len(), 1);
    assert!(!server.spill_directory().join("../x").exists());
}

#[test]
fn the_disk_budget_declines_rows_until_a_cache_is_dropped() {
    let server =
        Running::set_up(|builder, spill| builder.spill_directory(spill).disk_budget(1 << 20));
    let client = server.remote();
    load(&client, "other", 1000, &noise(500_000)).unwrap();
    let mut cache = create(&client, "rows");
    let stored = put(&cache, 0..1000, 1000);
    assert_eq!(stored.reason, Some(Decline::DiskBudget(1 << 20)));
    let on_disk: u64 = server.files("s").iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!((1_040_000..=1 << 20).contains(&on_disk), "{on_disk}");
    assert_eq!(misses(&mut cache, 0..1000, 1000).len() as u64, stored.declined);
    client.drop_cache("other").unwrap();
    assert_eq!(put(&cache, 0..1000, 1000).declined, 0);
}

#[test]
fn a_directory_in_use_or_of_a_newer_format_is_refused_and_left_untouched() {
    let server = Running::spilling(1 << 20);
    assert_eq!(second_server(&server.spill_directory()), ErrorKind::ResourceBusy);
    fs::remove_file(server.spill_directory().join("ferrow-lock")).unwrap();
    assert_eq!(second_server(&server.spill_directory()), ErrorKind::ResourceBusy);

    let newer = tempfile::tempdir().unwrap();
    let files = [("ferrow-format", "ferrow-cache 2\n"), ("ferrow-0000000000000001.rows", "rows")];
    files.iter().for_each(|(name, text)| fs::write(newer.path().join(name), text).unwrap());
    assert_eq!(second_server(newer.path()), ErrorKind::Unsupported);
    assert_eq!(fs::read_dir(newer.path()).unwrap().count(), 2);
    assert!(
        files
            .iter()
            .all(|(name, text)| fs::read(newer.path().join(name)).unwrap() == text.as_bytes())
    );
}

/// A lease makes the server's open of a file wait, as a disk that hangs would.
#[test]
fn a_disk_that_hangs_every_worker_delays_no_heartbeat_and_no_read_from_memory() {
    use nix::libc::{F_GETLEASE, F_RDLCK, F_SETLEASE, F_SETOWN, fcntl};
    let server = Running::set_up(|builder, spill| builder.spill_directory(spill).workers(1));
    let client = server.remote();
    load(&client, "rows", 3, b"row").unwrap();
    let path = server.spill_directory().join("ferrow-sessions-new");
    let leased = fs::write(&path, "").and_then(|()| fs::File::open(&path)).unwrap();
    let descriptor = leased.as_raw_fd();
    // SAFETY: these commands take a number, and touch no memory.
    let control = |command, argument: i32| unsafe { fcntl(descriptor, command, argument) };
    // A child that another test is starting may hold the file open for writing a moment longer.
    wait_until(|| control(F_SETLEASE, F_RDLCK) == 0);
    // Without an owner nobody gets the signal.
    assert_eq!(control(F_SETOWN, 0), 0);
    std::thread::scope(|scope| {
        // More than the worker's queue holds.
        let create = |n: u32| (server.local(), n.to_string());
        let writers = (0..100)
            .map(create)
            .map(|(it, name)| scope.spawn(move || it.create_session(&name).unwrap()));
        let writers: Vec<_> = writers.collect();
        wait_until(|| control(F_GETLEASE, 0) != F_RDLCK && client.sessions().unwrap().len() == 101);
        client.ping().unwrap();
        assert_eq!(client.open("rows").unwrap().get(0).unwrap().bytes(), b"row");
        assert!(!writers.iter().any(|writer| writer.is_finished()));
        drop(leased);
    });
}
