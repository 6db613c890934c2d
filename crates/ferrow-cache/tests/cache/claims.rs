use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{env, io, thread};

use ferrow_cache::{Cache, Client, Error};

use crate::fixture::{Running, create, put, row_of, transports, wait_until};

/// Nothing in these tests is taken over by the clock, unless they say so.
fn patient(budget_bytes: u64) -> Running {
    Running::set_up(move |it, _| it.memory_budget(budget_bytes).claim_patience(Duration::MAX))
}

fn takes_over(cache: &Cache, ids: &[u64]) {
    wait_until(|| cache.await_claim(ids).unwrap().mine == ids);
}

#[test]
fn cold_clients_that_want_the_same_rows_compute_each_once() {
    for (clients, rows) in [(8, 400), (256, 64)] {
        let server = patient(1 << 30);
        let computed: Vec<_> = (0..rows).map(|_| AtomicU32::new(0)).collect();
        let epoch = |seed| {
            let client = if seed % 4 == 0 { server.remote() } else { server.local() };
            let (mut cache, mut ids) = (create(&client, "rows"), Vec::from_iter(0..rows));
            fastrand::Rng::with_seed(seed).shuffle(&mut ids);
            for ids in ids.chunks(32) {
                let got = cache.get_or_compute(ids, |id| {
                    computed[id as usize].fetch_add(1, Relaxed);
                    Ok::<_, Error>(row_of(id, 2000))
                });
                assert!(got.unwrap().into_iter().eq(ids.iter().map(|&id| row_of(id, 2000))));
            }
        };
        thread::scope(|scope| (0..clients).for_each(|seed| _ = scope.spawn(move || epoch(seed))));
        assert!(computed.iter().all(|count| count.load(Relaxed) == 1), "{computed:?}");
    }
}

#[test]
fn a_claim_that_is_given_up_or_fails_passes_to_a_waiter() {
    let server = patient(1 << 20);
    let [mut first, second] = server.both().map(|client| create(&client, "rows"));
    put(&first, 0..1, 8);
    assert_eq!(first.claim(&[0, 1, 1, 2]).unwrap().mine, [1, 2]);
    second.release(&[1]).unwrap();
    let seen = second.await_claim(&[0, 1, 2]).unwrap();
    assert_eq!((seen.present, seen.taken), (vec![0], vec![1, 2]));
    first.release(&[1]).unwrap();
    takes_over(&second, &[1]);

    let failed = first.get_or_compute(&[5, 6, 7], |id| match id {
        5 => Ok(row_of(5, 8)),
        _ => Err(Error::Invalid("a corrupt image".into())),
    });
    assert!(failed.is_err());
    assert_eq!(second.claim(&[5, 6, 7]).unwrap().mine, [6, 7]);
    drop(first);
    takes_over(&second, &[2]);
}

#[test]
fn a_row_that_is_declined_is_computed_by_whoever_wants_it() {
    let server = patient(1 << 20);
    let [first, mut second] = server.both().map(|client| create(&client, "rows"));
    assert_eq!(first.claim(&[0]).unwrap().mine, [0]);
    assert_eq!(put(&first, 0..1, 2 << 20).declined, 1);
    let rows = second.get_or_compute(&[0, 0], |id| Ok::<_, Error>(row_of(id, 2 << 20))).unwrap();
    assert!(rows == [row_of(0, 2 << 20), row_of(0, 2 << 20)]);
}

#[test]
fn a_claimant_that_stalls_is_overtaken() {
    let server = Running::set_up(|builder, _| builder.claim_patience(Duration::from_millis(100)));
    let [stalled, eager] = server.both().map(|client| create(&client, "rows"));
    assert_eq!(stalled.claim(&[0]).unwrap().mine, [0]);
    takes_over(&eager, &[0]);
    assert_eq!([put(&eager, 0..1, 8).added, put(&stalled, 0..1, 8).present], [1, 1]);
}

/// The test runs itself again, as the claimant.
#[test]
fn a_killed_claimant_is_replaced_at_once() {
    const ADDRESS: &str = "FERROW_TEST_CLAIM_FROM";
    if let Ok(address) = env::var(ADDRESS) {
        let client =
            Client::connect(transports(None), address.parse::<ferrow_cache::Servers>().unwrap())
                .unwrap();
        let cache = create(&client, "rows");
        cache.claim(&[0, 1]).unwrap();
        put(&cache, 0..1, 8);
        io::stdin().lines().next();
        return;
    }
    let server = patient(1 << 20);
    let mut waiter = create(&server.local(), "rows");
    let mut claimant = Command::new(env::current_exe().unwrap());
    claimant.arg("a_killed_claimant_is_replaced").env(ADDRESS, server.unix.to_string());
    let mut claimant = claimant.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    wait_until(|| waiter.contains(0).unwrap());
    assert_eq!(waiter.await_claim(&[1]).unwrap().taken, [1]);
    claimant.kill().unwrap();
    claimant.wait().unwrap();
    takes_over(&waiter, &[1]);
}
