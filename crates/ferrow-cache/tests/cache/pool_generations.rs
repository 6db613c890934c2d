//! A pool never serves the rows of a cache that was dropped or replaced.

use ferrow_cache::{Client, Error, Key, Missing, Rejection};

use crate::fixture::{Running, create, load, misses, pool, put, recomputable, wait_until};

/// Three servers, the last of which was given up for `change` to the 300 rows of `key`, and is back.
fn after_missing(key: &Key, change: impl FnOnce(&Client, &mut [Running])) -> [Running; 3] {
    let mut servers = [(); 3].map(|()| Running::spilling(1 << 20));
    pool(&servers).create_session(key.session()).unwrap();
    put(&create(&pool(&servers), key), 0..300, 8);
    servers[2].stop();
    change(&pool(&servers).giving_up_lost_members(), &mut servers[..2]);
    servers[2].start();
    assert!(servers[2].local().stat(key).unwrap().rows > 0);
    servers
}

#[test]
fn a_member_that_missed_a_drop_does_not_bring_the_cache_back() {
    let key = Key::new("rows").in_session("s").with_fingerprint("f");
    for drops_session in [false, true] {
        let servers = after_missing(&key, |client, others| {
            match drops_session {
                true => assert_eq!(client.drop_session("s").unwrap(), 1),
                false => assert!(client.drop_cache(Key::new("rows").in_session("s")).unwrap()),
            }
            others.iter_mut().for_each(Running::restart);
        });
        assert_eq!(misses(&mut create(&pool(servers.iter().rev()), &key), 0..300, 8).len(), 300);
    }
}

#[test]
fn a_member_that_missed_a_replacement_gives_a_running_client_none_of_its_old_rows() {
    let mut cache = None;
    let servers = after_missing(&Key::new("rows"), |client, _| {
        client.drop_cache("rows").unwrap();
        put(cache.insert(recomputable(client, "rows")), 0..300, 9);
    });
    let cache = cache.as_mut().unwrap();
    wait_until(|| !misses(cache, 0..300, 9).is_empty());
    assert_eq!(servers[2].local().stat("rows").unwrap().rows, 0);
    assert_eq!(put(cache, 0..300, 9).declined, 0);
    assert_eq!(misses(cache, 0..300, 9), []);
}

#[test]
fn a_newer_cache_wins_even_if_the_drop_is_forgotten() {
    let servers = after_missing(&Key::new("rows"), |_, others| {
        for server in others.iter_mut() {
            server.stop();
            std::fs::remove_dir_all(server.spill_directory()).unwrap();
            server.start();
        }
        load(&pool(&*others), "rows", 3, b"new").unwrap();
    });
    let client = pool(servers.iter().rev());
    assert_eq!(client.open("rows").unwrap().get(0).unwrap().bytes(), b"new");
    assert_eq!(client.list().unwrap()[0].rows, 1);
}

#[test]
fn a_handle_on_a_dropped_cache_fails_and_does_not_make_it_again() {
    let mut servers = [(); 2].map(|()| Running::new());
    let mut old = create(&pool(&servers), "rows");
    put(&old, 0..100, 8);
    assert!(pool(&servers).drop_cache("rows").unwrap());
    servers[1].restart();
    let ids = Vec::from_iter(0..100);
    (0..2).for_each(|_| assert!(matches!(old.get_many(&ids), Err(Error::Dropped(_)))));
    assert_eq!(pool(&servers).list().unwrap(), []);
}

#[test]
fn caches_that_members_have_of_their_own_are_neither_mixed_nor_destroyed() {
    let servers = [(); 2].map(|()| Running::new());
    servers.iter().for_each(|server| _ = load(&server.local(), "rows", 3, b"own").unwrap());
    assert!(matches!(
        pool(&servers).open("rows"),
        Err(Error::Rejected { reason: Rejection::Standalone(_), .. })
    ));
    assert!(servers[0].local().drop_cache("rows").unwrap());
    assert_eq!(pool(&servers).open("rows").unwrap().get(0).unwrap().bytes(), b"own");
}

#[test]
fn sessions_and_fingerprints_mean_what_they_do_on_one_server() {
    let mut servers = [(); 2].map(|()| Running::new());
    let (client, name) = (pool(&servers), Key::new("rows").in_session("s"));
    assert!(matches!(client.stat(&name), Err(Error::NotFound(Missing::Session(_)))));
    assert_eq!([(); 2].map(|()| client.create_session("s").unwrap()), [true, false]);
    servers[0].restart();
    assert!(matches!(client.open(&name), Err(Error::NotFound(Missing::Cache(_)))));
    _ = ["a", "b"].map(|fingerprint| create(&client, name.clone().with_fingerprint(fingerprint)));
    assert!(matches!(client.drop_cache(&name), Err(Error::Ambiguous { .. })));
    assert_eq!(Vec::from_iter(client.sessions().unwrap().iter().map(|it| it.caches)), [0, 2]);
    assert_eq!(client.drop_session("s").unwrap(), 2);
    assert!(matches!(client.drop_session("s"), Err(Error::NotFound(Missing::Session(_)))));
}

#[test]
fn a_handle_that_missed_a_replacement_gets_no_old_rows_from_a_member_that_missed_it_too() {
    let mut servers = [(); 2].map(|()| Running::spilling(1 << 20));
    let mut old = create(&pool(&servers), "rows");
    put(&old, 0..100, 8);
    servers[1].stop();
    let its_id = misses(&mut old, 0..100, 8)[0];
    assert!(pool(&servers).giving_up_lost_members().drop_cache("rows").unwrap());
    servers[1].start();
    assert!(matches!(old.stat_whole(), Err(Error::Dropped(_))));
    assert!(matches!(old.get(its_id), Err(Error::Dropped(_))));
}

#[test]
fn looking_at_two_pools_together_destroys_nothing() {
    let servers = [(); 4].map(|()| Running::new());
    servers.chunks(2).for_each(|half| _ = load(&pool(half), "rows", 1, &[7; 50]).unwrap());
    assert_eq!(pool(&servers).list().unwrap().len(), 1);
    pool(&servers).open("rows").unwrap();
    servers.chunks(2).for_each(|half| assert_eq!(pool(half).stat("rows").unwrap().rows, 50));
}
