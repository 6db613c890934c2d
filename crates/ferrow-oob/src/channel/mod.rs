//! A process's side of the channel.

mod builder;
mod lifeline;
mod network;
mod shared;
mod streams;
mod watched;

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use ferrow_core::{Address, Bytes, Secret, Transport};

pub use self::builder::ChannelBuilder;
pub(crate) use self::builder::{DIRECTORY_VARIABLE, RANK_VARIABLE};
use self::lifeline::Welcome;
use self::shared::{FAREWELL, Shared};
use self::watched::Watched;
use crate::name::out_of_range;
use crate::protocol::{self, Note};
use crate::values::{self, PAIR_OVERHEAD_BYTES};
use crate::{Error, JobId, PeerState, Session};

/// A process's handle to its daemon. Clones share it, on any thread, and it stays usable whoever
/// owns the transport that came with it.
#[derive(Clone)]
pub struct Channel(Arc<Inner>);

struct Inner {
    shared: Shared,
    welcome: Welcome,
    session: Session,
    rank: OnceLock<u32>,
    timeout: Duration,
}

impl Channel {
    /// Starts from an application that a daemon started.
    pub fn builder() -> ChannelBuilder {
        ChannelBuilder::default()
    }

    fn new(
        shared: Shared,
        welcome: Welcome,
        session: Session,
        rank: Option<u32>,
        timeout: Duration,
    ) -> Self {
        let rank = rank.map_or_else(OnceLock::new, OnceLock::from);
        Self(Arc::new(Inner { shared, welcome, session, rank, timeout }))
    }

    /// The job.
    pub fn job(&self) -> &JobId {
        &self.0.welcome.job
    }

    /// The first rank that this process claimed.
    pub fn rank(&self) -> Option<u32> {
        self.0.rank.get().copied()
    }

    /// How many ranks the job has, on all its daemons.
    pub fn size(&self) -> u32 {
        self.0.welcome.size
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
    #[doc(hidden)]
    pub fn local_ranks(&self) -> Range<u32> {
        self.0.welcome.local.clone()
    }

    /// What the job's processes prove to each other on other transports.
    #[doc(hidden)]
    pub fn secret(&self) -> &Secret {
        &self.0.welcome.secret
    }

    /// The daemon's session.
    #[doc(hidden)]
    pub fn session(&self) -> &Session {
        &self.0.session
    }

    /// Publishes `value` under `key`. Every rank can [`get`](Self::get) it after the next fence.
    ///
    /// # Errors
    /// [`Error::Invalid`] past what a rank may put between two fences: 1 MiB, or in a job of over
    /// 1,024 ranks its share of 1 GiB.
    pub fn put(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        let entry = &mut self.shared().lock()?.lifeline.fences.entry;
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
        self.shared().lock().ok()?.lifeline.fences.values.get(rank, key)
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
            let lifeline = &mut self.shared().lock()?.lifeline;
            if lifeline.fences.entered == lifeline.fences.returned {
                lifeline.fences.entered += 1;
                let entry = mem::take(&mut lifeline.fences.entry);
                lifeline.send(Note::Enter { rank }.carrying(0, entry));
            }
            lifeline.fences.entered
        };
        self.shared().wait(timeout, |lifeline| {
            let fences = &mut lifeline.fences;
            if fences.released >= awaited {
                fences.returned = fences.returned.max(awaited);
                return Ok(Some(()));
            }
            match fences.broken.clone() {
                Some((rank, PeerState::Failed, how)) => {
                    Err(Error::CommunicationFailed { rank, how })
                }
                Some((rank, state, _)) => Err(Error::FenceAbandoned { rank, state }),
                None => lifeline.check().map(|()| None),
            }
        })
    }

    /// The time for a word to reach `rank` and come back. A rank answers while its transport is
    /// polled, or while it waits in a call on its channel.
    ///
    /// # Errors
    /// [`Error::Unreachable`], [`Error::TimedOut`].
    pub fn ping(&self, rank: u32, timeout: Duration) -> Result<Duration, Error> {
        let started = Instant::now();
        match self.ask(&Note::Open { to: rank, from: None, probe: true }, timeout)? {
            (Note::Close { reason }, _) => Err(Error::Unreachable(reason)),
            _ => Ok(started.elapsed()),
        }
    }

    /// The time for a word to reach the daemon and come back.
    ///
    /// # Errors
    /// [`Error::LifelineLost`], [`Error::TimedOut`].
    pub fn ping_daemon(&self, timeout: Duration) -> Result<Duration, Error> {
        let started = Instant::now();
        self.ask(&Note::Ping, timeout).map(|_| started.elapsed())
    }

    /// Asks the daemon for the state of each rank.
    ///
    /// # Errors
    /// [`Error::LifelineLost`], [`Error::TimedOut`].
    pub fn peers(&self) -> Result<Vec<PeerState>, Error> {
        let (_, states) = self.ask(&Note::List, self.0.timeout)?;
        protocol::decode_states(&states)
            .ok_or_else(|| Error::Invalid("the daemon lists a state that is not known here".into()))
    }

    /// Waits up to `timeout` for bad news, and returns the first that there has been:
    /// [`Error::CommunicationFailed`] or [`Error::LifelineLost`].
    pub fn failure(&self, timeout: Duration) -> Option<Error> {
        let news = self.shared().wait(timeout, |lifeline| match lifeline.failure() {
            None => lifeline.check().map(|()| None),
            failure => Ok(failure),
        });
        news.ok()
    }

    /// Tells the daemon that this process is about to close its connections to other ranks. If
    /// they then fail for lack of it, a launcher knows who went first.
    ///
    /// # Errors
    /// [`Error::LifelineLost`], [`Error::TimedOut`].
    #[doc(hidden)]
    pub fn announce_leaving(&self) -> Result<(), Error> {
        self.ask(&Note::Leaving, FAREWELL).map(drop)
    }

    /// Ties `transport` to the job's fate. At the first [failure](Self::failure) its connections
    /// all end, and it fails, with that as the reason. So nobody stays blocked on a faster path.
    ///
    /// News comes when this channel's own transport is polled, so `transport` has to contain it,
    /// as a router does.
    #[doc(hidden)]
    pub fn watch(&self, transport: Box<dyn Transport>) -> Box<dyn Transport> {
        Box::new(Watched::new(self.clone(), transport))
    }

    fn shared(&self) -> &Shared {
        &self.0.shared
    }

    /// Sends a request or a probe, and waits for the answer and its payload.
    fn ask(&self, note: &Note, timeout: Duration) -> Result<(Note, Bytes), Error> {
        let number = {
            let lifeline = &mut self.shared().lock()?.lifeline;
            let number = lifeline.next_number();
            lifeline.answers.insert(number, None);
            lifeline.send(note.message(number));
            number
        };
        let answer = self.shared().wait(timeout, |lifeline| {
            match lifeline.answers.get_mut(&number).and_then(Option::take) {
                None => lifeline.check().map(|()| None),
                answer => Ok(answer),
            }
        });
        let lifeline = &mut self.shared().lock()?.lifeline;
        lifeline.answers.remove(&number);
        if matches!(note, Note::Open { .. }) {
            lifeline.hang_up(number, "");
        }
        answer
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Channel");
        fields.field("job", self.job()).field("rank", &self.rank()).finish_non_exhaustive()
    }
}
