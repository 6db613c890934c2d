//! The server's use of its transport: whom it admits, where it listens and how replies leave.

mod listeners;
mod outbox;
mod rma;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Duration;

use ferrow_core::{Class, PeerInfo};

pub(super) use self::listeners::Listeners;
pub(super) use self::outbox::Outbox;
pub(super) use self::rma::RmaWriter;
use crate::protocol::GREETING;

/// How long replies have to reach a client whose connection is being closed.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// Stops a [`Server`](crate::Server) from another thread.
#[derive(Clone, Debug)]
pub struct StopHandle {
    stopped: Arc<AtomicBool>,
    waker: Waker,
}

impl StopHandle {
    pub(super) fn new(waker: Waker) -> Self {
        Self { stopped: Arc::default(), waker }
    }

    /// Makes [`Server::run`](crate::Server::run) return, even if it has not started yet.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }
}

/// Why a caller may not become a client, if it may not.
pub(super) fn rejection(caller: &PeerInfo, greeting: &[u8]) -> Option<String> {
    let (ours, service) = (GREETING[0], &GREETING[2..]);
    Some(match greeting {
        _ if !caller.authenticated => {
            "a cache needs a shared secret over a network; give the same one to server and client"
                .into()
        }
        _ if caller.class != Class::ReliableOrdered => {
            "a cache needs a reliable, ordered connection".into()
        }
        _ if greeting.starts_with(GREETING) => return None,
        [low, high, rest @ ..] if rest.starts_with(service) => format!(
            "the server speaks version {ours} of the cache protocol, and the client version {}; \
             use the same release of Ferrow for both",
            u16::from_le_bytes([*low, *high])
        ),
        _ => format!("this is a cache server, and speaks version {ours} of the cache protocol"),
    })
}
