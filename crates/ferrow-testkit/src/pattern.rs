/// A prime, so that no page, piece or frame can stand in for another.
const PERIOD: usize = 4093;

/// Bytes that follow from `seed`, so that whoever gets them can tell whether they are right.
pub fn pattern(seed: u64, bytes: usize) -> Vec<u8> {
    let mut period = vec![0; bytes.min(PERIOD)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut all = period.repeat(bytes.div_ceil(PERIOD));
    all.truncate(bytes);
    all
}
