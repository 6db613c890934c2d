use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ferrow_core::{Secret, Transport};
use ferrow_os::Notifier;
use ferrow_socket::SocketTransport;
use parking_lot::Mutex;

use super::connections::Connections;
use super::state::State;
use super::survival::Survival;
use super::{Daemon, DaemonHandle, Shared};
use crate::protocol::{self, Error, JobId, JobInfo, MAX_RANKS, Session};

/// Configures a [`Daemon`].
#[must_use]
pub struct DaemonBuilder {
    job: JobId,
    size: u32,
    local: Range<u32>,
    secret: Option<Secret>,
    links: Option<Box<dyn Transport>>,
    restarts: Option<u32>,
}

impl DaemonBuilder {
    pub(super) fn new(job: JobId, size: u32) -> Self {
        Self { job, size, local: 0..size, secret: None, links: None, restarts: None }
    }

    /// The ranks that connect to this daemon: all of them by default.
    pub fn serving(self, ranks: Range<u32>) -> Self {
        Self { local: ranks, ..self }
    }

    /// The secret that the ranks are handed: a random one by default. Give every daemon of a job
    /// the same.
    pub fn secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self }
    }

    /// The transport for [links](DaemonHandle::link) to the job's other daemons. If it listens,
    /// they can link to this one. Whoever it admits is trusted as a daemon.
    pub fn links(self, transport: Box<dyn Transport>) -> Self {
        Self { links: Some(transport), ..self }
    }

    /// Lets the job go on when a rank dies. Each rank will be [restarted](DaemonHandle::restart)
    /// after its first `restarts` failures, and fences wait for it until those are used up.
    pub fn surviving(self, restarts: u32) -> Self {
        Self { restarts: Some(restarts), ..self }
    }

    /// Makes the session's directory, and listens there. Processes may connect from now on, and
    /// are answered once the daemon [runs](Daemon::run).
    ///
    /// # Errors
    /// [`Error::Invalid`] for the ranks, [`Error::NotAvailable`] when the directory cannot be made
    /// or others can write to it, and [`Error::Transport`] when a daemon is running there.
    pub fn bind(self, session: &Session) -> Result<Daemon, Error> {
        let Self { job, size, local, secret, links, restarts } = self;
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::Invalid(format!("a job has 1 to {MAX_RANKS} ranks, not {size}")));
        }
        if local.is_empty() || local.end > size {
            return Err(Error::Invalid(format!(
                "a job of {size} does not have the ranks {local:?}"
            )));
        }
        if restarts.is_some() && local != (0..size) {
            return Err(Error::Invalid("only a job with one daemon can outlive a rank".into()));
        }
        let secret = match secret {
            Some(secret) => secret,
            None => Secret::random()?,
        };
        let notifier = Notifier::new().map_err(|cause| Error::io("make a daemon", cause))?;
        let mut sockets =
            SocketTransport::builder().settings(protocol::socket_settings()).build()?;
        let made_directory = session.create()?;
        sockets.listen(&session.daemon_address()).inspect_err(|_| {
            if made_directory {
                _ = std::fs::remove_dir(session.path());
            }
        })?;
        let mut state = State::new(
            JobInfo { job, size, local, secret },
            Connections::new(Box::new(sockets), links),
        );
        state.survival = restarts.map(|restarts| Survival::new(size, restarts));
        let shared = Shared { state: Mutex::new(state), notifier, session: session.clone() };
        Ok(Daemon { handle: DaemonHandle(Arc::new(shared)), made_directory })
    }
}

impl fmt::Debug for DaemonBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DaemonBuilder")
            .field("job", &self.job)
            .field("ranks", &self.local)
            .finish_non_exhaustive()
    }
}
