//! A position that one process advances and another watches, awake or asleep.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{self, AtomicU64};

/// An atomic word: the real one, or the model checker's.
pub(super) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

macro_rules! impl_word {
    ($word:ty, $fence:expr) => {
        impl Word for $word {
            #[inline]
            fn load(&self, order: Ordering) -> u64 {
                <$word>::load(self, order)
            }
            #[inline]
            fn store(&self, value: u64, order: Ordering) {
                <$word>::store(self, value, order);
            }
            #[inline]
            fn swap(&self, value: u64, order: Ordering) -> u64 {
                <$word>::swap(self, value, order)
            }
            #[inline]
            fn fence(order: Ordering) {
                $fence(order);
            }
        }
    };
}
impl_word!(AtomicU64, atomic::fence);

/// Each side writes its own word, fences, and reads the other's. So either the watcher sees the
/// new position and stays awake, or the owner sees that it sleeps. The flag is only ever swapped,
/// because loom cannot order a plain store against another thread's swap.
pub(super) struct Cursor<'a, W> {
    pub(super) position: &'a W,
    pub(super) watcher_sleeps: &'a W,
}

impl<W: Word> Cursor<'_, W> {
    /// For the owner: everything before `position` is done.
    #[inline]
    pub(super) fn advance(&self, position: u64) {
        self.position.store(position, Release);
    }

    /// For the owner, after advancing: whether to wake the watcher. That is true once a sleep.
    #[inline]
    pub(super) fn take_sleeper(&self) -> bool {
        W::fence(SeqCst);
        self.watcher_sleeps.load(Relaxed) != 0 && self.watcher_sleeps.swap(0, Relaxed) != 0
    }

    /// For the watcher.
    #[inline]
    pub(super) fn get(&self) -> u64 {
        self.position.load(Acquire)
    }

    /// For the watcher: asks to be woken, and says whether the position is still `seen`.
    pub(super) fn may_sleep(&self, seen: u64) -> bool {
        self.watcher_sleeps.swap(1, Relaxed);
        W::fence(SeqCst);
        self.position.load(Relaxed) == seen
    }

    /// For the watcher: it needs no waking after all.
    pub(super) fn stay_awake(&self) {
        self.watcher_sleeps.swap(0, Relaxed);
    }
}

#[cfg(test)]
mod model {
    use loom::cell::UnsafeCell;
    use loom::sync::{Arc, mpsc};

    use super::*;

    type Modelled = loom::sync::atomic::AtomicU64;
    impl_word!(Modelled, atomic_fence);

    thread_local!(static FENCES: std::cell::Cell<bool> = const { std::cell::Cell::new(true) });

    fn atomic_fence(order: Ordering) {
        if FENCES.get() {
            loom::sync::atomic::fence(order);
        }
    }

    #[derive(Default)]
    struct Words([Modelled; 2]);

    impl Words {
        fn cursor(&self) -> Cursor<'_, Modelled> {
            Cursor { position: &self.0[0], watcher_sleeps: &self.0[1] }
        }

        fn advance(&self, position: u64, doorbell: &mpsc::Sender<()>) {
            self.cursor().advance(position);
            if self.cursor().take_sleeper() {
                doorbell.send(()).unwrap();
            }
        }

        fn wait_past(&self, seen: u64, doorbell: &mpsc::Receiver<()>) {
            while self.cursor().get() == seen {
                if self.cursor().may_sleep(seen) {
                    doorbell.recv().unwrap();
                }
                self.cursor().stay_awake();
            }
        }
    }

    /// A ring with room for one value. loom fails on a deadlock, and on a race for the slot.
    #[test]
    fn no_wake_up_is_lost_in_either_direction_and_no_byte_is_raced_for() {
        let mut model = loom::model::Builder::new();
        // Without a bound it takes minutes. `LOOM_MAX_PREEMPTIONS` raises this one.
        model.preemption_bound.get_or_insert(2);
        model.check(|| {
            let shared = Arc::new((Words::default(), Words::default(), UnsafeCell::new(0)));
            let ((to_reader, reader_bell), (to_writer, writer_bell)) =
                (mpsc::channel(), mpsc::channel());
            let for_writer = shared.clone();
            let writer = loom::thread::spawn(move || {
                let (written, read, slot) = &*for_writer;
                for value in 1..=2 {
                    if value > 1 {
                        read.wait_past(0, &writer_bell);
                    }
                    // SAFETY: that nothing races with this is what loom checks.
                    slot.with_mut(|slot| unsafe { *slot = value });
                    written.advance(value, &to_reader);
                }
                writer_bell
            });
            let (written, read, slot) = &*shared;
            for value in 1..=2 {
                written.wait_past(value - 1, &reader_bell);
                // SAFETY: as above.
                assert_eq!(slot.with(|slot| unsafe { *slot }), value);
                read.advance(value, &to_writer);
            }
            writer.join().unwrap();
        });
    }

    #[test]
    #[should_panic(expected = "a wake-up was lost")]
    fn without_the_fences_the_model_finds_a_lost_wake_up() {
        FENCES.set(false);
        loom::model(|| {
            let words = std::sync::Arc::new(Words::default());
            let owners = words.clone();
            let owner = loom::thread::spawn(move || {
                owners.cursor().advance(1);
                owners.cursor().take_sleeper()
            });
            let sleeps = words.cursor().may_sleep(0);
            assert!(owner.join().unwrap() || !sleeps, "a wake-up was lost");
        });
    }
}
