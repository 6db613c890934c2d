//! Dropping the recomputable caches that nobody has open.

use ferrow_cache::{CacheOptions, Client, Key, Pruned};

use crate::fixture::{
    Running, bytes_layout, create, exists, load, on_a_server_and_in_a_pool, pool, put,
    recomputable, wait_until,
};

fn names(pruned: &Pruned) -> Vec<&str> {
    pruned.caches.iter().map(|cache| cache.key.name()).collect()
}

fn load_recomputable(client: &Client, name: &str) {
    let mut loader = client.load_with(name, CacheOptions::new().recomputable()).unwrap();
    loader.push_rows(&bytes_layout(1), 20, &[7; 20]).unwrap();
    loader.finish().unwrap();
}

#[test]
fn only_recomputable_caches_that_nobody_has_open_are_pruned() {
    on_a_server_and_in_a_pool(|client| {
        put(&recomputable(client, "filled"), 0..20, 100);
        put(&recomputable(client, Key::new("filled").companion()), 0..20, 100);
        load_recomputable(client, "streamed");
        create(client, "precious");
        load(client, "loaded", 3, b"row").unwrap();
        recomputable(client, "unmeant");
        recomputable(client, "watched");
        let _open =
            ["open".into(), Key::new("watched").companion()].map(|it| recomputable(client, it));
        let _loading = client.load_with("loading", CacheOptions::new().recomputable()).unwrap();

        let used_bytes = || client.server_info().unwrap().memory_used_bytes;
        let (before, foreseen) = (used_bytes(), client.prunable(|it| it.key.name() != "unmeant"));
        assert_eq!(client.list().unwrap().len(), 8);
        let pruned = client.prune(|it| it.key.name() != "unmeant").unwrap();
        assert_eq!(names(&pruned), ["filled", "streamed"]);
        assert_eq!(pruned, foreseen.unwrap());
        assert_eq!(client.list().unwrap().len(), 6);
        assert!(!exists(client, Key::new("filled").companion()));
        wait_until(|| used_bytes() == before - pruned.memory_bytes);
    });
}

#[test]
fn a_companion_is_pruned_alone_only_if_it_has_no_owner_and_is_not_open() {
    on_a_server_and_in_a_pool(|client| {
        let keys = ["owned", "open", "orphan", "unmeant"].map(|name| Key::new(name).companion());
        create(client, "owned");
        keys.iter().for_each(|key| _ = recomputable(client, key));
        let _open = client.open(&keys[1]).unwrap();
        let pruned = client.prune(|it| it.key.session() == "default" && it.key.name() != "unmeant");
        assert!(pruned.is_ok_and(|it| it.caches.is_empty() && it.memory_bytes > 0));
        assert_eq!(keys.map(|key| exists(client, key)), [true, true, false, true]);
    });
}

#[test]
fn a_cache_that_is_used_after_it_was_chosen_stays() {
    on_a_server_and_in_a_pool(|client| {
        recomputable(client, "rows");
        let pruned = client.prune(|cache| client.open(&cache.key).is_ok()).unwrap();
        assert!(pruned.caches.is_empty() && exists(client, "rows"));
    });
}

#[test]
fn pruning_a_pool_spares_a_members_own_cache_of_the_same_key() {
    let servers = [Running::new(), Running::new()];
    load(&servers[0].local(), "rows", 3, b"row").unwrap();
    recomputable(&servers[1].local(), "rows");
    wait_until(|| servers[1].local().stat("rows").unwrap().clients == 0);
    assert!(pool(&servers).prune(|_| true).unwrap().caches.is_empty());
    assert!(exists(&servers[0].local(), "rows"));
}

#[test]
fn pruning_one_member_leaves_a_pools_load_whole() {
    let servers = [Running::new(), Running::new()];
    load_recomputable(&pool(&servers), "rows");
    wait_until(|| servers[0].local().stat("rows").unwrap().clients == 0);
    assert!(servers[0].local().prune(|_| true).unwrap().caches.is_empty());
}
