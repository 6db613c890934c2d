//! The daemon's process: its ranks, and its threads. All that they see goes to the main thread.
//!
//! ```text
//! daemon   serves the channel ──────────────┐
//! output   one for each standard file ──────┤
//! orders   reads the launcher's socket ─────┼── main: the supervisor
//! signals  SIGCHLD, and any sent here ──────┘
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use anyhow::{Context, Error, Result};
use ferrow::oob::{Daemon, JobId, Session};
use ferrow_os::Bell;
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{self, SIGCHLD};
use signal_hook::iterator::Signals;

use super::Run;
use super::forward::Forwarder;
use super::orders::{ENDING, Order, Orders, passed_signals};
use super::ranks::{self, NotStarted, Ranks};
use super::supervisor::{Notice, Supervisor};

pub(super) fn run(flags: &Run, job: &JobId) -> Result<u8> {
    let (orders, input) = Orders::inherit()?;
    set_child_subreaper(true).context("cannot adopt the job's orphans")?;
    let caught = passed_signals().into_iter().chain([SIGCHLD]).map(|signal| signal as i32);
    let mut signals = Signals::new(caught).context("cannot watch for signals")?;
    SigSet::empty().thread_set_mask()?;
    ranks::make_room_for(flags.ranks)?;
    let session = Session::new(&ferrow::cache::local_directory()?, job);
    let daemon = Daemon::builder(job.clone(), flags.ranks).bind(&session)?;
    let (finish, mut forwarders) = (Arc::new(Bell::new()?), Forwarder::standard()?);

    let ((sender, notices), ending) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
    let orders = orders.map(Notice::Order).chain([Notice::LauncherGone]);
    spawn("orders", &sender, relay(orders, ending.clone()))?;
    let signals = std::iter::from_fn(move || signals.forever().next());
    spawn(
        "signals",
        &sender,
        relay(signals.flat_map(Signal::try_from).map(Notice::Signal), ending.clone()),
    )?;

    // The ranks wait for the daemon meanwhile, which then answers many of them at a time.
    let mut ranks = Ranks::default();
    let started = ranks.start(flags, &daemon, input, &mut forwarders, &ending);

    let threads = 1 + forwarders.len();
    let mut supervisor = Supervisor::new(notices, daemon.handle(), ranks, flags.grace, threads);
    if let Err(NotStarted(error, status)) = started {
        supervisor.give_up(error, status);
    }
    spawn("daemon", &sender, |tell| {
        tell(Notice::Done(daemon.run(|news| tell(Notice::News(news))).map_err(Error::new)));
    })?;
    for forwarder in forwarders {
        let (name, tagged, finish) = (forwarder.name, flags.tag_output, finish.clone());
        spawn("output", &sender, move |tell| {
            tell(Notice::Done(match forwarder.run(tagged, &finish) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                result => result.with_context(|| format!("cannot write to {name}")),
            }));
        })?;
    }

    supervisor.outlive_everyone();
    finish.ring();
    let drained = supervisor.await_threads();
    session.remove();
    Ok(supervisor.conclude(drained))
}

/// Passes on `notices`, and sets `ending` at the first that ends the job.
fn relay(
    notices: impl Iterator<Item = Notice>,
    ending: Arc<AtomicBool>,
) -> impl FnOnce(&dyn Fn(Notice)) {
    move |tell| {
        for notice in notices {
            let ends = match notice {
                Notice::Order(Order { signal, .. }) | Notice::Signal(signal) => {
                    ENDING.contains(&signal)
                }
                _ => true,
            };
            tell(notice);
            ending.fetch_or(ends, Ordering::Relaxed);
        }
    }
}

fn spawn(
    name: &str,
    sender: &Sender<Notice>,
    body: impl FnOnce(&dyn Fn(Notice)) + Send + 'static,
) -> Result<()> {
    let sender = sender.clone();
    let thread = thread::Builder::new().name(name.into());
    thread
        .spawn(move || body(&|notice| _ = sender.send(notice)))
        .context("cannot start a thread")?;
    Ok(())
}
