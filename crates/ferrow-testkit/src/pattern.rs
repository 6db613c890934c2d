//! Bytes that follow from a number, so that whoever gets them can tell whether they are right.

/// A prime, so that no page, piece or frame can stand in for another.
const PERIOD: usize = 251;

pub(crate) fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    let mut period = [0; PERIOD];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut pattern = period.repeat(bytes.div_ceil(PERIOD));
    pattern.truncate(bytes);
    pattern
}
