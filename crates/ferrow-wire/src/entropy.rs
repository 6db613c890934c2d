/// Unpredictable bytes, stretched from one secret seed. Each draw replaces the seed, so whoever
/// reads this memory later cannot work out the keys that came from it.
pub(crate) struct Entropy([u8; 32]);

impl Entropy {
    pub(crate) fn new(seed: [u8; 32]) -> Self {
        Self(seed)
    }

    pub(crate) fn fill(&mut self, bytes: &mut [u8]) {
        let mut output = blake3::Hasher::new_keyed(&self.0).finalize_xof();
        output.fill(&mut self.0);
        output.fill(bytes);
    }

    pub(crate) fn bytes<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.fill(&mut bytes);
        bytes
    }
}
