//! Being asked to stop.

use std::thread;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// Runs `stop` on another thread at the first Ctrl-C or SIGTERM. A second ends the process.
pub(crate) fn on_stop(stop: impl FnOnce(Signal) + Send + 'static) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot watch for signals")?;
    let watch = move || {
        let mut signals = signals.forever().map(Signal);
        if let Some(first) = signals.next() {
            stop(first);
        }
        signals.for_each(Signal::end_process);
    };
    thread::Builder::new().name("signals".into()).spawn(watch)?;
    Ok(())
}

pub(crate) struct Signal(i32);

impl Signal {
    /// Ends the process as this signal would have, which tells a shell to stop its script too.
    pub(crate) fn end_process(self) {
        _ = emulate_default_handler(self.0);
    }
}
