//! Ctrl-C for a command that polls: it tells its peer and removes its socket, and only then dies.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Result, bail, ensure};
use ferrow::runtime::Sleeper;
use ferrow::{Event, Transport};

use crate::signals;

/// Whether a signal has come, and the way to sleep until one does.
pub(crate) struct Interrupt {
    happened: Arc<AtomicBool>,
    pub(crate) sleeper: Sleeper,
}

impl Interrupt {
    /// Runs `command`. If a signal came, that then ends the process.
    pub(crate) fn around(command: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let interrupt = Self { happened: Arc::default(), sleeper: Sleeper::new()? };
        let (happened, waker) = (interrupt.happened.clone(), interrupt.sleeper.waker());
        let (sender, signals) = mpsc::channel();
        signals::on_stop(move |signal| {
            _ = sender.send(signal);
            happened.store(true, Ordering::Release);
            waker.wake();
        })?;
        let outcome = command(&interrupt);
        if let Ok(signal) = signals.try_recv() {
            signal.end_process();
        }
        outcome
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(!self.happened.load(Ordering::Acquire), "interrupted");
        Ok(())
    }

    /// Sleeps until `transport` has work or the sleeper is woken, and then polls.
    pub(crate) fn poll(&self, transport: &mut dyn Transport) -> Result<Vec<Event>> {
        self.check()?;
        self.poll_ignoring_signal(transport)
    }

    /// The same, even after a signal.
    pub(crate) fn poll_ignoring_signal(&self, transport: &mut dyn Transport) -> Result<Vec<Event>> {
        self.sleeper.sleep(transport.prepare_wait(), None);
        let mut events = Vec::new();
        transport.poll(&mut events);
        if let Some(Event::EndpointFailed { reason }) = events.last() {
            bail!("the transport failed: {reason}");
        }
        Ok(events)
    }
}
