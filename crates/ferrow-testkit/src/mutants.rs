//! A seeded stand-in for a fuzzer, quick enough for every test run.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// Gives `check` each of the `samples`, and then `count` damaged copies, the same on every run.
///
/// `check` asserts what must hold for any input, and says whether this one was taken as sound.
///
/// # Panics
/// When `check` does, with the input. Also when it refuses a sample or takes every copy, since
/// it is then not reaching what it was written for.
pub fn check_mutants(samples: &[Vec<u8>], count: u64, check: impl Fn(&[u8]) -> bool) {
    let is_valid = |input: &[u8]| {
        let outcome = catch_unwind(AssertUnwindSafe(|| check(input)));
        outcome.unwrap_or_else(|_| panic!("the input was b\"{}\"", input.escape_ascii()))
    };
    for (number, sample) in samples.iter().enumerate() {
        assert!(is_valid(sample), "sample {number} was refused");
    }
    let refused = (0..count).filter(|&seed| !is_valid(&mutant(samples, seed))).count();
    assert!(refused > 0, "no damage was ever noticed");
}

fn mutant(samples: &[Vec<u8>], seed: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(seed);
    let [input, donor] = [(); 2].map(|()| &samples[random.usize(..samples.len())]);
    let mut input = input.clone();
    for _ in 0..random.u8(1..5) {
        let start = random.usize(..=input.len());
        let replaced = start..input.len().min(start + random.usize(1..9));
        let (bytes, from) = (replaced.len(), random.usize(..=donor.len()));
        match random.u8(..12) {
            0 => input.truncate(start),
            1 => _ = input.drain(replaced),
            2 => _ = input.splice(start..start, donor[from..].iter().copied().take(64)),
            3 => input[replaced].fill([0, 0xff][bytes % 2]),
            4 => random.fill(&mut input[replaced]),
            _ if bytes == 0 => input.push(random.u8(..)),
            5..8 => input[start] ^= 1 << random.u8(..8),
            8..10 => input[start] = input[start].wrapping_add_signed(random.i8(-2..3)),
            _ => input[start] = random.u8(..),
        }
    }
    input
}
