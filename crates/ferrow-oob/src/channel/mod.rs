//! A process's side of the channel.

mod builder;
mod client;
mod fail_fast;
mod network;
mod streams;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use ferrow_core::{Address, Bytes, Secret, Transport};
use ferrow_runtime::driver::{Driver, Locked};

pub use self::builder::ChannelBuilder;
use self::client::Client;
use self::fail_fast::FailFast;
use crate::protocol::{
    self, Control, Error, JobId, JobInfo, PeerState, Session, out_of_range, values,
    values::PAIR_OVERHEAD_BYTES,
};

/// How long a process that leaves waits for its daemon to acknowledge that.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// A process's handle to its daemon. Clones share it, on any thread, and it stays usable whoever
/// owns the transport that came with it.
#[derive(Clone)]
pub struct Channel(Arc<Inner>);

struct Inner {
    /// Polled by whoever waits: the transport's owner, or any caller of the channel.
    driver: Arc<Driver<Client>>,
    has_failed: Arc<AtomicBool>,
    info: JobInfo,
    session: Session,
    rank: OnceLock<u32>,
    timeout: Duration,
}

impl Channel {
    /// Starts from an application that a daemon started.
    pub fn builder() -> ChannelBuilder {
        ChannelBuilder::default()
    }

    /// The job.
    pub fn job(&self) -> &JobId {
        &self.0.info.job
    }

    /// The first rank that this process claimed.
    pub fn rank(&self) -> Option<u32> {
        self.0.rank.get().copied()
    }

    /// How many ranks the job has, on all its daemons.
    pub fn size(&self) -> u32 {
        self.0.info.size
    }

    /// `oob://JOB:RANK`.
    ///
    /// # Errors
    /// [`Error::Invalid`] when the job has no such rank.
    pub fn address_of(&self, rank: u32) -> Result<Address, Error> {
        if rank >= self.size() {
            return Err(Error::Invalid(out_of_range(rank, self.size())));
        }
        self.job().address(rank)
    }

    /// The ranks of this process's own daemon, which are on the same machine.
    pub fn local_ranks(&self) -> Range<u32> {
        self.0.info.local.clone()
    }

    /// What the job's processes prove to each other on other transports.
    pub fn secret(&self) -> &Secret {
        &self.0.info.secret
    }

    /// The daemon's session.
    pub fn session(&self) -> &Session {
        &self.0.session
    }

    /// Publishes `value` under `key`. Every rank can [`get`](Self::get) it after the next fence.
    ///
    /// # Errors
    /// [`Error::Invalid`] past what a rank may put between two fences: 1 MiB, or in a job of over
    /// 1,024 ranks its share of 1 GiB.
    pub fn put(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        let entry = &mut self.lock()?.fences.entry;
        let bytes = entry.len() + PAIR_OVERHEAD_BYTES + key.len() + value.len();
        let limit = protocol::entry_limit_bytes(self.size());
        if bytes > limit {
            return Err(Error::Invalid(format!(
                "cannot put {key:?}: that makes {bytes} bytes since the last fence, and the limit \
                 is {limit}; send large values as messages"
            )));
        }
        values::append_pair(entry, key, value);
        Ok(())
    }

    /// What `rank` last put under `key` before a fence that has completed. It asks nobody.
    pub fn get(&self, rank: u32, key: &str) -> Option<Bytes> {
        self.lock().ok()?.fences.values.get(rank, key)
    }

    /// Waits until every rank has entered the fence, and brings here all that they put.
    ///
    /// # Errors
    /// [`Error::CommunicationFailed`] or [`Error::FenceAbandoned`] when a rank never will enter.
    /// Every later fence fails too.
    pub fn fence(&self) -> Result<(), Error> {
        self.fence_timeout(Duration::MAX)
    }

    /// [`fence`](Self::fence), or [`Error::TimedOut`]. The rank then stays in the fence, and the
    /// next call waits for the same one.
    pub fn fence_timeout(&self, timeout: Duration) -> Result<(), Error> {
        let no_rank = || Error::Invalid("only a process with a rank can enter a fence".into());
        let rank = self.rank().ok_or_else(no_rank)?;
        let awaited = {
            let client = &mut *self.lock()?;
            if client.fences.entered == client.fences.returned {
                client.fences.entered += 1;
                let entry = mem::take(&mut client.fences.entry);
                client.send(Control::Enter { rank }.with_payload(0, entry));
            }
            client.fences.entered
        };
        self.wait(timeout, |Client { fences, .. }| {
            if fences.released >= awaited {
                fences.returned = fences.returned.max(awaited);
                return Some(Ok(()));
            }
            Some(Err(match fences.broken.clone()? {
                (rank, PeerState::Failed, how) => Error::CommunicationFailed { rank, how },
                (rank, state, _) => Error::FenceAbandoned { rank, state },
            }))
        })?
    }

    /// The time for a ping to reach `rank` and come back. A rank answers while its transport is
    /// polled, or while it waits in a call on its channel.
    ///
    /// # Errors
    /// [`Error::Unreachable`], [`Error::TimedOut`].
    pub fn ping(&self, rank: u32, timeout: Duration) -> Result<Duration, Error> {
        let started = Instant::now();
        match self.request(&Control::Open { to: rank, from: None, probe: true }, timeout)? {
            (Control::Close { reason }, _) => Err(Error::Unreachable(reason)),
            _ => Ok(started.elapsed()),
        }
    }

    /// The time for a ping to reach the daemon and come back.
    ///
    /// # Errors
    /// [`Error::LifelineLost`], [`Error::TimedOut`].
    pub fn ping_daemon(&self, timeout: Duration) -> Result<Duration, Error> {
        let started = Instant::now();
        self.request(&Control::Ping, timeout).map(|_| started.elapsed())
    }

    /// Asks the daemon for the state of each rank.
    ///
    /// # Errors
    /// [`Error::LifelineLost`], [`Error::TimedOut`].
    pub fn peers(&self) -> Result<Vec<PeerState>, Error> {
        let (_, states) = self.request(&Control::List, self.0.timeout)?;
        protocol::decode_states(&states)
            .ok_or_else(|| Error::Invalid("the daemon lists a state that is not known here".into()))
    }

    /// Waits up to `timeout` for a failure, and returns the first that there has been:
    /// [`Error::CommunicationFailed`] or [`Error::LifelineLost`].
    pub fn failure(&self, timeout: Duration) -> Option<Error> {
        self.wait(timeout, |client| client.failure()).ok()
    }

    /// Tells the daemon that this process is about to close its connections to other ranks. If
    /// they then fail for lack of it, a launcher knows who went first.
    ///
    /// # Errors
    /// [`Error::LifelineLost`], [`Error::TimedOut`].
    pub fn announce_leaving(&self) -> Result<(), Error> {
        self.request(&Control::Leaving, LEAVE_TIMEOUT).map(drop)
    }

    /// Makes `transport` fail when the job does. At the first [failure](Self::failure) all its
    /// connections end, with that as the reason, so that nobody stays blocked on a faster path.
    ///
    /// Failures are reported when this channel's own transport is polled, so `transport` has to contain it,
    /// as a router does.
    pub fn fail_fast(&self, transport: Box<dyn Transport>) -> Box<dyn Transport> {
        Box::new(FailFast::new(self.clone(), transport))
    }

    fn lock(&self) -> Result<Locked<'_, Client>, ferrow_core::Error> {
        self.0.driver.lock()
    }

    fn survives(&self) -> bool {
        self.lock().is_ok_and(|client| client.survives)
    }

    fn has_failed(&self) -> bool {
        self.0.has_failed.load(Relaxed)
    }

    /// Waits until `attempt` has a result, or the daemon has gone.
    fn wait<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Client) -> Option<T>,
    ) -> Result<T, Error> {
        self.0.driver.block(None, timeout, |client| {
            attempt(client).map(Ok).or_else(|| client.check().err().map(Err))
        })
    }

    /// Sends a request or a probe, and waits for the answer and its payload.
    fn request(&self, control: &Control, timeout: Duration) -> Result<(Control, Bytes), Error> {
        let number = {
            let client = &mut *self.lock()?;
            let number = client.next_number();
            client.answers.insert(number, None);
            client.send(control.message(number));
            number
        };
        let answer = self.wait(timeout, |client| client.answers.get_mut(&number)?.take());
        let client = &mut *self.lock()?;
        client.answers.remove(&number);
        if matches!(control, Control::Open { .. }) {
            client.close_stream(number, "");
        }
        answer
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.driver.stop();
        // A panic is a failure, and the daemon takes a socket that just closes for one.
        if !thread::panicking() {
            _ = self.driver.block(None, LEAVE_TIMEOUT, |client| {
                client.leave(LEAVE_TIMEOUT);
                client.end.is_some().then_some(Ok::<_, Error>(()))
            });
        }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Channel");
        fields.field("job", self.job()).field("rank", &self.rank()).finish_non_exhaustive()
    }
}
