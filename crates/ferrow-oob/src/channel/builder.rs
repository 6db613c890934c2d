//! Whether this process has a channel, and opening it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, path, thread};

use ferrow_core::{EndReason, Transport};
use ferrow_runtime::driver::Driver;
use ferrow_wire::{Settings, StreamTransport};

use super::client::{Client, End};
use super::network::RelayNetwork;
use super::{Channel, Inner};
use crate::protocol::{
    DIRECTORY_VARIABLE, Error, Hello, RANK_VARIABLE, Role, STREAM_WINDOW_BYTES, Session,
    random_bytes,
};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Configures a [`Channel`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ChannelBuilder {
    role: Role,
    session: Option<Session>,
    rank: Option<u32>,
    retries: u32,
    timeout: Duration,
    settings: Settings,
}

impl Default for ChannelBuilder {
    fn default() -> Self {
        Self {
            role: Role::Application,
            session: None,
            rank: None,
            retries: 2,
            timeout: Duration::from_secs(60),
            settings: Settings::default(),
        }
    }
}

impl ChannelBuilder {
    /// What this process is: an application by default.
    pub fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Where the daemon is. By default `FERROW_JOB_DIR` says, and `FERROW_RANK` gives the rank.
    pub fn session(self, session: Session) -> Self {
        Self { session: Some(session), ..self }
    }

    /// The rank to claim. A transport also claims each rank at whose address it listens.
    pub fn rank(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// How often to try again, 100 ms apart, while no daemon listens: twice by default.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// How long the daemon has to answer a connect, a claim or a listing: a minute by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The transport's limits and timeouts. Its receive window is always 256 KiB.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Connects to the daemon. Returns the channel, and a transport that serves `oob://JOB:RANK`.
    /// The process leaves the job, in order, once both are dropped.
    ///
    /// # Errors
    /// [`Error::NotAvailable`] for a tool, and for a process that no daemon started.
    /// [`Error::CannotJoin`] when there should be a daemon, and it is missing or says no.
    pub fn open(&self) -> Result<(Channel, Box<dyn Transport>), Error> {
        let (session, rank) = self.session_and_rank()?;
        let hello = match (self.role, rank) {
            (Role::Daemon, None) => Hello::Daemon,
            (Role::Daemon, Some(_)) => return Err(Error::Invalid("a daemon has no rank".into())),
            _ => Hello::Application { rank },
        };
        let channel = self.connect(session, rank, &hello)?;
        let settings = self.settings.clone().receive_window_bytes(STREAM_WINDOW_BYTES);
        let network = RelayNetwork::new(channel.clone())?;
        Ok((channel, Box::new(StreamTransport::new(network, settings, None, random_bytes()?)?)))
    }

    fn session_and_rank(&self) -> Result<(Session, Option<u32>), Error> {
        if self.role == Role::Tool {
            return Err(Error::NotAvailable("it serves a job's own processes, not tools".into()));
        }
        if let Some(session) = &self.session {
            return Ok((session.clone(), self.rank));
        }
        let Some(directory) = env::var_os(DIRECTORY_VARIABLE).filter(|it| !it.is_empty()) else {
            let why = "no daemon started this process; start it with `ferrow run -n N -- COMMAND`";
            return Err(Error::NotAvailable(why.into()));
        };
        let directory = path::absolute(directory)
            .map_err(|cause| Error::CannotJoin(format!("{DIRECTORY_VARIABLE}: {cause}")))?;
        let rank = match (self.role, self.rank) {
            (Role::Application, None) => Some(rank_from_environment()?),
            (_, rank) => rank,
        };
        Ok((Session::at(directory), rank))
    }

    fn connect(
        &self,
        session: Session,
        rank: Option<u32>,
        hello: &Hello,
    ) -> Result<Channel, Error> {
        let mut retries = self.retries;
        loop {
            let client = Client::dial(&session, hello, self.timeout)?;
            let has_failed = client.has_failed.clone();
            let driver = Driver::new(client, Duration::ZERO)?;
            let answer = driver.block(None, Duration::MAX, |client| {
                client.info.take().map(Ok).or(client.end.clone().map(Err)).map(Ok::<_, Error>)
            })?;
            let problem = match answer {
                Ok(info) => {
                    let rank = rank.map_or_else(OnceLock::new, OnceLock::from);
                    let timeout = self.timeout;
                    let inner = Inner { driver, has_failed, info, session, rank, timeout };
                    return Ok(Channel(Arc::new(inner)));
                }
                Err(End::Lost(EndReason::Refused(_))) if retries > 0 => {
                    retries -= 1;
                    thread::sleep(RETRY_PAUSE);
                    continue;
                }
                Err(End::Lost(EndReason::Rejected(reason))) => reason,
                Err(End::Lost(reason)) => format!("its daemon cannot be reached: {reason}"),
                Err(End::ShutDown) => Error::ShutDown.to_string(),
            };
            return Err(Error::CannotJoin(problem));
        }
    }
}

fn rank_from_environment() -> Result<u32, Error> {
    let text = env::var_os(RANK_VARIABLE).unwrap_or_default();
    let rank = text.to_str().and_then(|text| text.trim().parse().ok());
    rank.ok_or_else(|| Error::CannotJoin(format!("{RANK_VARIABLE} is {text:?}, not a rank")))
}
