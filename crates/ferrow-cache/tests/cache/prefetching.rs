use crate::fixture::{Running, create, misses, pool, put, wait_until};

#[test]
fn a_prefetched_batch_is_fetched_once_and_its_misses_are_asked_for_again() {
    let servers = [(); 3].map(|()| Running::new());
    let remote_reads = |name| {
        let shares = servers[1..].iter().filter_map(|server| server.local().stat(name).ok());
        shares.fold((0, 0), |(hits, rows), share| (hits + share.hits, rows + share.rows))
    };
    for (name, client) in [("pooled", pool(&servers)), ("remote", servers[1].remote())] {
        let mut cache = create(&client, name);
        put(&cache, 10..90, 70_000);
        cache.prefetch(&Vec::from_iter(0..100)).unwrap();
        wait_until(|| matches!(remote_reads(name), (hits, rows) if hits == rows));
        put(&cache, 0..5, 70_000);
        assert!(misses(&mut cache, 0..100, 70_000).into_iter().eq((5..10).chain(90..100)));
        assert!(matches!(remote_reads(name), (hits, rows) if hits == rows));
    }
}

#[test]
fn batches_may_be_prefetched_and_read_in_any_order_or_never() {
    let servers = [(); 2].map(|()| Running::new());
    let mut cache = create(&pool(&servers), "rows");
    put(&cache, 0..100, 1000);
    (0..10).for_each(|start| cache.prefetch(&Vec::from_iter(start..start + 50)).unwrap());
    _ = [8, 0, 6, 20].map(|start| assert_eq!(misses(&mut cache, start..start + 50, 1000), []));
}
