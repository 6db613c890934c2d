//! One address of a pool: whether its server is away, and when to look for it again.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferrow_core::EndReason;
use parking_lot::Mutex;

use crate::Error;
use crate::client::link::Link;
use crate::client::per_process::PerProcess;

/// How often a member that is away is dialled, while the client is in use.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A member that falls silent again and again is left alone for twice as long each time, up to this.
const LONGEST_REST: Duration = Duration::from_secs(120);
/// A dial that failed within this time is worth waiting for again.
const QUICK: Duration = Duration::from_millis(250);

pub(super) struct Member {
    pub(super) link: Arc<Link>,
    /// The local socket need not be. It counts only as another way to a listed member.
    pub(super) is_listed: bool,
    absence: PerProcess<Mutex<Absence>>,
}

#[derive(Default)]
struct Absence {
    reason: Option<EndReason>,
    last_try: Option<Instant>,
    /// When it last fell silent, and how long it is left alone from then on.
    rest: Option<(Instant, Duration)>,
    is_sought: bool,
    fails_quickly: bool,
}

impl Member {
    pub(super) fn new(link: Arc<Link>, is_listed: bool) -> Arc<Self> {
        Arc::new(Self { link, is_listed, absence: PerProcess::default() })
    }

    /// Connects now, and waits for the outcome.
    pub(super) fn dial(&self) -> Result<(), Error> {
        let start = Instant::now();
        let dialled = self.link.line().map(drop);
        dialled.inspect_err(|error| self.give_up(error, start.elapsed() < QUICK))
    }

    /// Dials in the background if that is due, so that no call waits for a lost member twice.
    pub(super) fn seek(self: &Arc<Self>) {
        let mut absence = self.absence.get().lock();
        let rests = absence.rest.is_some_and(|(since, rest)| since.elapsed() < rest);
        if rests
            || absence.is_sought
            || absence.last_try.is_some_and(|it| it.elapsed() < RETRY_INTERVAL)
        {
            return;
        }
        let member = self.clone();
        let dial = move || {
            if member.dial().is_ok() {
                tracing::info!(member = %member.link.address, "a member of the pool is back");
            }
            member.absence.get().lock().is_sought = false;
        };
        absence.is_sought = thread::Builder::new().name("ferrow-seek".into()).spawn(dial).is_ok();
        absence.last_try = Some(Instant::now());
    }

    /// Whether it is away, and asking again costs next to nothing.
    pub(super) fn is_worth_dialling(&self) -> bool {
        self.link.identity().is_none() && self.absence.get().lock().fails_quickly
    }

    /// A call has found it gone.
    pub(super) fn lose(&self, error: &Error, is_silent: bool) {
        if is_silent {
            let rest = &mut self.absence.get().lock().rest;
            let recent = rest.filter(|(since, _)| since.elapsed() < 2 * LONGEST_REST);
            let longer = recent.map_or(RETRY_INTERVAL, |(_, rest)| LONGEST_REST.min(2 * rest));
            *rest = Some((Instant::now(), longer));
        }
        self.give_up(error, !is_silent);
    }

    fn give_up(&self, error: &Error, fails_quickly: bool) {
        self.link.hang_up();
        let reason = match error {
            Error::Connect { reason, .. } | Error::Disconnected { reason, .. } => reason.clone(),
            Error::TimedOut { .. } => EndReason::PeerLost("it stopped answering".into()),
            other => EndReason::Protocol(other.to_string()),
        };
        let mut absence = self.absence.get().lock();
        (absence.reason, absence.last_try) = (Some(reason), Some(Instant::now()));
        absence.fails_quickly = fails_quickly;
    }

    /// Why it is away.
    pub(super) fn error(&self) -> Error {
        let reason = self.absence.get().lock().reason.clone();
        let reason =
            reason.unwrap_or_else(|| EndReason::PeerLost("it was away at the fork".into()));
        Error::Connect { address: self.link.address.clone(), reason }
    }
}

/// Whether `error` says that a member cannot be reached, and nothing about the call that met it.
pub(super) fn is_absence(error: &Error) -> bool {
    matches!(error, Error::Connect { .. } | Error::Disconnected { .. } | Error::TimedOut { .. })
}
