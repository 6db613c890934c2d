//! The shared index beside the standard library's hash map, on dense, strided and random keys.

#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::collections::HashMap;
use std::hint::black_box;
use std::num::NonZeroU64;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ferrow_shm::IndexWriter;

const KEYS: u64 = 1_000_000;

fn build(keys: &[u64]) -> IndexWriter {
    let mut writer = IndexWriter::create(0).unwrap();
    for &key in keys {
        if writer.is_full() {
            writer.grow().unwrap();
        }
        writer.insert(key, NonZeroU64::MIN);
    }
    writer
}

fn compare(criterion: &mut Criterion, pattern: &str, mut keys: Vec<u64>) {
    let mut group = criterion.benchmark_group(format!("index/{pattern}"));
    group.throughput(Throughput::Elements(KEYS)).sample_size(10);
    group.bench_function("insert and grow", |bencher| bencher.iter(|| build(&keys)));

    let writer = build(&keys);
    let map: HashMap<_, _> = keys.iter().map(|&key| (key, NonZeroU64::MIN)).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut keys);
    let found = |offset: u64| {
        keys.iter().filter_map(|key| writer.reader().get(black_box(key ^ offset))).count() as u64
    };
    group.bench_function("hit", |bencher| bencher.iter(|| assert_eq!(found(0), KEYS)));
    group.bench_function("miss", |bencher| bencher.iter(|| assert_eq!(found(1 << 63), 0)));
    group.bench_function("hit in std's HashMap", |bencher| {
        bencher.iter(|| keys.iter().filter_map(|key| map.get(black_box(key))).count());
    });
}

fn index(criterion: &mut Criterion) {
    let mut random = fastrand::Rng::with_seed(2);
    compare(criterion, "dense", (0..KEYS).collect());
    compare(criterion, "strided", (0..KEYS).map(|n| n << 12).collect());
    compare(criterion, "random", (0..KEYS).map(|_| random.u64(..1 << 63)).collect());
}

criterion_group!(benches, index);
criterion_main!(benches);
