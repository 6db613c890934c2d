//! The daemon's process. It starts the ranks, and its threads report to the supervisor.
//!
//! ```text
//! daemon   serves the channel ──────────────┐
//! output   one for each standard file ──────┤
//! launcher reads the launcher's socket ─────┼── main: the supervisor
//! signals  SIGCHLD, and any sent here ──────┘
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use ferrow_oob::{Daemon, DaemonBuilder, JobId, Session};
use ferrow_os::Notifier;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, SIGCHLD};
use signal_hook::iterator::Signals;

use super::Launcher;
use super::error::{LaunchError, Result};
use super::forwarder::Forwarder;
use super::ranks::{self, Ranks};
use super::signals::{Forwarded, STOP_SIGNALS, SignalSocket, forwarded_signals};
use super::supervisor::{Event, Supervisor};

impl Launcher {
    /// Runs the daemon of `job` in the process that [`run`](Self::run) started. Returns the job's
    /// exit status when there is nothing to tell the user.
    ///
    /// # Errors
    /// When the job cannot start, or a rank's failure ends it.
    pub fn run_daemon(&self, job: &JobId) -> Result<u8> {
        let (socket, input) = SignalSocket::inherit()?;
        set_child_subreaper(true).map_err(LaunchError::cannot("adopt the job's orphans"))?;
        let caught = forwarded_signals().into_iter().chain([SIGCHLD]).map(|signal| signal as i32);
        let mut signals = Signals::new(caught).map_err(LaunchError::cannot("watch for signals"))?;
        SigSet::empty().thread_set_mask().map_err(io::Error::from)?;
        ranks::raise_file_limit(self)?;
        let session = Session::new(&self.directory, job);
        let daemon = self
            .restarts
            .into_iter()
            .fold(Daemon::builder(job.clone(), self.ranks), DaemonBuilder::surviving);
        let daemon = daemon.bind(&session).map_err(LaunchError::new)?;
        let (finish, mut forwarders) = (Arc::new(Notifier::new()?), Forwarder::standard()?);

        let ((sender, events), ending) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
        let socket = socket.map(Event::Forwarded).chain([Event::LauncherGone]);
        spawn("launcher", &sender, relay(socket, ending.clone()))?;
        let signals =
            std::iter::from_fn(move || signals.forever().next()).flat_map(Signal::try_from);
        spawn("signals", &sender, relay(signals.map(Event::Signal), ending.clone()))?;

        // The ranks wait for the daemon meanwhile, which then answers many of them at a time.
        let mut ranks = Ranks::default();
        let started = ranks.start(self, &daemon, input, &mut forwarders, &ending);

        let threads = 1 + forwarders.len();
        let mut supervisor = Supervisor::new(events, daemon.handle(), ranks, self.grace, threads);
        if let Err(error) = started {
            supervisor.fail(error);
        }
        spawn("daemon", &sender, |report| {
            let result = daemon.run(|event| report(Event::Daemon(event)));
            report(Event::Done(result.map_err(LaunchError::new)));
        })?;
        for forwarder in forwarders {
            let (name, tagged, finish) = (forwarder.name, self.tag_output, finish.clone());
            spawn("output", &sender, move |report| {
                report(Event::Done(match forwarder.run(tagged, &finish) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                    result => result.map_err(LaunchError::cannot(&format!("write to {name}"))),
                }));
            })?;
        }

        supervisor.wait_for_processes();
        finish.notify();
        let drained = supervisor.wait_for_threads();
        session.remove();
        supervisor.outcome(drained)
    }
}

/// Sends `events` to the supervisor, and sets `ending` at the first that ends the job.
fn relay(
    events: impl Iterator<Item = Event>,
    ending: Arc<AtomicBool>,
) -> impl FnOnce(&dyn Fn(Event)) {
    move |report| {
        for event in events {
            let ends = match event {
                Event::Forwarded(Forwarded { signal, .. }) | Event::Signal(signal) => {
                    STOP_SIGNALS.contains(&signal)
                }
                _ => true,
            };
            report(event);
            ending.fetch_or(ends, Ordering::Relaxed);
        }
    }
}

fn spawn(
    name: &str,
    sender: &Sender<Event>,
    body: impl FnOnce(&dyn Fn(Event)) + Send + 'static,
) -> Result<()> {
    let sender = sender.clone();
    let thread = thread::Builder::new().name(name.into());
    thread
        .spawn(move || body(&|event| _ = sender.send(event)))
        .map_err(LaunchError::cannot("start a thread"))?;
    Ok(())
}
