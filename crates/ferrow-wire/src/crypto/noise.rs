//! Agreeing on a stream's keys.

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, HandshakeState};

use super::cipher::{self, Ciphers, TAG_BYTES};
use crate::entropy::Entropy;

/// What a message of the handshake has besides its payload: a public key and a tag.
pub(crate) const NOISE_OVERHEAD_BYTES: usize = 32 + TAG_BYTES;
pub(super) const SUPPORTED: &str = "snow has these algorithms, and the sizes are fixed";

/// One side of `NNpsk0`: a message each way, with a new key pair on each side.
pub(crate) struct KeyExchange(HandshakeState);

impl KeyExchange {
    /// `seed` must be new and unpredictable.
    pub(crate) fn new(dialled: bool, key: &[u8; 32], prologue: &[u8], seed: [u8; 32]) -> Self {
        let state = builder("NNpsk0", seed).psk(0, key).and_then(|it| it.prologue(prologue));
        let build = if dialled { Builder::build_initiator } else { Builder::build_responder };
        Self(state.and_then(build).expect(SUPPORTED))
    }

    /// This side's message. There is none if the peer's public key is unusable.
    pub(crate) fn write(&mut self, payload: &[u8]) -> Option<Vec<u8>> {
        let mut message = vec![0; payload.len() + NOISE_OVERHEAD_BYTES];
        self.0.write_message(payload, &mut message).ok().map(|_| message)
    }

    /// The payload of the peer's message, if the peer has the same key and nothing was altered.
    pub(crate) fn read<const N: usize>(&mut self, message: &[u8]) -> Option<[u8; N]> {
        let mut payload = [0; N];
        (self.0.read_message(message, &mut payload).ok()? == N).then_some(payload)
    }

    /// The keys, once both messages have passed. snow's own transport would copy every record.
    pub(crate) fn finish(mut self) -> Ciphers {
        assert!(self.0.is_handshake_finished(), "the keys would be known to others");
        let (forth, back) = self.0.dangerously_get_raw_split();
        let (sending, receiving) =
            if self.0.is_initiator() { (forth, back) } else { (back, forth) };
        Ciphers {
            sending: cipher::Cipher::new(&sending),
            receiving: cipher::Cipher::new(&receiving),
        }
    }
}

/// A handshake of `pattern`, whose new key pair comes from `seed`.
pub(super) fn builder<'a>(pattern: &str, seed: [u8; 32]) -> Builder<'a> {
    let name = format!("Noise_{pattern}_25519_AESGCM_SHA256");
    Builder::with_resolver(name.parse().expect(SUPPORTED), Box::new(Seeded(seed)))
}

/// snow's algorithms, with randomness that takes no I/O.
struct Seeded([u8; 32]);

impl CryptoResolver for Seeded {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Entropy::new(self.0)))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        DefaultResolver.resolve_cipher(choice)
    }
}

impl Random for Entropy {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), snow::Error> {
        self.fill(bytes);
        Ok(())
    }
}
