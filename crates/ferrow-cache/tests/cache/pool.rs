//! Several servers as one.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, RwLock};
use std::thread;

use ferrow_cache::{Batch, Build, CacheOptions, Client, Error, Field, Schema, Servers};
use ferrow_core::Address;

use crate::fixture::{
    PATIENCE, Running, SECRET, bytes_layout, create, load, misses, noise, pool, put, recomputable,
    row_of, transports, wait_until,
};

fn rows_on(server: &Running) -> u64 {
    server.local().stat("rows").map_or(0, |info| info.rows)
}

#[test]
fn loaded_rows_of_any_size_are_spread_and_come_back_in_order() {
    let servers = [(); 3].map(|()| Running::new());
    for (rows, row_bytes) in [(70_000, 3), (90, 100_000), (9, 1_500_000)] {
        let data = noise(rows * row_bytes);
        let info = load(&pool(&servers), "rows", row_bytes, &data).unwrap();
        assert_eq!((info.rows, info.id_bounds), (rows as u64, Some((0, rows as u64 - 1))));
        assert_eq!(servers.iter().map(rows_on).sum::<u64>(), info.rows);
        assert!(rows < 90 || servers.iter().all(|server| rows_on(server) > 0));

        let client = pool(servers.iter().rev());
        let ids = Vec::from_iter((0..rows as u64).rev().chain([1, 1]));
        let expected = ids.iter().map(|&id| &data[id as usize * row_bytes..][..row_bytes]);
        let mut out = vec![0; ids.len() * row_bytes];
        let mut cache = client.open("rows").unwrap();
        cache.gather(&ids, &mut out).unwrap();
        assert!(out.chunks(row_bytes).eq(expected));
        assert_eq!(cache.missing(..info.rows + 2).unwrap(), [info.rows..=info.rows + 1]);
        assert!(cache.contains(3).unwrap() && !cache.contains(info.rows).unwrap());
        assert!(client.drop_cache("rows").unwrap());
    }
}

#[test]
fn the_local_members_rows_are_views_of_its_memory() {
    let servers = [(); 2].map(|()| Running::new());
    let mut cache = create(&pool(&servers), "rows");
    put(&cache, 0..100, 64);
    let [first, second] = [(); 2].map(|()| cache.get_many(&Vec::from_iter(0..100)).unwrap());
    let pairs = first.iter().flatten().zip(second.iter().flatten());
    let shared = pairs.filter(|(a, b)| a.bytes().as_ptr() == b.bytes().as_ptr());
    assert_eq!(shared.count() as u64, rows_on(&servers[0]));
}

#[test]
fn clients_that_start_at_once_create_one_cache_and_compute_each_row_once() {
    let servers = [(); 3].map(|()| Running::new());
    let (computed, created) = (Mutex::new(Vec::new()), Mutex::new(0));
    thread::scope(|scope| {
        for first in 0..6 {
            let client = pool(servers.iter().cycle().skip(first).take(3));
            let (computed, created) = (&computed, &created);
            scope.spawn(move || {
                let (mut cache, is_new) = client.create("rows", CacheOptions::new()).unwrap();
                *created.lock().unwrap() += u32::from(is_new);
                for ids in Vec::from_iter(0..600).chunks(50) {
                    let rows = cache.get_or_compute(ids, |id| {
                        computed.lock().unwrap().push(id);
                        Ok::<_, Error>(row_of(id, 100))
                    });
                    assert!(rows.unwrap().into_iter().eq(ids.iter().map(|&id| row_of(id, 100))));
                }
            });
        }
    });
    assert_eq!((computed.into_inner().unwrap().len(), created.into_inner().unwrap()), (600, 1));
}

#[test]
fn one_of_several_builders_loads_and_a_load_that_is_given_up_leaves_nothing() {
    let servers = [(); 3].map(|()| Running::new());
    for finishes in [false, true] {
        let build = || pool(&servers).build("rows", CacheOptions::new()).unwrap();
        let (Build::Won(mut loader), Build::Attached(mut waiter)) = (build(), build()) else {
            panic!("the first must win, and only it");
        };
        loader.push_rows(&bytes_layout(1), 3, b"abc").unwrap();
        if finishes {
            loader.finish().unwrap();
            assert_eq!(waiter.wait_ready(PATIENCE).unwrap().rows, 3);
            assert_eq!(waiter.get(2).unwrap().bytes(), b"c");
        } else {
            drop(loader);
            assert!(matches!(waiter.wait_ready(PATIENCE), Err(Error::Dropped(_))));
            assert!(servers.iter().all(|server| server.local().list().unwrap().is_empty()));
        }
    }
}

#[test]
fn a_lost_member_costs_its_rows_and_is_used_again_when_it_returns() {
    // The first is the local one.
    for lost in [0, 1] {
        let mut servers = [(); 3].map(|()| Running::new());
        let mut cache = recomputable(&pool(&servers), "rows");
        cache
            .set_schema(&Schema::new([Field::new("data", ferrow_cache::ElementType::U8)]))
            .unwrap();
        put(&cache, 0..900, 100);
        let its_rows = rows_on(&servers[lost]);
        servers[lost].stop();
        cache.stat().unwrap();
        let gone = misses(&mut cache, 0..900, 100);
        assert_eq!(gone.len() as u64, its_rows);
        let error = cache.stat_whole().unwrap_err().to_string();
        assert!(error.contains(&servers[lost].tcp.to_string()), "{error}");

        // A client that starts now has never met the member, and agrees all the same.
        let mut late = recomputable(&pool(&servers), "rows");
        assert_eq!(put(&late, 0..900, 100).added, its_rows);
        assert_eq!(misses(&mut cache, 0..900, 100), []);

        servers[lost].start();
        wait_until(|| misses(&mut cache, 0..900, 100) == gone);
        assert_eq!(put(&cache, 0..900, 100).added, its_rows);
        assert_eq!(rows_on(&servers[lost]), its_rows);
        wait_until(|| late.stat_whole().is_ok());
        assert_eq!(misses(&mut late, 0..900, 100), []);
        assert!(servers[lost].local().open("rows").unwrap().schema().unwrap().is_some());
    }
}

#[test]
fn with_every_member_lost_rows_are_still_computed() {
    let servers = [(); 2].map(|()| Running::new());
    let mut cache = recomputable(&pool(&servers), "rows");
    drop(servers);
    let rows = cache.get_or_compute(&[1, 2], |id| Ok::<_, Error>(row_of(id, 8))).unwrap();
    assert_eq!(rows, [row_of(1, 8), row_of(2, 8)]);
    assert_eq!(cache.take_decline(), Some(ferrow_cache::Decline::OwnerAway));
}

#[test]
fn a_loaded_row_on_a_lost_member_is_an_error_that_names_it() {
    let mut servers = [
        Running::with(1 << 20, SECRET),
        Running::spilling(1 << 20),
        Running::with(1 << 20, SECRET),
    ];
    let (client, data, ids) = (pool(&servers), noise(300), Vec::from_iter(0..300));
    load(&client, "rows", 1, &data).unwrap();
    let (mut cache, mut out, mut batch) = (client.open("rows").unwrap(), [0; 300], Batch::new());
    let its_rows = rows_on(&servers[1]);
    servers[1].stop();
    for cache in [&mut cache, &mut pool(&servers).open("rows").unwrap()] {
        let error = cache.gather(&ids, &mut out).unwrap_err().to_string();
        assert!(error.contains(&servers[1].tcp.to_string()), "{error}");
        cache.gather_batch(&ids, &mut batch).unwrap();
        assert_eq!(batch.iter().filter(Option::is_none).count() as u64, its_rows);
        assert_eq!(cache.info().id_bounds, Some((0, 299)));
    }
    servers[1].start();
    wait_until(|| cache.gather(&ids, &mut out).is_ok());
    assert_eq!(out[..], data);

    servers[2].restart();
    let error = cache.gather(&ids, &mut out).unwrap_err().to_string();
    assert!(error.contains(&format!("{} has lost its rows", servers[2].tcp)), "{error}");
}

#[test]
fn a_server_that_is_added_takes_its_part_of_the_rows_and_none_that_were_loaded() {
    let servers = [(); 4].map(|()| Running::new());
    put(&recomputable(&servers[0].local(), "alone"), 0..4000, 8);
    put(&recomputable(&pool(&servers[..3]), "rows"), 0..4000, 8);
    load(&pool(&servers[..3]), "loaded", 1, &noise(4000)).unwrap();
    let client = pool(&servers);
    assert!((850..1150).contains(&misses(&mut recomputable(&client, "rows"), 0..4000, 8).len()));
    assert!((2850..3150).contains(&misses(&mut recomputable(&client, "alone"), 0..4000, 8).len()));
    assert_eq!(client.open("loaded").unwrap().missing(..4000).unwrap(), []);
}

#[test]
fn a_server_under_several_names_counts_once() {
    let [a, b] = [(); 2].map(|()| Running::new());
    let alias = a.tcp.to_string().replace("127.0.0.1", "localhost");
    let list = format!(" {}, {alias} ,{},{},", a.tcp, b.tcp, a.unix);
    let client = Client::connect(transports(SECRET), list.parse::<Servers>().unwrap()).unwrap();
    assert_eq!(client.members().len(), 2);
    put(&create(&client, "rows"), 0..200, 8);
    assert_eq!(client.stat("rows").unwrap().rows, 200);
    assert_eq!(misses(&mut create(&pool([&b, &a]), "rows"), 0..200, 8), []);
}

#[test]
fn a_member_with_another_secret_is_named_unless_it_is_given_its_own_transports() {
    let [a, b] = [Running::new(), Running::with(1 << 20, Some("another"))];
    let servers = Servers::new([a.tcp.clone(), b.tcp.clone()]);
    let error = Client::connect(transports(SECRET), servers).unwrap_err().to_string();
    assert!(error.contains(&b.tcp.to_string()) && error.contains("authentication"), "{error}");
    let servers = Servers::from(&a.tcp).with_group(transports(Some("another")), [b.tcp.clone()]);
    let client = Client::connect(transports(SECRET), servers).unwrap();
    assert!(client.members().iter().all(|member| member.client.is_ok()));
}

#[test]
fn a_member_of_another_protocol_version_is_named() {
    let (ours, listener) = (Running::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let newer = Address::tcp(listener.local_addr().unwrap());
    let greeter = std::thread::spawn(move || {
        let (mut caller, _) = listener.accept().unwrap();
        let hello = [&b"FERROW\x09\x00"[..], &[0; 40]].concat();
        caller.write_all(&hello).unwrap();
        caller
    });
    let servers = Servers::new([ours.tcp.clone(), newer.clone()]);
    let error = Client::connect(transports(SECRET), servers).unwrap_err().to_string();
    assert!(error.contains(&newer.to_string()) && error.contains("version 9"), "{error}");
    greeter.join().unwrap();
}

#[test]
fn a_local_server_that_is_not_listed_gets_no_rows() {
    let [local, a, b] = [(); 3].map(|()| Running::new());
    let servers = Servers::new([a.tcp.clone(), b.tcp.clone()]).with_local(local.unix.clone());
    put(&create(&Client::connect(transports(SECRET), servers).unwrap(), "rows"), 0..100, 8);
    assert_eq!((rows_on(&local), rows_on(&a) + rows_on(&b)), (0, 100));
}

#[test]
fn a_visitor_that_calls_its_pool_gets_an_error_and_the_next_read_is_unharmed() {
    let servers = [(); 3].map(|()| Running::new());
    let client = pool(&servers);
    let mut cache = create(&client, "rows");
    put(&cache, 0..60, 300_000);
    let visited = cache.for_each(&Vec::from_iter(0..60), |_, _| client.list().map(drop));
    assert!(matches!(visited, Err(Error::Invalid(_))));
    assert_eq!(misses(&mut cache, 0..60, 300_000), []);
}

#[test]
fn a_member_that_was_away_when_the_schema_was_set_gets_it_on_its_return() {
    let mut servers = [Running::with(1 << 20, SECRET), Running::spilling(1 << 20)];
    let cache = create(&pool(&servers), "rows");
    servers[1].stop();
    let schema = Schema::new([Field::new("data", ferrow_cache::ElementType::U8)]);
    cache.set_schema(&schema).unwrap();
    servers[1].start();
    wait_until(|| cache.stat_whole().is_ok());
    assert_eq!(servers[1].local().open("rows").unwrap().schema().unwrap(), Some(schema));
}

#[test]
fn a_member_that_returns_empty_has_writing_switched_off_like_the_others() {
    let mut servers = [(); 2].map(|()| Running::new());
    let cache = recomputable(&pool(&servers), "rows");
    cache.set_writable(false).unwrap();
    servers[1].restart();
    wait_until(|| cache.stat_whole().is_ok());
    assert_eq!(put(&cache, 0..50, 8).declined, 50);
}

#[test]
fn members_that_fall_silent_together_are_given_up_together() {
    let servers = [(); 4].map(|()| Running::new());
    let gate = Arc::new(RwLock::new(()));
    let gated = servers[1..].iter().map(|server| gated(&server.tcp, &gate));
    let listed = Servers::new(gated.chain([servers[0].tcp.clone()]));
    let client = Client::connect(transports(SECRET), listed).unwrap();
    let mut cache = create(&client, "rows");
    put(&cache, 0..200, 8);
    let not_on_second = misses(&mut create(&servers[1].local(), "rows"), 0..200, 8);
    let id = (0..200).find(|id| !not_on_second.contains(id)).unwrap();

    let _closed = gate.write().unwrap();
    assert_eq!(misses(&mut cache, id..id + 1, 8), [id]);
    assert_eq!(client.members().iter().filter(|member| member.client.is_err()).count(), 3);
    assert_eq!(misses(&mut cache, 0..200, 8).len() as u64, 200 - rows_on(&servers[0]));
}

/// Passes one connection on to `server`, except while `gate` is held for writing.
fn gated(server: &Address, gate: &Arc<RwLock<()>>) -> Address {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = Address::tcp(listener.local_addr().unwrap());
    let (far, gate) = (TcpStream::connect(server.host_and_port().unwrap()).unwrap(), gate.clone());
    let pass = move |mut from: &TcpStream, mut to: &TcpStream| {
        let mut buffer = [0; 4096];
        while let Ok(bytes @ 1..) = from.read(&mut buffer) {
            drop(gate.read());
            _ = to.write_all(&buffer[..bytes]);
        }
        _ = to.shutdown(Shutdown::Both);
    };
    thread::spawn(move || {
        let (near, _) = listener.accept().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| pass(&near, &far));
            pass(&far, &near);
        });
    });
    address
}

#[test]
fn a_client_of_one_member_sees_and_drops_only_that_members_share() {
    let servers = [(); 2].map(|()| Running::new());
    let client = pool(&servers);
    put(&create(&client, "rows"), 0..200, 8);
    let member = client.members().remove(0).client.unwrap();
    let share = member.stat("rows").unwrap();
    let mut cache = member.open("rows").unwrap();
    assert!((1..200).contains(&share.rows));
    assert_eq!(cache.stat().unwrap().generation, share.generation);
    assert_eq!(misses(&mut cache, 0..200, 8).len() as u64, 200 - share.rows);

    assert!(member.drop_cache("rows").unwrap());
    assert_eq!(client.stat("rows").unwrap().rows, 200 - share.rows);
}
