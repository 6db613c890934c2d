//! The hidden second cache that a cache may have.

use ferrow_cache::{CacheOptions, Error, Key};

use crate::fixture::{
    Running, SECRET, create, exists, load, misses, on_a_server_and_in_a_pool, pool, put,
    recomputable, row_of, wait_until,
};

#[test]
fn any_key_has_a_companion_that_needs_no_set_up_and_that_users_do_not_see() {
    on_a_server_and_in_a_pool(|client| {
        let longest = "x".repeat(255);
        let long = Key::new(&longest).in_session(&longest).with_fingerprint(&longest);
        for key in [Key::new("rows"), Key::new("rows").with_fingerprint("v2"), long] {
            assert!(!exists(client, key.companion()));
            let log = recomputable(client, key.companion());
            assert_eq!(put(&log, 0..8, 100).added, 8);
            let rival = log.put(0, row_of(1, 100).borrowed());
            assert!(matches!(rival, Err(Error::Conflict { id: 0, .. })));
            assert_eq!(misses(&mut client.open(key.companion()).unwrap(), 0..9, 100), [8]);
            assert!(client.stat(key.companion()).unwrap().memory_bytes <= 256 << 10);
        }
        create(client, "rows");
        assert!(client.list().unwrap().iter().map(|it| it.key.name()).eq(["rows"]));
        let sessions = client.sessions().unwrap();
        assert!(sessions.iter().map(|it| (&*it.name, it.caches)).eq([("default", 1)]));
        assert_eq!(client.server_info().unwrap().caches, 1);
    });
}

#[test]
fn a_companion_is_dropped_with_its_owner_and_with_no_other_cache() {
    on_a_server_and_in_a_pool(|client| {
        let [loaded, filled] = [Key::new("loaded"), Key::new("filled").with_fingerprint("v2")];
        let mut log = recomputable(client, loaded.companion());
        load(client, "loaded", 3, b"row").unwrap();
        create(client, &filled);
        put(&recomputable(client, filled.companion()), 0..8, 100);

        assert!(client.drop_cache(&loaded).unwrap());
        assert!(matches!(log.stat(), Err(Error::Dropped(_))));
        assert!(!exists(client, loaded.companion()) && exists(client, filled.companion()));
        assert!(client.drop_cache("filled").unwrap());
        assert_eq!(recomputable(client, filled.companion()).info().rows, 0);
        assert!(!client.drop_cache(&filled).unwrap());
        assert!(!exists(client, filled.companion()));
    });
}

#[test]
fn a_companion_can_be_dropped_alone_or_with_its_owners_session() {
    on_a_server_and_in_a_pool(|client| {
        client.create_session("sweep").unwrap();
        let key = Key::new("rows").in_session("sweep");
        create(client, &key);
        recomputable(client, key.companion());
        assert!(client.drop_cache(key.companion()).unwrap() && exists(client, &key));
        recomputable(client, key.companion());
        assert_eq!(client.drop_session("sweep").unwrap(), 1);
        assert!(!exists(client, key.companion()));
    });
}

#[test]
fn a_companion_is_evicted_only_with_its_owner_or_without_one() {
    let server = Running::with(8 << 20, SECRET);
    let client = server.remote();
    let [kept, evicted, watched, absent] = ["kept", "evicted", "watched", "absent"].map(Key::new);
    for key in [&kept, &evicted, &watched, &absent] {
        put(&recomputable(&client, key.companion()), 0..1, 100);
    }
    create(&client, &kept);
    put(&recomputable(&client, &evicted), 0..1, 100);
    put(&recomputable(&client, &watched), 0..1, 100);
    let _open = client.open(watched.companion()).unwrap();

    let large = create(&client, "large");
    assert!(put(&large, 0..3000, 4096).declined > 0);
    let remain = [&kept, &evicted, &watched, &absent]
        .map(|key| [exists(&client, key), exists(&client, key.companion())]);
    assert_eq!(remain, [[true; 2], [false; 2], [true; 2], [false; 2]]);
}

#[test]
fn a_companion_outlives_a_restart_if_its_owner_does() {
    let mut server = Running::spilling(64 << 20);
    let (client, [kept, lost]) = (server.local(), ["kept", "lost"].map(Key::new));
    recomputable(&client, &kept);
    client.create(&lost, CacheOptions::new().spill(false)).unwrap();
    for key in [&kept, &lost] {
        put(&recomputable(&client, key.companion()), 0..3, 100);
    }
    server.restart();
    let client = server.local();
    assert_eq!(misses(&mut client.open(kept.companion()).unwrap(), 0..4, 100), [3]);
    assert!(!exists(&client, lost.companion()));
    assert_eq!((client.list().unwrap().len(), client.sessions().unwrap().len()), (1, 1));
    client.drop_cache(&kept).unwrap();
    assert!(server.files(".manifest").is_empty());
}

#[test]
fn a_member_that_missed_the_owners_drop_does_not_bring_the_companion_back() {
    let mut servers = [(); 2].map(|()| Running::spilling(64 << 20));
    let (client, key) = (pool(&servers), Key::new("rows"));
    recomputable(&client, &key);
    put(&recomputable(&client, key.companion()), 0..20, 100);
    servers[1].stop();
    wait_until(|| client.giving_up_lost_members().drop_cache(&key).is_ok());
    servers[1].start();
    assert!(!exists(&pool(&servers), key.companion()));
}
