//! Rows that cannot be recomputed keep their owners, and a drop takes every member.

use ferrow_cache::{CacheOptions, Decline, Error, Missing};

use crate::fixture::{
    Running, SECRET, bytes_layout, create, exists, load, misses, pool, put, recomputable, row_of,
};

fn three() -> [Running; 3] {
    [(); 3].map(|()| Running::spilling(1 << 20))
}

#[track_caller]
fn names<T: std::fmt::Debug>(outcome: Result<T, Error>, member: &Running) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::NotFound(Missing::Member(_) | Missing::Share(..))), "{error}");
    assert!(error.to_string().contains(&member.tcp.to_string()), "{error}");
}

#[test]
fn nothing_is_dropped_while_a_member_is_away() {
    let mut servers = three();
    put(&create(&pool(&servers), "rows"), 0..300, 8);
    put(&recomputable(&pool(&servers), "computed"), 0..300, 8);
    servers[2].stop();
    names(pool(&servers).drop_cache("rows"), &servers[2]);
    names(pool(&servers).drop_cache("computed"), &servers[2]);
    names(pool(&servers).drop_session("default"), &servers[2]);
    let unlisted = pool(&servers[..2]).drop_cache("rows").unwrap_err();
    assert!(unlisted.to_string().contains("not in the list"), "{unlisted}");

    servers[2].start();
    assert_eq!(misses(&mut create(&pool(&servers), "rows"), 0..300, 8), []);
    assert!(pool(&servers).drop_cache("rows").unwrap());
    servers.iter_mut().for_each(Running::restart);
    assert!(servers.iter().all(|server| !exists(&server.local(), "rows")));
}

#[test]
fn a_name_is_not_taken_again_while_a_member_that_may_hold_it_is_away() {
    let mut servers = [
        Running::with(1 << 20, SECRET),
        Running::with(1 << 20, SECRET),
        Running::spilling(1 << 20),
    ];
    put(&create(&pool(&servers), "rows"), 0..300, 8);
    servers[2].stop();
    servers[..2].iter_mut().for_each(Running::restart);
    names(pool(&servers).create("rows", CacheOptions::new()), &servers[2]);
    names(load(&pool(&servers), "rows", 1, b"new"), &servers[2]);
    assert_eq!(put(&recomputable(&pool(&servers), "computed"), 0..300, 8).added, 300);
}

#[test]
fn a_put_fails_while_its_owner_is_away_and_no_row_is_lost_on_its_return() {
    let mut servers = three();
    let mut early = create(&pool(&servers), "rows");
    servers[2].stop();
    let mut late = create(&pool(&servers), "rows");
    let offer = |id| late.put(id, row_of(id, 8).borrowed());
    let refused = Vec::from_iter((0..300).filter(|&id| offer(id).is_err()));
    assert!((50..150).contains(&refused.len()));
    let id = refused[0];
    names(early.put(id, row_of(id, 8).borrowed()), &servers[2]);
    names(late.get(id), &servers[2]);
    let computed = late.get_or_compute(&[id], |id| Ok::<_, Error>(row_of(id, 8))).unwrap();
    assert_eq!((computed, late.take_decline()), (vec![row_of(id, 8)], Some(Decline::OwnerAway)));

    servers[2].start();
    assert_eq!(misses(&mut create(&pool(&servers), "rows"), 0..300, 8), refused);
    assert_eq!(put(&late, 0..300, 8).added, refused.len() as u64);
    early.stat_whole().unwrap();
    assert_eq!(misses(&mut early, 0..300, 8), []);
}

#[test]
fn a_server_that_is_added_takes_no_row_that_cannot_be_recomputed() {
    let servers = three();
    put(&create(&servers[0].local(), "alone"), 0..300, 8);
    put(&create(&pool(&servers[..2]), "rows"), 0..300, 8);
    for name in ["alone", "rows"] {
        let mut cache = create(&pool(servers.iter().rev()), name);
        assert_eq!(put(&cache, 0..400, 8).added, 100);
        assert_eq!(misses(&mut cache, 0..400, 8), []);
        assert!(!exists(&servers[2].local(), name));
    }
}

#[test]
fn a_recomputable_load_of_which_one_member_has_lost_its_part_is_made_again() {
    let mut servers = [(); 2].map(|()| Running::new());
    for round in 0..2 {
        let options = CacheOptions::new().recomputable();
        let mut loader = pool(&servers).load_with("rows", options).unwrap();
        loader.push_rows(&bytes_layout(1), 100, &[round; 100]).unwrap();
        assert_eq!(loader.finish().unwrap().rows, 100);
        assert_eq!(pool(&servers).list().unwrap().len(), 1);
        servers[1].restart();
    }
}

#[test]
fn an_owner_that_has_lost_its_rows_is_named_and_its_ids_take_no_others() {
    let mut servers = [(); 2].map(|()| Running::new());
    let early = create(&pool(&servers), "rows");
    put(&early, 0..100, 8);
    servers[1].restart();
    for cache in [early, create(&pool(&servers), "rows")] {
        names(cache.stat_whole(), &servers[1]);
        names(cache.put_rows(&Vec::from_iter(100..200), &bytes_layout(1), &[0; 100]), &servers[1]);
    }
    assert!(pool(&servers).drop_cache("rows").unwrap());
    assert_eq!(put(&create(&pool(&servers), "rows"), 0..100, 9).added, 100);
}

#[test]
fn a_newer_cache_replaces_no_rows_that_cannot_be_recomputed() {
    let servers = three();
    put(&create(&pool(&servers[..2]), "rows"), 0..100, 8);
    recomputable(&servers[2].local(), "rows");
    assert!(matches!(pool(&servers).open("rows"), Err(Error::Rejected { .. })));
    assert_eq!(misses(&mut create(&pool(&servers[..2]), "rows"), 0..100, 8), []);
}
