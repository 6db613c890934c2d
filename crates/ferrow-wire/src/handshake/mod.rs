//! The start of every stream.
//!
//! ```text
//! dialler                  listener
//!    hello            ->
//!                     <-   hello
//!    request, proof   ->
//!                     <-   verdict, proof
//! ```
//!
//! A proof is a keyed hash of all that went before it, which includes a fresh nonce from each
//! side. The listener proves nothing to a dialler that has not proved the secret first.

mod record;

use bytes::BytesMut;
use ferrow_core::{ConnectOptions, EndReason, Secret};

use self::record::{
    HELLO_BYTES, MAGIC, MAX_REASON_BYTES, PREAMBLE_BYTES, REQUEST_BYTES, VERDICT_BYTES, VERSION,
};
pub(crate) use self::record::{Hello, Incarnation, Intent, LinkKey, Parameters, Request, Verdict};

const PROOF_BYTES: usize = 32;

/// What proofs are made with.
#[derive(Clone, Copy)]
pub(crate) struct ProofKey([u8; 32]);

impl ProofKey {
    pub(crate) fn derive(secret: &Secret) -> Self {
        Self(blake3::derive_key("ferrow handshake 1", secret.expose()))
    }
}

/// A whole record from the other side.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Received {
    Hello(Hello),
    Request(Request),
    Verdict(Verdict),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expected {
    Hello,
    Request,
    Verdict,
    Nothing,
}

/// One side of one handshake.
pub(crate) struct Handshake {
    own: Hello,
    key: Option<ProofKey>,
    dialled: bool,
    expected: Expected,
    transcript: Vec<u8>,
    /// The part of the next record that has arrived. Append at most [`wanted`](Self::wanted).
    pub(crate) input: BytesMut,
    /// What has yet to be written.
    pub(crate) output: BytesMut,
}

impl Handshake {
    pub(crate) fn new(
        dialled: bool,
        incarnation: Incarnation,
        nonce: [u8; 16],
        key: Option<ProofKey>,
    ) -> Self {
        let mut handshake = Self {
            own: Hello { has_secret: key.is_some(), incarnation, nonce },
            key,
            dialled,
            expected: Expected::Hello,
            transcript: Vec::new(),
            input: BytesMut::new(),
            output: BytesMut::new(),
        };
        if dialled {
            handshake.queue(&handshake.own.encode());
        }
        handshake
    }

    pub(crate) fn has_secret(&self) -> bool {
        self.key.is_some()
    }

    /// Whether this is a listener's side, whose own hello is `hello`.
    pub(crate) fn answers_with(&self, hello: &Hello) -> bool {
        !self.dialled && self.own == *hello
    }

    /// How many bytes to read next. Reading no more leaves the first frame in the stream.
    pub(crate) fn wanted(&self) -> usize {
        let length = self.announced_length();
        let whole = match self.expected {
            Expected::Hello => HELLO_BYTES,
            Expected::Request => REQUEST_BYTES + length + PROOF_BYTES,
            Expected::Verdict => VERDICT_BYTES + length + PROOF_BYTES,
            // Only to notice the end of the stream.
            Expected::Nothing => 1,
        };
        whole.saturating_sub(self.input.len())
    }

    /// The length of the text or payload, with which a request or a verdict starts.
    fn announced_length(&self) -> usize {
        self.input.first_chunk().map_or(0, |bytes| u16::from_le_bytes(*bytes).into())
    }

    /// Looks at [`input`](Self::input) after more was appended. After an error, write what is in
    /// [`output`](Self::output) and close the stream.
    pub(crate) fn handle_input(&mut self) -> Result<Option<Received>, EndReason> {
        let limit = match self.expected {
            Expected::Hello => return self.read_hello(),
            Expected::Request => ConnectOptions::MAX_PAYLOAD_BYTES,
            Expected::Verdict => MAX_REASON_BYTES,
            Expected::Nothing => {
                return Err(EndReason::Protocol("the peer spoke out of turn".into()));
            }
        };
        let length = self.announced_length();
        if length > limit {
            return Err(EndReason::Protocol(format!(
                "a handshake claims {length} bytes, where the limit is {limit}"
            )));
        }
        if self.wanted() > 0 { Ok(None) } else { self.read_proved_record().map(Some) }
    }

    fn read_hello(&mut self) -> Result<Option<Received>, EndReason> {
        if !self.input.iter().zip(MAGIC).all(|(byte, magic)| *byte == magic) {
            if !self.dialled {
                self.output.extend_from_slice(&self.own.encode()[..PREAMBLE_BYTES]);
            }
            let start = self.input[..self.input.len().min(16)].escape_ascii();
            return Err(EndReason::Protocol(format!(
                "the peer does not speak Ferrow: it began with \"{start}\""
            )));
        }
        let Some(&[.., low, high]) = self.input.first_chunk::<PREAMBLE_BYTES>() else {
            return Ok(None);
        };
        let version = u16::from_le_bytes([low, high]);
        let hello = self.input.first_chunk().map(|bytes| Hello::decode(*bytes));
        if version == VERSION && hello.is_none() {
            return Ok(None);
        }
        self.transcript.extend(self.input.split());
        if !self.dialled {
            // Also ahead of an error, so that the dialler can name the cause too.
            self.queue(&self.own.encode());
        }
        let Some(hello) = hello.filter(|_| version == VERSION) else {
            return Err(EndReason::Protocol(format!(
                "the peer speaks version {version}, and this side version {VERSION}"
            )));
        };
        self.expected = if self.dialled { Expected::Verdict } else { Expected::Request };
        let problem = match (self.own.has_secret, hello.has_secret) {
            (true, false) => "this side has a shared secret, and the peer has none",
            (false, true) => "the peer requires a shared secret, and none was given",
            _ => return Ok(Some(Received::Hello(hello))),
        };
        Err(EndReason::Unauthorized(problem.into()))
    }

    fn read_proved_record(&mut self) -> Result<Received, EndReason> {
        let input = self.input.split();
        let (record, proof) = input.split_at(input.len() - PROOF_BYTES);
        self.transcript.extend(record);
        // `Hash` compares in constant time.
        let proved = self.proof() == *proof;
        self.transcript.extend(proof);
        let received = match std::mem::replace(&mut self.expected, Expected::Nothing) {
            Expected::Request => Request::decode(record).map(Received::Request),
            _ => Verdict::decode(record).map(Received::Verdict),
        };
        if !proved && !matches!(received, Some(Received::Verdict(Verdict::Unauthorized(_)))) {
            let problem = "the shared secret is wrong";
            if !self.dialled {
                self.queue_verdict(&Verdict::Unauthorized(problem.into()));
            }
            return Err(EndReason::Unauthorized(problem.into()));
        }
        received.ok_or_else(|| EndReason::Protocol("a handshake record is malformed".into()))
    }

    pub(crate) fn queue_request(&mut self, request: &Request) {
        self.queue(&request.encode());
        self.queue(self.proof().as_bytes());
    }

    pub(crate) fn queue_verdict(&mut self, verdict: &Verdict) {
        self.queue(&verdict.encode());
        match verdict {
            // A proof would let a stranger test guesses at the secret offline.
            Verdict::Unauthorized(_) => self.queue(&[0; PROOF_BYTES]),
            _ => self.queue(self.proof().as_bytes()),
        }
    }

    fn queue(&mut self, bytes: &[u8]) {
        self.transcript.extend(bytes);
        self.output.extend_from_slice(bytes);
    }

    fn proof(&self) -> blake3::Hash {
        self.key.map_or([0; PROOF_BYTES].into(), |key| blake3::keyed_hash(&key.0, &self.transcript))
    }
}
