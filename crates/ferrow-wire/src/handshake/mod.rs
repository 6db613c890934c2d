//! The start of every stream.
//!
//! ```text
//! dialler                  listener
//!    hello            ->
//!                     <-   hello
//!    request          ->
//!                     <-   verdict
//! ```
//!
//! With a secret, each hello is the payload of one message of Noise, and the request and the verdict
//! are sealed with the keys that those two give. Anyone can replay the first message, so it asks
//! for nothing. A listener shows a dialler that lacks the secret nothing that depends on it.

mod record;

use bytes::BytesMut;
use ferrow_core::{ConnectOptions, EndReason, Secret};

use self::record::{
    HEAD_BYTES, HELLO_BYTES, MAGIC, MAX_REASON_BYTES, PREAMBLE, REQUEST_BYTES, VERDICT_BYTES,
    VERSION,
};
pub(crate) use self::record::{
    Hello, Incarnation, Intent, LinkKey, Parameters, Protection, Request, Verdict,
};
use crate::crypto::{
    Altered, Ciphers, KeyExchange, NOISE_OVERHEAD_BYTES, RECORD_HEADER_BYTES, sealed_bytes,
};
use crate::entropy::Entropy;

/// A hello with a secret: its head in clear, and then all of it in a message of Noise.
const SEALED_HELLO_BYTES: usize = HEAD_BYTES + HELLO_BYTES + NOISE_OVERHEAD_BYTES;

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
    dialled: bool,
    expected: Expected,
    /// With a secret there is the one until both hellos have passed, and then the other.
    exchange: Option<Box<KeyExchange>>,
    ciphers: Option<Box<Ciphers>>,
    /// The part of the next record that has arrived. Append at most [`wanted`](Self::wanted).
    pub(crate) input: BytesMut,
    /// What has yet to be written.
    pub(crate) output: Vec<u8>,
}

impl Handshake {
    /// With a `secret` the frames that follow are encrypted, unless it says `plaintext`.
    pub(crate) fn new(
        dialled: bool,
        incarnation: Incarnation,
        secret: Option<&Secret>,
        plaintext: bool,
        entropy: &mut Entropy,
    ) -> Self {
        let protection = match secret {
            None => Protection::None,
            Some(_) if plaintext => Protection::Plaintext,
            Some(_) => Protection::Encrypted,
        };
        let exchange =
            secret.map(|it| KeyExchange::new(dialled, it.key(), PREAMBLE, entropy.bytes()));
        let mut handshake = Self {
            own: Hello { protection, refuses: false, incarnation, nonce: entropy.bytes() },
            dialled,
            expected: Expected::Hello,
            exchange: exchange.map(Box::new),
            ciphers: None,
            input: BytesMut::new(),
            output: Vec::new(),
        };
        if dialled {
            handshake.queue_hello().expect("the first message takes no key of the peer's");
        }
        handshake
    }

    pub(crate) fn protection(&self) -> Protection {
        self.own.protection
    }

    /// The keys for the frames that follow the handshake, if those are encrypted.
    pub(crate) fn take_ciphers(&mut self) -> Option<Box<Ciphers>> {
        self.ciphers.take().filter(|_| self.own.protection == Protection::Encrypted)
    }

    /// Whether this is a listener's side, whose own hello is `hello`.
    pub(crate) fn answers_with(&self, hello: &Hello) -> bool {
        !self.dialled && self.own == *hello
    }

    /// How many bytes to read next. Reading no more leaves the first frame in the stream.
    pub(crate) fn wanted(&self) -> usize {
        let whole = match self.expected {
            Expected::Hello if self.clear_hello().is_some_and(Hello::is_sealed) => {
                SEALED_HELLO_BYTES
            }
            Expected::Hello => HELLO_BYTES,
            // Only to notice the end of the stream.
            Expected::Nothing => 1,
            _ if self.ciphers.is_some() => {
                sealed_bytes(&self.input).ok().flatten().unwrap_or(RECORD_HEADER_BYTES)
            }
            Expected::Request => REQUEST_BYTES + announced_length(&self.input),
            Expected::Verdict => VERDICT_BYTES + announced_length(&self.input),
        };
        whole.saturating_sub(self.input.len())
    }

    /// The hello that the input starts with. Of a sealed one only the flags mean anything.
    fn clear_hello(&self) -> Option<Hello> {
        self.input.first_chunk().map(|bytes| Hello::decode(*bytes))
    }

    /// Looks at [`input`](Self::input) after more was appended. After an error, write what is in
    /// [`output`](Self::output) and close the stream.
    pub(crate) fn handle_input(&mut self) -> Result<Option<Received>, EndReason> {
        match self.expected {
            Expected::Hello => self.read_hello().inspect_err(|_| self.queue_refusal()),
            Expected::Nothing if self.ciphers.is_some() => Err(lost(Altered)),
            Expected::Nothing => Err(EndReason::Protocol("the peer spoke out of turn".into())),
            Expected::Request | Expected::Verdict => self.read_record(),
        }
    }

    fn read_hello(&mut self) -> Result<Option<Received>, EndReason> {
        // That is how a listener on shared memory offers its rings.
        if self.input.starts_with(b"shm://") {
            let cause = "the peer uses an shm:// address for this socket, and both sides must";
            return Err(EndReason::Protocol(cause.into()));
        }
        if !self.input.iter().zip(MAGIC).all(|(byte, magic)| *byte == magic) {
            let start = self.input[..self.input.len().min(16)].escape_ascii();
            return Err(EndReason::Protocol(format!(
                "the peer does not speak Ferrow: it began with \"{start}\""
            )));
        }
        let Some(&[.., low, high]) = self.input.first_chunk::<{ PREAMBLE.len() }>() else {
            return Ok(None);
        };
        let version = u16::from_le_bytes([low, high]);
        if version != VERSION {
            return Err(EndReason::Protocol(format!(
                "the peer speaks version {version}, and this side version {VERSION}"
            )));
        }
        let Some(mut hello) = self.clear_hello().filter(|_| self.wanted() == 0) else {
            return Ok(None);
        };
        let wrong = || EndReason::Unauthorized("the shared secret is wrong".into());
        self.own.protection.check(hello.protection).map_err(EndReason::Unauthorized)?;
        if hello.refuses {
            return Err(wrong());
        }
        let input = self.input.split();
        if let Some(exchange) = &mut self.exchange {
            let (head, message) = input.split_at(HEAD_BYTES);
            let sealed = exchange.read(message).filter(|it: &[u8; _]| it.starts_with(head));
            hello = Hello::decode(sealed.ok_or_else(wrong)?);
        }
        if !self.dialled {
            self.queue_hello().ok_or_else(wrong)?;
        }
        self.ciphers = self.exchange.take().map(|exchange| exchange.finish().into());
        self.expected = if self.dialled { Expected::Verdict } else { Expected::Request };
        Ok(Some(Received::Hello(hello)))
    }

    fn queue_hello(&mut self) -> Option<()> {
        let hello = self.own.encode();
        match &mut self.exchange {
            Some(exchange) => {
                let message = exchange.write(&hello)?;
                self.output.extend(hello[..HEAD_BYTES].iter().chain(&message));
            }
            None => self.output.extend_from_slice(&hello),
        }
        Some(())
    }

    /// Tells a dialler enough that it can name the cause too.
    fn queue_refusal(&mut self) {
        if !self.dialled {
            let (incarnation, nonce) = (Incarnation([0; 16]), [0; 16]);
            self.output.extend(Hello { refuses: true, incarnation, nonce, ..self.own }.encode());
        }
    }

    fn read_record(&mut self) -> Result<Option<Received>, EndReason> {
        let (fixed, limit) = match self.expected {
            Expected::Request => (REQUEST_BYTES, ConnectOptions::MAX_PAYLOAD_BYTES),
            _ => (VERDICT_BYTES, MAX_REASON_BYTES),
        };
        let is_whole = self.wanted() == 0;
        if let Some(ciphers) = &mut self.ciphers {
            if sealed_bytes(&self.input).map_err(lost)?.is_none() || !is_whole {
                return Ok(None);
            }
            self.input = ciphers.receiving.open(&mut self.input).map_err(lost)?.into();
        }
        let length = announced_length(&self.input);
        if length > limit {
            return Err(EndReason::Protocol(format!(
                "a handshake claims {length} bytes, where the limit is {limit}"
            )));
        }
        if !is_whole {
            return Ok(None);
        }
        let record = self.input.split();
        let received = match std::mem::replace(&mut self.expected, Expected::Nothing) {
            _ if record.len() != fixed + length => None,
            Expected::Request => Request::decode(&record).map(Received::Request),
            _ => Verdict::decode(&record).map(Received::Verdict),
        };
        received
            .map(Some)
            .ok_or_else(|| EndReason::Protocol("a handshake record is malformed".into()))
    }

    pub(crate) fn queue_request(&mut self, request: &Request) {
        self.queue(&request.encode());
    }

    pub(crate) fn queue_verdict(&mut self, verdict: &Verdict) {
        self.queue(&verdict.encode());
    }

    fn queue(&mut self, record: &[u8]) {
        match &mut self.ciphers {
            Some(ciphers) => ciphers.sending.seal(record, &mut self.output),
            None => self.output.extend_from_slice(record),
        }
    }
}

/// The length of the text or payload, with which a request or a verdict starts.
fn announced_length(record: &[u8]) -> usize {
    record.first_chunk().map_or(0, |bytes| u16::from_le_bytes(*bytes).into())
}

/// The peer is not to blame, so another stream is worth a try.
fn lost(altered: Altered) -> EndReason {
    EndReason::PeerLost(altered.to_string())
}
