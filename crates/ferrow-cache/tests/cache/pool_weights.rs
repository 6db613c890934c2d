//! Members get shares in proportion to their budgets.

use ferrow_cache::{CacheOptions, Owners, Room};

use crate::fixture::{Running, SECRET, create, load, misses, noise, pool, put, recomputable};

const MIB: u64 = 1 << 20;

fn rows_on(server: &Running) -> u64 {
    server.local().stat("rows").unwrap().rows
}

#[test]
fn rows_that_take_nine_tenths_of_unequal_budgets_all_fit() {
    let servers = [8, 16, 32].map(|it| Running::with(it * MIB, SECRET));
    let rows = 56 * MIB * 9 / 10 / 4096;
    let mut cache = recomputable(&pool(&servers), "rows");
    assert_eq!(put(&cache, 0..rows, 4096).added, rows);
    assert_eq!(misses(&mut cache, 0..rows, 4096), []);
}

#[test]
fn a_cache_keeps_its_shares_when_budgets_change_and_while_a_member_is_away() {
    let mut servers = [1, 2, 4].map(|it| Running::spilling(it * MIB));
    let data = noise(7000);
    load(&pool(&servers), "rows", 1, &data).unwrap();
    let held = servers.each_ref().map(rows_on);
    assert!(
        held.iter().zip([1000, 2000, 4000]).all(|(it, due)| it.abs_diff(due) < 250),
        "{held:?}"
    );

    servers.iter_mut().for_each(Running::restart);
    servers[0].local().configure(Room::new().memory_budget(64 * MIB)).unwrap();
    let (ids, mut out) = (Vec::from_iter(0..7000), vec![0; 7000]);
    pool(&servers).open("rows").unwrap().gather(&ids, &mut out).unwrap();
    assert_eq!(out, data);

    servers[2].stop();
    let found = pool(&servers).open("rows").unwrap().get_many(&ids).unwrap();
    assert_eq!(found.iter().flatten().count() as u64, held[0] + held[1]);
}

#[test]
fn a_member_that_comes_later_gets_the_share_of_its_own_budget() {
    let servers = [4, 4, 32].map(|it| Running::with(it * MIB, SECRET));
    let _early = recomputable(&pool(&servers[..2]), "rows");
    put(&recomputable(&pool(&servers), "rows"), 0..5000, 8);
    assert!(rows_on(&servers[2]).abs_diff(4000) < 200);
}

#[test]
fn a_caches_own_limit_evens_out_the_members_that_have_more() {
    let servers = [8, 64].map(|it| Running::with(it * MIB, SECRET));
    let options = CacheOptions::new().memory_limit(4 * MIB);
    put(&pool(&servers).create("rows", options).unwrap().0, 0..2000, 8);
    assert!(rows_on(&servers[0]).abs_diff(1000) < 150);
}

#[test]
fn a_cache_says_who_owns_its_rows_and_which_owner_is_local() {
    let servers = [4, 8].map(|it| Running::with(it * MIB, SECRET));
    let cache = create(&pool(&servers), "rows");
    put(&cache, 0..900, 8);
    let (all, are_local): (Vec<_>, Vec<_>) = cache.owners().unwrap().into_iter().unzip();
    let owners = Owners::weighted(&all);
    assert_eq!(
        (0..900).filter(|&id| are_local[owners.of(id)]).count() as u64,
        rows_on(&servers[0])
    );
}
