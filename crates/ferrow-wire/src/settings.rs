use std::time::Duration;

use ferrow_core::Error;

/// The limits and timeouts of a transport's connections. The two sides need not agree.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) max_payload_bytes: usize,
    pub(crate) send_queue_bytes: usize,
    pub(crate) receive_window_bytes: usize,
    pub(crate) keepalive: Option<Duration>,
    pub(crate) local_keepalive: Option<Duration>,
    pub(crate) reconnect_timeout: Duration,
    pub(crate) refusal_timeout: Duration,
    pub(crate) handshake_timeout: Duration,
    pub(crate) max_handshakes: usize,
    pub(crate) max_connections: usize,
}

/// A peer that asks for a shorter keepalive gets heartbeats for this one.
pub(crate) const SHORTEST_KEEPALIVE: Duration = Duration::from_millis(10);

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_payload_bytes: 2 << 30,
            send_queue_bytes: 8 << 20,
            receive_window_bytes: 8 << 20,
            keepalive: Some(Duration::from_secs(10)),
            local_keepalive: None,
            reconnect_timeout: Duration::from_secs(15),
            refusal_timeout: Duration::from_secs(1),
            handshake_timeout: Duration::from_secs(5),
            max_handshakes: 256,
            max_connections: 65_536,
        }
    }
}

impl Settings {
    /// The largest payload sent or received: 2 GiB by default, and under 4 GiB.
    pub fn max_payload_bytes(self, bytes: usize) -> Self {
        Self { max_payload_bytes: bytes, ..self }
    }

    /// The unacknowledged bytes at which a connection answers that it is full: 8 MiB by default.
    /// Below that it takes one more message, of any size.
    pub fn send_queue_bytes(self, bytes: usize) -> Self {
        Self { send_queue_bytes: bytes, ..self }
    }

    /// The bytes that may still arrive after a connection is paused: 8 MiB by default. To fill a
    /// long path, this and the peer's send queue must exceed its rate times its round trip.
    pub fn receive_window_bytes(self, bytes: usize) -> Self {
        Self { receive_window_bytes: bytes, ..self }
    }

    /// The silence after which a network stream is taken for broken: 10 s by default. The peer
    /// learns this, and sends heartbeats often enough.
    pub fn keepalive(self, silence: Option<Duration>) -> Self {
        Self { keepalive: silence, ..self }
    }

    /// The same for streams within the machine. There is none by default: a local death is known
    /// at once, and a process stopped in a debugger is not dead.
    pub fn local_keepalive(self, silence: Option<Duration>) -> Self {
        Self { local_keepalive: silence, ..self }
    }

    /// How long a broken connection may go without progress before it ends: 15 s by default.
    /// Zero turns resuming off. The listening side also allows for the peer's keepalive, since
    /// the peer may take that long to notice the break.
    pub fn reconnect_timeout(self, timeout: Duration) -> Self {
        Self { reconnect_timeout: timeout, ..self }
    }

    /// How much of that is left once the peer's machine has refused a redial: 1 s by default. Raise
    /// it if a tunnel or a proxy in between may take longer to come back.
    pub fn refusal_timeout(self, timeout: Duration) -> Self {
        Self { refusal_timeout: timeout, ..self }
    }

    /// How long a new stream has to introduce itself: 5 s by default.
    pub fn handshake_timeout(self, timeout: Duration) -> Self {
        Self { handshake_timeout: timeout, ..self }
    }

    /// The most incoming streams that have yet to introduce themselves: 256 by default. One
    /// more displaces the oldest, so idle callers cannot lock others out.
    pub fn max_handshakes(self, count: usize) -> Self {
        Self { max_handshakes: count, ..self }
    }

    /// The most connections, in any state: 65,536 by default.
    pub fn max_connections(self, count: usize) -> Self {
        Self { max_connections: count, ..self }
    }

    /// How long a dialler without a verdict may take to come back on a new stream. It may notice a
    /// break only when its handshake times out, and then needs as long as for any reconnect.
    pub(crate) fn time_to_ask_again(&self) -> Duration {
        self.handshake_timeout.saturating_add(self.reconnect_timeout)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let too_short = |silence: Option<Duration>| silence.is_some_and(|s| s < SHORTEST_KEEPALIVE);
        let problem = if u32::try_from(self.max_payload_bytes).is_err() {
            "the largest payload must be under 4 GiB"
        } else if self.send_queue_bytes == 0 || self.receive_window_bytes == 0 {
            "the send queue and the receive window must hold at least one byte"
        } else if too_short(self.keepalive) || too_short(self.local_keepalive) {
            "a keepalive must be at least 10 ms"
        } else if self.handshake_timeout.is_zero() {
            "the handshake timeout must be more than zero"
        } else if self.max_handshakes == 0 || self.max_connections == 0 {
            "at least one handshake and one connection must be allowed"
        } else {
            return Ok(());
        };
        Err(Error::Limit(problem.into()))
    }
}
