//! The listening side and the connecting side of `pipe` and `perf`: their flags, and their set-up.

use std::time::Duration;

use anyhow::Result;
use ferrow::socket::Settings;
use ferrow::{
    Address, ConnectOptions, ConnectionId, EndReason, Error, Event, Transport, TransportFactory,
    Transports,
};

use crate::failure::{Help, with_help};
use crate::interrupt::Interrupt;
use crate::secret::SecretFlags;
use crate::{duration, output};

/// How long a side that is leaving waits for the other to close too.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_KEEPALIVE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Listen {
    /// Where to listen, as in tcp://127.0.0.1:7000 or unix:///run/name; port 0 picks a free port
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Listen beyond loopback without a secret, for anyone who can reach the port
    #[arg(long)]
    admit_anyone: bool,
    #[command(flatten)]
    pub(crate) peer: PeerFlags,
}

#[derive(clap::Args)]
pub(crate) struct Connect {
    /// Where the listener is
    #[arg(value_name = "ADDR")]
    pub(crate) address: Address,
    /// If nothing listens there yet, keep trying until the timeout
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    pub(crate) peer: PeerFlags,
}

#[derive(clap::Args)]
pub(crate) struct PeerFlags {
    /// The longest wait for a peer that is lost or silent
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = parse_timeout)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    secret: SecretFlags,
}

impl PeerFlags {
    /// `keepalives` is how many of them can pass before the time to reconnect starts to count.
    fn transports(&self, keepalives: u32, max_payload_bytes: usize) -> Result<Transports> {
        let keepalive = MAX_KEEPALIVE.min(self.timeout / 4);
        let settings = Settings::default()
            .keepalive(Some(keepalive))
            .reconnect_timeout(self.timeout - keepalives * keepalive)
            .max_payload_bytes(max_payload_bytes);
        Ok(self.secret.transports(self.secret.read()?)?.settings(settings))
    }
}

impl Listen {
    /// Listens, and returns the address as bound.
    pub(crate) fn start(&self, max_payload_bytes: usize) -> Result<(Box<dyn Transport>, Address)> {
        // A listener waits out its own keepalive, and then the connector's.
        let mut transports = self.peer.transports(2, max_payload_bytes)?;
        if self.admit_anyone {
            transports = transports.admit_anyone();
        }
        let mut transport = transports.create()?;
        let bound = match transport.listen(&self.address) {
            refusal @ Err(Error::SecretRequired(_)) => refusal
                .help("give both sides FERROW_SECRET or --secret-file, or pass --admit-anyone")?,
            other => other.help("choose another address; port 0 picks a free port")?,
        };
        Ok((transport, bound))
    }
}

impl Connect {
    pub(crate) fn transport(&self, max_payload_bytes: usize) -> Result<Box<dyn Transport>> {
        Ok(self.peer.transports(1, max_payload_bytes)?.create()?)
    }

    pub(crate) fn options(&self) -> ConnectOptions {
        let options = ConnectOptions::default().with_timeout(self.peer.timeout);
        if self.wait { options.waiting_for_listener() } else { options }
    }

    /// The error for a connection that ended for `reason` before it had opened.
    pub(crate) fn failure(&self, reason: &EndReason) -> anyhow::Error {
        let help = match reason {
            // This reason already names the address.
            EndReason::Refused(why) => {
                return with_help(why, "start the listener first, or pass --wait");
            }
            EndReason::Unauthorized(why) if why.contains("plaintext") => {
                "give --plaintext to both sides or to neither"
            }
            EndReason::Unauthorized(_) => "give both sides the same FERROW_SECRET or --secret-file",
            _ => "check what listens at that address",
        };
        with_help(format!("cannot connect to {}: {reason}", self.address), help)
    }
}

/// Closes a connection within `timeout`, and drops whatever still arrives. After a signal it
/// waits only briefly. Giving up at once would tell a peer nothing if its socket were full.
pub(crate) fn close(
    transport: &mut dyn Transport,
    id: ConnectionId,
    timeout: Duration,
    interrupt: &Interrupt,
) {
    let was_interrupted = interrupt.check().is_err();
    _ = transport.set_paused(id, false);
    _ = transport.close(id, if was_interrupted { timeout.min(CLOSE_TIMEOUT) } else { timeout });
    transport.flush();
    while transport.counters(id).is_some()
        && (was_interrupted || interrupt.check().is_ok())
        && let Ok(events) = interrupt.poll_ignoring_signal(transport)
    {
        events.iter().for_each(|event| reject(transport, event, "this listener is closing"));
    }
}

/// Handles callers that a listener will not serve: logs them, and rejects a request for `why`.
#[inline]
pub(crate) fn reject(transport: &mut dyn Transport, event: &Event, why: &str) {
    match event {
        Event::Requested { connection, .. } => {
            if let Some(caller) = transport.peer_info(*connection) {
                output::note(format_args!("turned away {}: {why}", caller.address));
            }
            _ = transport.reject(*connection, why);
        }
        Event::TurnedAway { from, reason } => {
            output::note(format_args!("turned away {from}: {reason}"));
        }
        _ => {}
    }
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    match duration::parse(text)? {
        timeout if timeout < Duration::from_millis(100) => Err("the least is 100ms".into()),
        timeout => Ok(timeout),
    }
}
