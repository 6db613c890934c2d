//! One address of a pool: whether its server is down, and when to dial it again.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferrow_core::EndReason;
use parking_lot::Mutex;

use crate::client::connection::{ConnectionManager, PerProcess};
use crate::model::{CacheOptions, Error, Owner, Result};

/// How often a member that is down is dialled, while the client is in use.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The back-off doubles each time that a member times out again, up to this.
const MAX_BACKOFF: Duration = Duration::from_secs(120);
/// A dial that failed within this time is worth waiting for again.
const QUICK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// The user listed this member.
    Listed,
    /// The local socket, which counts only if it leads to a listed member.
    Shortcut,
    /// The only server. It is never marked down, so every call dials it if need be.
    Standalone,
}

pub(super) struct Upstream {
    pub(super) server: Arc<ConnectionManager>,
    pub(super) role: Role,
    health: PerProcess<Mutex<Health>>,
}

#[derive(Default)]
struct Health {
    /// Why it was last marked down.
    reason: Option<EndReason>,
    last_dial: Option<Instant>,
    /// When it last timed out, and for how long from then it is not dialled.
    backoff: Option<(Instant, Duration)>,
    is_dialing: bool,
    fails_quickly: bool,
}

impl Upstream {
    pub(super) fn new(server: Arc<ConnectionManager>, role: Role) -> Arc<Self> {
        Arc::new(Self { server, role, health: PerProcess::default() })
    }

    pub(super) fn is_listed(&self) -> bool {
        self.role != Role::Shortcut
    }

    /// The server's identity, unless it is down. Any will do for the only server.
    pub(super) fn identity(&self) -> Option<u64> {
        if self.role == Role::Standalone { Some(0) } else { self.server.identity() }
    }

    /// Its weight in a cache that is created now, with these options.
    pub(super) fn weight(&self, options: CacheOptions) -> u32 {
        Owner::weight_of(self.server.budget_bytes().min(options.memory_limit.unwrap_or(u64::MAX)))
    }

    /// Connects now, and waits for the outcome.
    pub(super) fn dial(&self) -> Result<()> {
        let start = Instant::now();
        let dialled = self.server.connect().map(drop);
        dialled.inspect_err(|error| self.mark_down(error, start.elapsed() < QUICK))
    }

    /// Dials on another thread if that is due, so that no call waits for a lost member twice.
    pub(super) fn dial_in_background(self: &Arc<Self>) {
        let mut health = self.health.get().lock();
        if health.is_dialing
            || health.backoff.is_some_and(|(since, backoff)| since.elapsed() < backoff)
            || health.last_dial.is_some_and(|it| it.elapsed() < RETRY_INTERVAL)
        {
            return;
        }
        let upstream = self.clone();
        let dial = move || {
            if upstream.dial().is_ok() {
                tracing::info!(member = %upstream.server.address, "a member of the pool is back");
            }
            upstream.health.get().lock().is_dialing = false;
        };
        health.is_dialing = thread::Builder::new().name("ferrow-redial".into()).spawn(dial).is_ok();
        health.last_dial = Some(Instant::now());
    }

    /// Whether it is down, and dialling it again costs next to nothing.
    pub(super) fn is_quick_to_dial(&self) -> bool {
        self.identity().is_none() && self.health.get().lock().fails_quickly
    }

    /// Marks it down after a call has failed, and backs off if the call timed out.
    pub(super) fn mark_lost(&self, error: &Error) {
        let timed_out = matches!(
            error,
            Error::TimedOut { .. } | Error::Connect { reason: EndReason::TimedOut, .. }
        );
        if timed_out {
            let backoff = &mut self.health.get().lock().backoff;
            let recent = backoff.filter(|(since, _)| since.elapsed() < 2 * MAX_BACKOFF);
            let longer = recent.map_or(RETRY_INTERVAL, |(_, last)| MAX_BACKOFF.min(2 * last));
            *backoff = Some((Instant::now(), longer));
        }
        self.mark_down(error, !timed_out);
    }

    fn mark_down(&self, error: &Error, fails_quickly: bool) {
        self.server.disconnect();
        let reason = match error {
            Error::Connect { reason, .. } | Error::Disconnected { reason, .. } => reason.clone(),
            Error::TimedOut { .. } => EndReason::PeerLost("it stopped answering".into()),
            other => EndReason::Protocol(other.to_string()),
        };
        let mut health = self.health.get().lock();
        (health.reason, health.last_dial) = (Some(reason), Some(Instant::now()));
        health.fails_quickly = fails_quickly;
    }

    /// Why it is down.
    pub(super) fn error(&self) -> Error {
        let reason = self.health.get().lock().reason.clone();
        let reason = reason.unwrap_or(EndReason::PeerLost("it was away at the fork".into()));
        Error::Connect { address: self.server.address.clone(), reason }
    }
}
