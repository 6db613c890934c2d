//! The ring's protocol under loom, which tries the orders that C++'s memory model allows. Those
//! include aarch64's, and are more than x86-64 can show.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::mpsc::{Receiver, channel};

use super::protocol::{Consumer, LINE_BYTES, Producer, SLOTS_OFFSET, Slot, Word};

const CAPACITY: usize = 512;
/// Slots of three, three, three and one lines, in a ring of eight. The third skips the end, and
/// has to wait for the first. The fourth lands on the second.
const PACKETS: [usize; 4] = [180, 180, 180, 8];

/// An ordering that is left out, to show that the model notices.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    NoFence,
    Weakened(Ordering),
}

thread_local!(static FAULT: Cell<Fault> = const { Cell::new(Fault::None) });

fn weakened(order: Ordering) -> Ordering {
    if FAULT.get() == Fault::Weakened(order) { Relaxed } else { order }
}

impl Word for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(weakened(order))
    }
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, weakened(order));
    }
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
    fn fence(order: Ordering) {
        if FAULT.get() != Fault::NoFence {
            loom::sync::atomic::fence(order);
        }
    }
}

struct Ring {
    words: Vec<AtomicU64>,
    /// The rest of each line.
    lines: Vec<UnsafeCell<usize>>,
}

// SAFETY: that nothing races for a line is what loom checks.
unsafe impl Sync for Ring {}

impl Ring {
    fn new() -> Arc<Self> {
        let bytes = SLOTS_OFFSET + CAPACITY;
        let words = (0..bytes / 8).map(|_| AtomicU64::new(0)).collect();
        let lines = (0..bytes / LINE_BYTES).map(|_| UnsafeCell::new(0)).collect();
        Arc::new(Self { words, lines })
    }

    fn lines(&self, slot: Slot) -> &[UnsafeCell<usize>] {
        &self.lines[slot.offset() / LINE_BYTES..(slot.offset() + slot.bytes).div_ceil(LINE_BYTES)]
    }
}

/// Both sides sleep whenever they cannot go on. loom fails on a deadlock, and on a race for a line.
fn check_packets(fault: Fault) {
    FAULT.set(fault);
    let mut model = loom::model::Builder::new();
    // Without a bound it takes hours. `LOOM_MAX_PREEMPTIONS` raises this one.
    model.preemption_bound.get_or_insert(2);
    model.check(|| {
        let ring = Ring::new();
        let ((to_reader, reader_bell), (to_writer, writer_bell)) = (channel(), channel());
        let writer = loom::thread::spawn({
            let ring = ring.clone();
            move || {
                write_all(&ring, &writer_bell, || to_reader.send(()).unwrap());
                writer_bell
            }
        });
        read_all(&ring, &reader_bell, || to_writer.send(()).unwrap());
        // loom takes a wake-up that nobody waited for to be a leak.
        let writer_bell = writer.join().unwrap();
        while writer_bell.try_recv().or_else(|_| reader_bell.try_recv()).is_ok() {}
    });
}

fn write_all(ring: &Ring, bell: &Receiver<()>, wake: impl Fn()) {
    let (mut producer, words) = (Producer::new(CAPACITY), &ring.words[..]);
    for (number, bytes) in PACKETS.into_iter().enumerate() {
        let slot = loop {
            match producer.reserve(words, 0, bytes).unwrap() {
                Some(slot) => break slot,
                None if producer.may_sleep(words) => bell.recv().unwrap(),
                None => {}
            }
        };
        for line in ring.lines(slot) {
            // SAFETY: loom checks it.
            line.with_mut(|line| unsafe { *line = number });
        }
        producer.publish(words, slot);
        if producer.take_sleeper(words) {
            wake();
        }
    }
}

fn read_all(ring: &Ring, bell: &Receiver<()>, wake: impl Fn()) {
    let (mut consumer, words) = (Consumer::new(CAPACITY), &ring.words[..]);
    for (number, bytes) in PACKETS.into_iter().enumerate() {
        let slot = loop {
            match consumer.peek(words).unwrap() {
                Some(slot) => break slot,
                None if consumer.may_sleep(words) => bell.recv().unwrap(),
                None => {}
            }
        };
        assert_eq!(slot.bytes, bytes);
        for line in ring.lines(slot) {
            // SAFETY: loom checks it.
            assert_eq!(line.with(|line| unsafe { *line }), number);
        }
        consumer.consume(slot);
        consumer.publish_receipt(words, [0; 2]);
        if consumer.take_sleeper(words) {
            wake();
        }
    }
}

/// One side sends news while the other goes to sleep.
fn check_wake_ups(fault: Fault) {
    FAULT.set(fault);
    loom::model(|| {
        let (ring, mut producer) = (Ring::new(), Producer::new(CAPACITY));
        let reader = loom::thread::spawn({
            let (ring, consumer) = (ring.clone(), Consumer::new(CAPACITY));
            move || {
                consumer.publish_receipt(&ring.words, [0, 1]);
                (consumer.take_sleeper(&ring.words), consumer.may_sleep(&ring.words))
            }
        });
        let slot = producer.reserve(&ring.words, 0, 1).unwrap().unwrap();
        producer.publish(&ring.words, slot);
        let wakes_reader = producer.take_sleeper(&ring.words);
        let writer_sleeps = producer.may_sleep(&ring.words);
        let (wakes_writer, reader_sleeps) = reader.join().unwrap();
        let is_lost = reader_sleeps && !wakes_reader || writer_sleeps && !wakes_writer;
        assert!(!is_lost, "a wake-up was lost");
    });
}

#[test]
fn no_line_is_raced_for_and_no_wake_up_is_lost() {
    check_packets(Fault::None);
    check_wake_ups(Fault::None);
}

#[test]
#[should_panic(expected = "a wake-up was lost")]
fn without_the_fences_the_model_finds_a_lost_wake_up() {
    check_wake_ups(Fault::NoFence);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_acquiring_the_model_finds_a_race() {
    check_packets(Fault::Weakened(Acquire));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_releasing_the_model_finds_a_race() {
    check_packets(Fault::Weakened(Release));
}
