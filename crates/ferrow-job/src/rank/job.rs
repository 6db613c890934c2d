//! A rank's handle to its job.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrow_core::{Bytes, ConnectOptions, Error, Message, Outgoing};
use ferrow_oob::{Channel, ChannelBuilder, PeerState};
use ferrow_runtime::{Connection, Endpoint, Path, Paths, Router};
use parking_lot::Mutex;

use super::bootstrap::Bootstrap;
use super::pmi::Pmi;
use super::routes;

/// How long a rank has to answer a dial, on all routes together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(90);

/// This process's handle to a job that `ferrow run`, `mpiexec` or `srun` started. Peers are named by rank.
///
/// ```no_run
/// let job = ferrow_job::Job::join()?;
/// job.send((job.rank() + 1) % job.size(), "hello")?;
/// let (from, message) = job.recv()?;
/// println!("{:?} from rank {from}", message.payload());
/// job.barrier()?;
/// # Ok::<(), ferrow_job::JobError>(())
/// ```
///
/// Each rank is reached by the best route that works: shared memory, TCP, or through the daemons.
/// When a rank or the daemon dies, every call that waits fails with an error that names it. Under
/// `ferrow run --restart`, a rank's death ends only the connections to it.
///
/// Clones share it, on any thread. Dropping the last, and its connections, delivers what is queued
/// and leaves the job. To the other ranks, a process that ends without that has died.
#[derive(Clone, Debug)]
pub struct Job(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    endpoint: Endpoint,
    peers: Mutex<BTreeMap<u32, Connection>>,
    paths: Paths,
    channel: Channel,
    rank: u32,
    /// Last, so that the rank has left before its daemon stops.
    _bootstrap: Option<Bootstrap>,
}

/// Why a call on a [`Job`] failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// The daemon's answer, or news that a rank or the daemon has died.
    #[error(transparent)]
    Channel(#[from] ferrow_oob::Error),
    /// The connection to one rank has ended, or never opened.
    #[error("cannot talk to rank {rank}: {cause}")]
    #[non_exhaustive]
    Peer {
        /// The rank.
        rank: u32,
        /// Why.
        cause: Error,
    },
    /// A call that is about no one rank failed, or timed out.
    #[error(transparent)]
    Endpoint(#[from] Error),
}

/// The same as `Display`, so that a `main` that returns the error prints a sentence.
impl std::fmt::Debug for JobError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Job {
    /// Joins the job that this process was started in, and waits until all ranks have.
    ///
    /// # Errors
    /// When no launcher started this process, or a rank ends without joining.
    pub fn join() -> Result<Self, JobError> {
        Self::join_with(&Channel::builder())
    }

    /// [`join`](Self::join), on a channel with other settings.
    pub fn join_with(builder: &ChannelBuilder) -> Result<Self, JobError> {
        let mut bootstrap = None;
        let (channel, relayed) = match builder.open() {
            Err(unavailable @ ferrow_oob::Error::NotAvailable(_)) => {
                let pmi = Pmi::from_environment()?.ok_or(unavailable)?;
                let started = bootstrap.insert(Bootstrap::start(pmi)?);
                let opened =
                    builder.clone().session(started.session.clone()).rank(started.rank).open()?;
                started.await_ranks().map(|()| opened)?
            }
            opened => opened?,
        };
        let no_rank = || ferrow_oob::Error::Invalid("joining a job takes a rank".into());
        let rank = channel.rank().ok_or_else(no_rank)?;
        let routes = routes::publish(&channel, rank, bootstrap.as_ref(), relayed)?;
        channel.fence()?;

        let router = Router::new(routes)?.named(channel.job().address(rank)?);
        let paths = router.paths();
        let endpoint = Endpoint::new(channel.fail_fast(Box::new(router)))?;
        endpoint.accept_all()?;
        bootstrap.iter_mut().for_each(|bootstrap| bootstrap.has_joined = true);
        let peers = Mutex::default();
        Ok(Self(Arc::new(Inner { endpoint, peers, paths, channel, rank, _bootstrap: bootstrap })))
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.0.channel.size()
    }

    /// The one connection to `rank`, which may be this one. It is made on first use, from either
    /// side, and has the timed, async and zero-copy calls.
    ///
    /// # Errors
    /// When the rank is out of range, or has gone and left no message here.
    pub fn peer(&self, rank: u32) -> Result<Connection, JobError> {
        let cached = self.0.peers.lock().get(&rank).cloned();
        if let Some(connection) = cached {
            // Report the break once, before a new connection hides it.
            return match connection.counters() {
                Err(cause) if self.forget_if_broken(rank, &connection, &cause) => {
                    Err(self.root_cause(Some(rank))(cause))
                }
                _ => Ok(connection),
            };
        }
        let address = self.0.channel.address_of(rank)?;
        let known = || self.0.endpoint.known_peer(&address);
        let options = ConnectOptions::default().with_timeout(CONNECT_TIMEOUT);
        // The rank may send and leave before this dial reaches it.
        let dial =
            || self.0.endpoint.peer(&address, &options).or_else(|error| known().ok_or(error));
        let connection = known().map_or_else(dial, Ok).map_err(self.root_cause(Some(rank)))?;
        Ok(self.0.peers.lock().entry(rank).or_insert(connection).clone())
    }

    /// Queues `message` for `rank`, as [`Connection::send`] does.
    pub fn send<'a>(&self, rank: u32, message: impl Into<Outgoing<'a>>) -> Result<(), JobError> {
        self.with_peer(rank, |connection| connection.send(message))
    }

    /// [`send`](Self::send), or [`TimedOut`](Error::TimedOut). The time to connect is not counted.
    pub fn send_timeout<'a>(
        &self,
        rank: u32,
        message: impl Into<Outgoing<'a>>,
        timeout: Duration,
    ) -> Result<(), JobError> {
        self.with_peer(rank, |connection| connection.send_timeout(message, timeout))
    }

    /// Waits for the next message from `rank`.
    pub fn recv_from(&self, rank: u32) -> Result<Message, JobError> {
        self.with_peer(rank, Connection::recv)
    }

    /// Waits for a message from any rank, and says which.
    pub fn recv(&self) -> Result<(u32, Message), JobError> {
        self.recv_timeout(Duration::MAX)
    }

    /// [`recv`](Self::recv), or [`TimedOut`](Error::TimedOut).
    pub fn recv_timeout(&self, timeout: Duration) -> Result<(u32, Message), JobError> {
        loop {
            let (from, message) =
                self.0.endpoint.recv_timeout(timeout).map_err(self.root_cause(None))?;
            if let Some(rank) = self.rank_of(&from) {
                return Ok((rank, message));
            }
        }
    }

    /// [`recv`](Self::recv), as a future. It is cancel-safe.
    pub async fn recv_async(&self) -> Result<(u32, Message), JobError> {
        loop {
            let (from, message) =
                self.0.endpoint.recv_async().await.map_err(self.root_cause(None))?;
            if let Some(rank) = self.rank_of(&from) {
                return Ok((rank, message));
            }
        }
    }

    /// The rank at the other end of `connection`. The user's other programs can dial this process's
    /// sockets, but they are not ranks.
    pub fn rank_of(&self, connection: &Connection) -> Option<u32> {
        self.0.channel.job().rank_at(&connection.peer_info().ok()?.address)
    }

    /// The endpoint of the job's connections, to [register](Endpoint::register) regions, to
    /// [serve calls](Endpoint::recv_call), and to [hear](Endpoint::incoming) of connections that end.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// Waits until every rank has called this, as [`Channel::fence`] does.
    pub fn barrier(&self) -> Result<(), JobError> {
        Ok(self.0.channel.fence()?)
    }

    /// Publishes `value`, for all ranks to [`get`](Self::get) after the next barrier. Keys that
    /// start with `ferrow.` are the job's own.
    pub fn put(&self, key: &str, value: impl AsRef<[u8]>) -> Result<(), JobError> {
        Ok(self.0.channel.put(key, value.as_ref())?)
    }

    /// What `rank` last put under `key` before a barrier.
    pub fn get(&self, rank: u32, key: &str) -> Option<Bytes> {
        self.0.channel.get(rank, key)
    }

    /// The ranks that have died and are not being restarted. Only a job under `ferrow run --restart`
    /// goes on with any.
    pub fn lost_ranks(&self) -> Result<Vec<u32>, JobError> {
        let states = (0..).zip(self.0.channel.peers()?);
        Ok(states
            .filter_map(|(rank, state)| (state == PeerState::Failed).then_some(rank))
            .collect())
    }

    /// The route to `rank` and why it was taken, once there has been a connection.
    pub fn path(&self, rank: u32) -> Option<Path> {
        self.0.paths.of(&self.0.channel.address_of(rank).ok()?)
    }

    /// The channel to the daemon, for pings, the ranks' states and news of failures.
    pub fn channel(&self) -> &Channel {
        &self.0.channel
    }

    fn with_peer<T>(
        &self,
        rank: u32,
        call: impl FnOnce(&Connection) -> Result<T, Error>,
    ) -> Result<T, JobError> {
        let connection = self.peer(rank)?;
        call(&connection)
            .inspect_err(|cause| _ = self.forget_if_broken(rank, &connection, cause))
            .map_err(self.root_cause(Some(rank)))
    }

    /// Forgets a broken connection that has no unread messages, so that the next call dials again.
    fn forget_if_broken(&self, rank: u32, connection: &Connection, cause: &Error) -> bool {
        let is_broken = matches!(cause, Error::Ended { .. }) && !cause.is_closed();
        let address = self.0.channel.address_of(rank).ok();
        let known = || self.0.endpoint.known_peer(address.as_ref()?);
        let has_unread = || known().is_some_and(|known| known.id() == connection.id());
        let forgets = is_broken && !has_unread();
        if forgets {
            self.0.peers.lock().retain(|_, cached| cached.id() != connection.id());
        }
        forgets
    }

    /// The job's failure if there is one, since other errors then only follow from it.
    fn root_cause(&self, rank: Option<u32>) -> impl FnOnce(Error) -> JobError {
        move |cause| match (self.0.channel.failure(Duration::ZERO), rank) {
            (Some(failure), _) => failure.into(),
            (None, Some(_)) if matches!(cause, Error::TimedOut) => cause.into(),
            (None, Some(rank)) => JobError::Peer { rank, cause },
            (None, None) => cause.into(),
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // With no connection, nobody can see this rank go before the daemon does.
        if !self.paths.all().is_empty() {
            _ = self.channel.announce_leaving();
        }
    }
}
