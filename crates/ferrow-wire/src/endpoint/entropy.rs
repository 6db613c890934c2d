/// Unpredictable bytes, stretched from one secret seed.
pub(super) struct Entropy(blake3::OutputReader);

impl Entropy {
    pub(super) fn new(seed: [u8; 32]) -> Self {
        Self(blake3::Hasher::new_keyed(&seed).finalize_xof())
    }

    pub(super) fn bytes<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.fill(&mut bytes);
        bytes
    }
}
