//! The frame codec, with no socket: messages go into one link and come out of another.

use std::time::Instant;

use criterion::{BenchmarkId, Criterion, Throughput};
use ferrow_core::{Class, ConnectionId};
use ferrow_wire::{Context, Link, Settings};

struct Pair {
    context: Context,
    links: [Link; 2],
}

impl Pair {
    fn new() -> Self {
        let context = Context::new(Instant::now());
        let links = [1, 2].map(|id| {
            let id = ConnectionId::from_raw(id);
            let mut link = Link::new(id, Class::ReliableOrdered, &Settings::default());
            link.attach(&context);
            link
        });
        let mut pair = Self { context, links };
        pair.carry(1, 0);
        pair
    }

    /// Sends `count` messages, delivers them, and brings back the acknowledgement.
    fn exchange(&mut self, payload: &[u8], count: usize) {
        for _ in 0..count {
            self.links[0].send(&mut self.context, payload.into(), None).unwrap();
        }
        self.carry(0, 1);
        self.carry(1, 0);
        assert_eq!(self.context.events.drain(..).count(), count);
    }

    fn carry(&mut self, from: usize, to: usize) {
        while let Some(bytes) = self.links[from].poll_output(&mut self.context) {
            self.links[to].handle_input(&mut self.context, bytes).unwrap();
        }
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("codec");
    for (size, count) in [(64, 1), (64, 1000), (4 << 10, 100), (1 << 20, 1)] {
        let (mut pair, payload) = (Pair::new(), vec![7; size]);
        group.throughput(Throughput::Elements(count as u64));
        let id = BenchmarkId::new(format!("{size} bytes"), format!("{count} at a time"));
        group.bench_function(id, |bencher| bencher.iter(|| pair.exchange(&payload, count)));
    }
    group.finish();
    criterion.final_summary();
}
