//! A server whose disk is full, that is given more room, or that has nothing to do.

use std::io::Read;
use std::time::Duration;

use ferrow_cache::{CacheOptions, Client, Decline, Error, Room};

use crate::fixture::{
    Running, bytes_layout, create, exists, load, misses, noise, put, recomputable, transports,
    wait_until,
};

fn with_small_disk() -> Running {
    Running::set_up(|it, spill| {
        it.memory_budget(64 << 20).spill_directory(spill).disk_budget(1 << 20)
    })
}

#[test]
fn rows_that_can_be_recomputed_go_to_memory_when_the_disk_is_full() {
    let mut server = with_small_disk();
    let mut cache = recomputable(&server.local(), "rows");
    assert_eq!(put(&cache, 0..3000, 1000).added, 3000);
    assert_eq!(misses(&mut cache, 0..3000, 1000), []);
    assert!(cache.flush().unwrap_err().to_string().contains("which are in memory"));
    let mut loader = server.local().load_with("load", CacheOptions::new().recomputable()).unwrap();
    loader.push_rows(&bytes_layout(1000), 100, &noise(100_000)).unwrap();
    assert_eq!(loader.finish().unwrap().rows, 100);
    let promised = put(&create(&server.local(), "by hand"), 0..100, 1000);
    assert_eq!(promised.reason, Some(Decline::DiskBudget(1 << 20)));

    server.restart();
    let lost = misses(&mut recomputable(&server.local(), "rows"), 0..3000, 1000);
    assert!((1900..2100).contains(&lost.len()), "{}", lost.len());
    assert!(!exists(&server.local(), "load"));
}

#[test]
fn a_running_server_takes_larger_budgets_and_no_smaller() {
    let server = with_small_disk();
    let cache = create(&server.local(), "rows");
    assert!(put(&cache, 0..3000, 1000).declined > 0);
    let info = server.remote().configure(Room::new().memory_budget(1 << 20).disk_budget(8 << 20));
    let info = info.unwrap();
    assert_eq!((info.memory_budget_bytes, info.disk.unwrap().budget_bytes), (64 << 20, 8 << 20));
    assert_eq!(put(&cache, 0..3000, 1000).declined, 0);
}

#[test]
fn a_first_spill_directory_gets_the_rows_that_the_server_has_and_gives_back_its_own() {
    let mut earlier = Running::spilling(8 << 20);
    put(&create(&earlier.local(), "earlier"), 0..100, 8);
    earlier.stop();

    let mut server = Running::with(8 << 20, crate::fixture::SECRET);
    let (client, data) = (server.local(), noise(3 << 20));
    load(&client, "loaded", 1536 << 10, &data).unwrap();
    let mut cache = create(&client, "rows");
    put(&cache, 0..100, 7);
    assert!(put(&cache, 100..9000, 1000).declined > 0);
    let room = Room::new().spill_directory(earlier.spill_directory());
    assert!(matches!(server.remote().configure(room.clone()), Err(Error::Invalid(_))));
    assert!(client.configure(room).unwrap().disk.is_some());
    assert_eq!(put(&cache, 100..9000, 1000).declined, 0);
    assert_eq!(misses(&mut cache, 100..9000, 1000), []);
    assert_eq!(misses(&mut create(&client, "earlier"), 0..100, 8), []);

    server.stop();
    earlier.start();
    let (mut cache, mut out) = (create(&earlier.local(), "rows"), vec![0; data.len()]);
    assert_eq!([misses(&mut cache, 0..100, 7), misses(&mut cache, 100..9000, 1000)], [[], []]);
    earlier.local().open("loaded").unwrap().gather(&[0, 1], &mut out).unwrap();
    assert!(out == data);
}

#[test]
fn a_directory_with_a_cache_of_the_same_key_is_refused_and_both_stay_whole() {
    let (mut earlier, server) = (Running::spilling(1 << 20), Running::new());
    put(&create(&earlier.local(), "rows"), 0..100, 8);
    earlier.stop();
    put(&create(&server.local(), "rows"), 0..100, 9);
    let refused = server.local().configure(Room::new().spill_directory(earlier.spill_directory()));
    assert!(refused.unwrap_err().to_string().contains("\"rows\""));
    assert_eq!(misses(&mut create(&server.local(), "rows"), 0..100, 9), []);
    earlier.start();
    assert_eq!(misses(&mut create(&earlier.local(), "rows"), 0..100, 8), []);
}

#[test]
fn an_idle_server_stays_for_as_long_as_it_has_the_only_copy_of_a_row() {
    const IDLE: Duration = Duration::from_secs(1);
    let idle = || {
        let server = Running::set_up(|builder, _| builder.idle_timeout(IDLE));
        let client = server.local();
        (server, client)
    };
    let (keeper, client) = idle();
    put(&create(&client, "by hand"), 0..1, 8);
    drop(client);
    // This one starts to be idle later, so the first is overdue once this has gone.
    let (other, client) = idle();
    put(&recomputable(&client, "computed"), 0..1, 8);
    create(&client, "empty");
    drop(client);
    wait_until(|| other.has_ended());
    let client = Client::connect(transports(None), &keeper.unix).unwrap();
    assert!(client.drop_cache("by hand").unwrap());
    drop(client);
    wait_until(|| keeper.has_ended());
}

#[test]
fn a_row_that_is_on_its_way_when_the_directory_comes_is_written_there_too() {
    let (mut later, server) = (Running::spilling(64 << 20), Running::new());
    later.stop();
    let (client, data) = (server.local(), noise(24 << 20));
    let identity = client.server_info().unwrap().identity;
    // A read that ends makes the loader turn to the next source, and this one configures first.
    struct Configuring<F>(Option<F>);
    impl<F: FnOnce()> Read for Configuring<F> {
        fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
            self.0.take().into_iter().for_each(|configure| configure());
            Ok(0)
        }
    }
    let room = Room::new().spill_directory(later.spill_directory());
    let configure = Configuring(Some(|| _ = server.local().configure(room).unwrap()));
    let source = data[..20 << 20].chain(configure).chain(&data[20 << 20..]);
    let mut loader = client.load("rows").unwrap();
    loader.push_from(&bytes_layout(data.len()), 1, source).unwrap();
    loader.finish().unwrap();
    drop(server);
    later.start();
    assert!(later.local().open("rows").unwrap().get(0).unwrap().bytes() == data);
    assert_eq!(later.local().server_info().unwrap().identity, identity);
}
