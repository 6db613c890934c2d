//! Jobs, ranks, roles, and the addresses that they make.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use ferrow_core::{Address, Secret};

use super::Error;

/// The most ranks in a job. A rank stands where an address has its port.
pub const MAX_RANKS: u32 = 1 << 16;

const MAX_JOB_ID_BYTES: usize = 63;
const SCHEME: &str = "oob";

/// Names a job: up to 63 letters, digits and dashes, in any case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobId(String);

impl JobId {
    /// A name that no other job has.
    ///
    /// # Errors
    /// When the system has no random bytes.
    pub fn random() -> Result<Self, Error> {
        Ok(Self(hex::encode(random_bytes::<6>()?)))
    }

    /// `oob://JOB:RANK`.
    ///
    /// # Errors
    /// [`Error::Invalid`] when no job can have that rank.
    pub fn address(&self, rank: u32) -> Result<Address, Error> {
        let text = format!("{SCHEME}://{self}:{rank}");
        text.parse().map_err(|_| Error::Invalid(out_of_range(rank, MAX_RANKS)))
    }

    /// The rank that `address` names, if it is one of this job's.
    pub fn rank_at(&self, address: &Address) -> Option<u32> {
        let (host, port) = address.host_and_port()?;
        (address.scheme() == SCHEME && host == self.0).then_some(port.into())
    }

    /// Where a stream comes from. A caller without a rank has an address that cannot be dialled.
    pub(crate) fn caller(&self, rank: Option<u32>) -> Address {
        rank.and_then(|rank| self.address(rank).ok()).unwrap_or_else(|| {
            format!("{SCHEME}://unranked.{self}:0").parse().expect("a job's name is a host name")
        })
    }
}

impl FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase();
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        if (1..=MAX_JOB_ID_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
            return Ok(Self(name));
        }
        Err(Error::Invalid(format!(
            "{text:?} cannot name a job: use 1 to {MAX_JOB_ID_BYTES} letters, digits and dashes"
        )))
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a daemon knows of its job, and tells each process that connects.
pub(crate) struct JobInfo {
    pub(crate) job: JobId,
    pub(crate) size: u32,
    /// The ranks that this daemon serves.
    pub(crate) local: Range<u32>,
    pub(crate) secret: Secret,
}

/// What a process is to its job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It does the job's work, and reaches any rank through its daemon.
    #[default]
    Application,
    /// It speaks for a daemon, and reaches only that daemon's own ranks.
    Daemon,
    /// It looks at a job from outside. The channel is not available to it.
    Tool,
}

/// Where a rank is, as a daemon sees it. It displays as what follows "rank 3".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerState {
    /// Neither this daemon nor a linked one serves it.
    Unserved,
    /// It has yet to connect. Messages for it wait.
    Expected,
    /// A process holds it.
    Connected,
    /// Its process closed the channel in order, and may still run.
    Left,
    /// Its process ended in order.
    Exited,
    /// Its process died, or its daemon was lost.
    Failed,
}

impl PeerState {
    pub(crate) fn is_gone(self) -> bool {
        matches!(self, Self::Left | Self::Exited | Self::Failed)
    }
}

impl fmt::Display for PeerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unserved => "is not served by this daemon",
            Self::Expected => "has not connected yet",
            Self::Connected => "is connected",
            Self::Left => "has left the job",
            Self::Exited => "has exited",
            Self::Failed => "has failed",
        })
    }
}

pub(crate) fn out_of_range(rank: u32, size: u32) -> String {
    format!("rank {rank} is out of range: the ranks are 0 to {}", size.saturating_sub(1))
}

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| Error::io("get random bytes", cause))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_names_a_rank_of_one_job_only() {
        let job: JobId = " Train-7\n".parse().unwrap();
        let address = job.address(65_535).unwrap();
        assert_eq!(address.to_string(), "oob://train-7:65535");
        assert_eq!(job.rank_at(&address), Some(65_535));
        assert_eq!(JobId::random().unwrap().rank_at(&address), None);
        assert_eq!(job.rank_at(&job.caller(None)), None);
        assert!(job.address(MAX_RANKS).is_err());
        assert!(["", "../x", "a.b"].iter().all(|name| name.parse::<JobId>().is_err()));
    }
}
