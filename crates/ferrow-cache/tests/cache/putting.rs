use std::collections::BTreeMap;

use ferrow_cache::{CacheState, Decline, ElementType, Error, Field, Rejection, Row, Schema};

use crate::fixture::{Running, bytes_layout, create, misses, put, row_of, wait_until};

#[test]
fn a_reader_that_opened_an_empty_cache_keeps_up_with_its_growth() {
    let server = Running::new();
    let [local, remote] = server.both();
    let mut readers = [create(&local, "rows"), create(&remote, "rows")];
    let writer = create(&server.local(), "rows");
    for step in 0..12 {
        let rows = 20 << step;
        put(&writer, rows / 2 * u64::from(step > 0)..rows, 200);
        readers.iter_mut().for_each(|it| assert_eq!(misses(it, rows - 20..rows + 1, 200), [rows]));
    }
}

#[test]
fn random_puts_of_any_size_agree_with_a_map_in_memory_on_disk_and_after_a_restart() {
    let (mut server, mut random) = (Running::spilling(6 << 20), fastrand::Rng::with_seed(6));
    let mut caches = server.both().map(|client| create(&client, "rows"));
    let mut model = BTreeMap::<u64, Row>::new();
    for turn in 0..60 {
        let mut batch = Vec::new();
        let known = model.len();
        for _ in 0..random.usize(..40) {
            let id = [random.u64(..300), random.u64(..), u64::MAX][random.usize(..3)];
            let bytes =
                [0, 100, 100, random.usize(..3 << 20) >> random.u32(..18)][random.usize(..4)];
            batch.push((id, model.entry(id).or_insert_with(|| row_of(id, bytes)).clone()));
        }
        let rows: Vec<_> = batch.iter().map(|(id, row)| (*id, row.borrowed())).collect();
        let stored = caches[turn % 2].put_batch(&rows).unwrap();
        let added = (model.len() - known) as u64;
        assert_eq!((stored.added, stored.present), (added, batch.len() as u64 - added));
    }
    let (ids, rows): (Vec<_>, Vec<_>) = model.into_iter().map(|(id, row)| (id, Some(row))).unzip();
    for _ in 0..2 {
        for cache in &mut caches {
            let info = cache.stat().unwrap();
            assert!(info.rows == ids.len() as u64 && info.rows_on_disk() > 0, "{info:?}");
            assert!(cache.get_many(&ids).unwrap() == rows);
        }
        server.restart();
    }
}

#[test]
fn a_second_put_with_other_bytes_is_refused_and_the_first_stays() {
    for server in [Running::new(), Running::spilling(64 << 10)] {
        let mut cache = create(&server.local(), "rows");
        for (id, bytes) in [(0, 100_000), (1, 3 << 20)] {
            put(&cache, id..id + 1, bytes);
            for other in [row_of(99, bytes), row_of(id, bytes + 1)] {
                let error = cache.put(id, other.borrowed()).unwrap_err();
                assert!(
                    matches!(error, Error::Conflict { id: named, .. } if named == id),
                    "{error}"
                );
            }
            assert_eq!(put(&cache, id..id + 1, bytes).present, 1);
            assert_eq!(misses(&mut cache, id..id + 1, bytes), []);
        }
    }
}

#[test]
fn the_missing_ids_come_as_runs_however_sparse_the_rows() {
    let server = Running::new();
    let mut cache = create(&server.remote(), "rows");
    assert_eq!(cache.missing(..).unwrap(), [0..=u64::MAX]);
    [2..5, 7..8, 1 << 60..(1 << 60) + 1].into_iter().for_each(|ids| _ = put(&cache, ids, 1));
    assert_eq!(cache.missing(0..10).unwrap(), [0..=1, 5..=6, 8..=9]);
    assert_eq!(cache.missing(3..).unwrap(), [5..=6, 8..=(1 << 60) - 1, (1 << 60) + 1..=u64::MAX]);
    assert_eq!([cache.missing(2..5).unwrap(), cache.missing(0..0).unwrap()], [[], []]);
    assert_eq!([6, 7].map(|id| cache.contains(id).unwrap()), [false, true]);
}

#[test]
fn the_missing_ids_of_a_large_cache_come_whole() {
    let server = Running::new();
    let cache = create(&server.local(), "rows");
    let ids = Vec::from_iter((0..1_100_000).filter(|&id| id != 900_000));
    cache.put_rows(&ids, &bytes_layout(0), &[]).unwrap();
    assert_eq!(cache.missing(..1_100_000).unwrap(), [900_000..=900_000]);
    assert_eq!(cache.missing(..).unwrap(), [900_000..=900_000, 1_100_000..=u64::MAX]);
}

#[test]
fn a_schema_is_kept_and_rows_that_contradict_it_are_refused() {
    let mut server = Running::spilling(1 << 20);
    let cache = create(&server.local(), "rows");
    let schema = |length| Schema::new([Field::new("data", ElementType::U8).with_shape([length])]);
    assert_eq!(cache.schema().unwrap(), None);
    put(&cache, 0..1, 4);
    assert!(matches!(
        cache.set_schema(&schema(Some(5))),
        Err(Error::Rejected { reason: Rejection::Schema(_), .. })
    ));
    cache.set_schema(&schema(Some(4))).unwrap();
    server.restart();
    assert_eq!(cache.schema().unwrap(), Some(schema(Some(4))));
    assert!(matches!(
        cache.set_schema(&schema(None)),
        Err(Error::Rejected { reason: Rejection::Schema(_), .. })
    ));
    let error = cache.put(1, row_of(1, 5).borrowed()).unwrap_err().to_string();
    assert!(error.contains("a row of data: uint8[5] does not fit data: uint8[4]"), "{error}");
}

#[test]
fn while_writing_is_off_new_rows_are_declined_and_old_ones_are_read() {
    let server = Running::new();
    let mut cache = create(&server.local(), "rows");
    put(&cache, 0..2, 8);
    create(&server.remote(), "rows").set_writable(false).unwrap();
    let stored = put(&cache, 0..5, 8);
    assert_eq!((stored.present, stored.declined, stored.reason), (2, 3, Some(Decline::WritingOff)));
    assert_eq!(cache.stat().unwrap().state, CacheState::ReadOnly);
    assert_eq!(misses(&mut cache, 0..3, 8), [2]);
    cache.set_writable(true).unwrap();
    assert_eq!(put(&cache, 0..5, 8).added, 3);
}

#[test]
fn the_statistics_count_rows_clients_hits_and_misses() {
    let server = Running::new();
    let [mut near, mut far] = server.both().map(|client| create(&client, "rows"));
    put(&near, 10..13, 100);
    put(&far, 20..21, 500);
    misses(&mut far, 9..13, 100);
    misses(&mut near, 10..15, 100);
    let info = near.stat().unwrap();
    assert_eq!((info.rows_in_memory(), info.rows_on_disk(), info.average_row_bytes()), (4, 0, 200));
    assert_eq!((info.id_bounds, info.clients, info.hits, info.misses), (Some((10, 20)), 2, 6, 3));

    near.get(10).unwrap();
    drop(near);
    wait_until(|| far.stat().is_ok_and(|info| (info.clients, info.hits) == (1, 7)));
}

#[test]
fn clients_are_spread_over_the_nodes_and_their_rows_follow_them() {
    let server = Running::set_up(|builder, root| {
        let cpu = nix::sched::sched_getcpu().unwrap();
        let nodes = root.join("sys/devices/system/node");
        for node in ["node0", "node1"] {
            std::fs::create_dir_all(nodes.join(node)).unwrap();
            std::fs::write(nodes.join(node).join("cpulist"), format!("{cpu}\n")).unwrap();
        }
        std::fs::write(nodes.join("online"), "0-1\n").unwrap();
        builder.system_root(root).workers(3)
    });
    let [first, second] = server.both();
    let info = first.server_info().unwrap();
    assert_eq!((info.numa_nodes, info.workers, info.preferred_cpus.len()), (2, 4, 1));
    put(&create(&first, "rows"), 0..3, 8);
    put(&create(&second, "rows"), 3..8, 8);
    assert_eq!(first.stat("rows").unwrap().rows_by_numa_node, [3, 5]);
}

#[test]
fn a_batch_that_is_cut_into_several_puts_keeps_every_row() {
    let server = Running::new();
    let sizes = [[784].repeat(256), vec![0, 40_000, 5, 1_500_000, 70_000, 1 << 20, 9, 100_000]];
    for (name, client) in ["local", "remote"].into_iter().zip(server.both()) {
        let (mut cache, mut ids) = (create(&client, name), 0..);
        for sizes in &sizes {
            let ids = Vec::from_iter(ids.by_ref().take(sizes.len()));
            let rows = Vec::from_iter(ids.iter().zip(sizes).map(|(&id, &size)| row_of(id, size)));
            let batch = Vec::from_iter(ids.iter().zip(&rows).map(|(&id, it)| (id, it.borrowed())));
            assert_eq!(cache.put_batch(&batch).unwrap().added, rows.len() as u64);
            assert!(cache.get_many(&ids).unwrap().into_iter().flatten().eq(rows));
        }
    }
}
