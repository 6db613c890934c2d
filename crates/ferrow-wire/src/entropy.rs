/// Unpredictable bytes, stretched from one secret seed. Each draw replaces the seed, so it tells
/// nothing of earlier draws.
pub(crate) struct Entropy([u8; 32]);

impl Entropy {
    pub(crate) fn new(seed: [u8; 32]) -> Self {
        Self(seed)
    }

    /// From here on a copy of the seed, as in a forked child or a snapshot, foretells nothing.
    pub(crate) fn mix(&mut self, fresh: &[u8]) {
        self.0 = blake3::keyed_hash(&self.0, fresh).into();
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
