//! Who made a cache, when it was used, and what its hits have saved.

use std::fs;
use std::time::Duration;

use ferrow_cache::{Cache, CacheInfo, Client};
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::fixture::{
    Running, create, load, misses, on_a_server_and_in_a_pool, pool, put, row_of, wait_until,
};

/// Runs `work` in a forked child, which ends without running a destructor.
fn in_a_worker(work: impl FnOnce() -> bool) -> WaitStatus {
    // SAFETY: the child takes no lock but the allocator's, which is made whole across a fork.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        let status = i32::from(!work());
        // SAFETY: this ends the child without running the parent's exit handlers.
        unsafe { nix::libc::_exit(status) }
    };
    waitpid(child, None).unwrap()
}

fn reads(client: &Client) -> (u64, u64) {
    client.stat("rows").map(|info| (info.hits, info.misses)).unwrap()
}

fn once_closed(client: &Client) -> CacheInfo {
    wait_until(|| client.stat("rows").unwrap().clients == 0);
    client.stat("rows").unwrap()
}

#[test]
fn a_cache_bears_its_creators_process_name_until_the_first_program_describes_it() {
    on_a_server_and_in_a_pool(|client| {
        let process = fs::read_to_string("/proc/self/comm").unwrap();
        assert_eq!(load(client, "loaded", 3, b"row").unwrap().program, process.trim_end());
        let mut cache = create(client, "rows");
        let mut describe = |program: &str, total_rows| {
            cache.describe(program, total_rows).unwrap();
            cache.stat().map(|info| (info.program, info.total_rows)).unwrap()
        };
        assert_eq!(describe("", None), (process.trim_end().into(), None));
        assert_eq!(describe(&"é".repeat(1 << 20), Some(10)), ("é".repeat(127), Some(10)));
        assert_eq!(describe("later.py", None), ("é".repeat(127), Some(10)));
        assert_eq!(describe("later.py", Some(12)).1, Some(12));
    });
}

#[test]
fn the_time_saved_is_the_hits_times_the_mean_time_of_a_row() {
    on_a_server_and_in_a_pool(|client| {
        let mut cache = create(client, "rows");
        put(&cache, 0..30, 8);
        cache.report_compute_time(10, Duration::from_secs(1));
        cache.report_compute_time(20, Duration::from_secs(5));
        assert_eq!(cache.stat().unwrap().hit_rate(), None);
        assert_eq!(misses(&mut cache, 0..40, 8).len(), 10);
        let info = cache.stat().unwrap();
        assert_eq!((info.time_saved, info.hit_rate()), (Duration::from_secs(6), Some(0.75)));
    });
}

#[test]
fn the_last_use_moves_when_a_cache_is_opened_and_not_when_it_is_listed() {
    on_a_server_and_in_a_pool(|client| {
        create(client, "rows");
        let first = once_closed(client).last_used;
        assert_eq!(client.list().unwrap()[0].last_used, first);
        let _open = client.open("rows").unwrap();
        wait_until(|| client.stat("rows").unwrap().last_used > first);
    });
}

#[test]
fn usage_outlives_a_restart_and_readers_count_on_with_the_new_server() {
    let mut server = Running::spilling(64 << 20);
    let cache = create(&server.local(), "rows");
    put(&cache, 0..4, 8);
    cache.describe("train.py", Some(9)).unwrap();
    cache.report_compute_time(4, Duration::from_secs(8));
    drop(cache);
    let before = once_closed(&server.local());

    server.restart();
    let after = server.local().stat("rows").unwrap();
    assert_eq!((&*after.program, after.total_rows), ("train.py", Some(9)));
    assert_eq!(after.last_used, before.last_used);
    let mut cache = server.local().open("rows").unwrap();
    server.restart();
    cache.stat().unwrap();
    misses(&mut cache, 0..3, 8);
    assert_eq!(server.local().stat("rows").unwrap().time_saved, Duration::from_secs(6));
}

#[test]
fn usage_is_saved_while_the_server_runs_and_its_loss_costs_no_row() {
    let mut server = Running::spilling(64 << 20);
    let cache = create(&server.local(), "rows");
    put(&cache, 0..4, 8);
    wait_until(|| !server.files("ferrow-usage").is_empty());
    server.stop();
    fs::write(&server.files("ferrow-usage")[0], "damaged").unwrap();
    server.start();
    let mut cache = server.local().open("rows").unwrap();
    assert_eq!((misses(&mut cache, 0..5, 8), &*cache.info().program), (vec![4], ""));
}

#[test]
fn the_reads_of_forked_workers_count_once_whether_they_exit_or_are_killed() {
    let server = Running::new();
    let mut cache = create(&server.local(), "rows");
    put(&cache, 0..8, 8);
    cache.get(0).unwrap();
    let epoch = |cache: &mut Cache| (0..8).all(|id| cache.get(id).is_ok()) && cache.get(8).is_err();
    for _ in 0..3 {
        assert!(matches!(in_a_worker(|| epoch(&mut cache)), WaitStatus::Exited(_, 0)));
    }
    let killed = in_a_worker(|| epoch(&mut cache.clone()) && raise(Signal::SIGKILL).is_ok());
    assert!(matches!(killed, WaitStatus::Signaled(_, Signal::SIGKILL, _)));
    assert_eq!(reads(&server.remote()), (1 + 4 * 8, 4));
}

#[test]
fn a_row_that_a_worker_misses_claims_and_puts_is_one_miss_and_its_time_is_heard() {
    let servers = [Running::new(), Running::new(), Running::new(), Running::new()];
    for client in [servers[0].local(), servers[1].remote(), pool(&servers[2..])] {
        let (mut cache, ids) = (create(&client, "rows"), Vec::from_iter(0..20));
        let fill = || {
            let is_missing = cache.get_many(&ids).is_ok_and(|it| it.iter().all(Option::is_none));
            let is_mine = cache.await_claim(&ids).is_ok_and(|claim| claim.mine == ids);
            cache.report_compute_time(20, Duration::from_secs(40));
            is_missing
                && is_mine
                && ids.iter().all(|&id| cache.put(id, row_of(id, 8).borrowed()).is_ok())
        };
        assert!(matches!(in_a_worker(fill), WaitStatus::Exited(_, 0)));
        assert_eq!(reads(&client), (0, 20));
        cache.get(0).unwrap();
        assert_eq!(cache.stat().unwrap().time_saved, Duration::from_secs(2));
    }
}

#[test]
fn a_local_workers_last_report_is_heard_though_it_exits_at_once() {
    let server = Running::new();
    let mut cache = create(&server.local(), "rows");
    in_a_worker(|| {
        let is_put = cache.put(0, row_of(0, 8).borrowed()).is_ok();
        cache.report_compute_time(1, Duration::from_secs(3));
        is_put
    });
    cache.get(0).unwrap();
    wait_until(|| cache.stat().unwrap().time_saved == Duration::from_secs(3));
}
