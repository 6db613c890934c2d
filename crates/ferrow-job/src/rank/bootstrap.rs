//! Starting a job's daemons under a PMI or PMIx launcher, which starts none itself.
//!
//! Of each range of consecutive ranks on one node, the first runs their daemon on a thread. The
//! launcher is needed only until all ranks have reached their daemons.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, io};

use ferrow_core::{Address, Secret};
use ferrow_oob::{Daemon, DaemonEvent, DaemonHandle, Error, JobId, Session};
use ferrow_os::Process;
use ferrow_socket::{KeyPair, plaintext_from_environment};

use super::interfaces::tcp_address;
use super::pmi::Pmi;
use super::transport;

/// How long daemons may go without a new link, which is a little more than a dial takes to fail.
const LINK_TIMEOUT: Duration = Duration::from_secs(65);

/// Dropping this stops the daemon, if it runs here, and tells the launcher that the rank has left.
#[derive(Debug)]
pub(super) struct Bootstrap {
    pub(super) session: Session,
    pub(super) rank: u32,
    /// The same for all ranks that can reach each other's socket files.
    pub(super) node: String,
    pub(super) spans_machines: bool,
    /// A rank that ends before this is set has failed, so it does not finalize.
    pub(super) has_joined: bool,
    pmi: Pmi,
    process: Process,
    daemon: Option<(DaemonHandle, JoinHandle<Result<(), Error>>)>,
}

impl Bootstrap {
    /// Returns once this rank's daemon listens.
    pub(super) fn start(mut pmi: Pmi) -> Result<Self, Error> {
        let root = ferrow_os::local_directory();
        let unusable =
            |cause| Error::CannotJoin(format!("cannot keep sockets in {root:?}: {cause}"));
        let root = path::absolute(&root).map_err(unusable)?;
        let (rank, node) = (pmi.rank, node_id(&root).map_err(unusable)?);
        pmi.put("node", &node)?;
        let keys = KeyPair::of(&Secret::random()?);
        pmi.put("key", &keys.public_key())?;
        if rank == 0 {
            pmi.put("job", &JobId::random()?.to_string())?;
        }
        pmi.barrier()?;

        let job: JobId = pmi.get(0, "job")?;
        let own = local_ranks(&mut pmi, &node)?;
        let secret = share_secret(&mut pmi, &own, &keys)?;
        if rank == own.start {
            // Nothing of ours outlives a job that its launcher kills, so the next one tidies up.
            Session::remove_dead(&root, &node);
        }
        let mut bootstrap = Self {
            session: Session::new(&root, &format!("{node}-{job}-{}", own.start).parse()?),
            rank,
            node,
            spans_machines: own != (0..pmi.size),
            has_joined: false,
            pmi,
            process: Process::current(),
            daemon: None,
        };
        let events =
            secret.map(|secret| bootstrap.run_daemon(job, own.clone(), &secret)).transpose()?;
        bootstrap.pmi.barrier()?;
        events.map_or(Ok(()), |events| bootstrap.link(&own, &events))?;
        Ok(bootstrap)
    }

    /// Waits until every rank has reached its daemon, which notices its death only from then on.
    pub(super) fn await_ranks(&mut self) -> Result<(), Error> {
        self.pmi.barrier()
    }

    fn run_daemon(
        &mut self,
        job: JobId,
        own: Range<u32>,
        secret: &Secret,
    ) -> Result<Receiver<DaemonEvent>, Error> {
        let mut builder =
            Daemon::builder(job, self.pmi.size).serving(own.clone()).secret(secret.clone());
        if self.spans_machines {
            let mut links = transport(secret, plaintext_from_environment()?)?;
            let address = links.listen(&tcp_address(true)?)?;
            self.pmi.put("daemon", &address.to_string())?;
            self.pmi.put("end", &own.end.to_string())?;
            builder = builder.links(links);
        }
        let (daemon, (sender, events)) = (builder.bind(&self.session)?, mpsc::channel());
        let handle = daemon.handle();
        let run = move || daemon.run(|events| _ = sender.send(events));
        let thread = thread::Builder::new().name("ferrow-daemon".into()).spawn(run);
        let thread =
            thread.map_err(|cause| ferrow_core::Error::io("start the job's daemon", cause))?;
        self.daemon = Some((handle, thread));
        Ok(events)
    }

    /// Dials the daemons of lower ranks, and waits until all ranks are served.
    fn link(&mut self, own: &Range<u32>, events: &Receiver<DaemonEvent>) -> Result<(), Error> {
        let Some((daemon, _)) = &self.daemon else { return Ok(()) };
        let mut first = 0;
        while first < own.start {
            daemon.link(&self.pmi.get::<Address>(first, "daemon")?)?;
            first = self.pmi.get::<u32>(first, "end")?.max(first + 1);
        }
        let (mut served, mut problem) = (own.len(), "no other has called".into());
        while served < self.pmi.size as usize {
            match events.recv_timeout(LINK_TIMEOUT) {
                Ok(DaemonEvent::Linked { ranks, .. }) => served += ranks.len(),
                Ok(DaemonEvent::TurnedAway { reason, .. }) => problem = reason,
                Ok(DaemonEvent::LinkFailed { reason, .. }) => return Err(link_error(&reason)),
                Ok(_) => {}
                Err(_) => return Err(link_error(&problem)),
            }
        }
        Ok(())
    }
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return std::mem::forget(self.daemon.take());
        }
        if let Some((daemon, thread)) = self.daemon.take() {
            if thread::panicking() {
                daemon.abort()
            } else {
                daemon.shut_down()
            }
            _ = thread.join();
        }
        if self.has_joined && !thread::panicking() {
            self.pmi.finalize();
        }
    }
}

/// The ranks around this one that are on its node.
fn local_ranks(pmi: &mut Pmi, node: &str) -> Result<Range<u32>, Error> {
    let (mut own, size) = (pmi.rank..pmi.rank + 1, pmi.size);
    let mut is_here = |rank: u32| pmi.get::<String>(rank, "node").map(|it| it == node);
    while own.start > 0 && is_here(own.start - 1)? {
        own.start -= 1;
    }
    while own.end < size && is_here(own.end)? {
        own.end += 1;
    }
    Ok(own)
}

/// The job's secret, if this rank runs a daemon. Rank 0 makes it, and seals it to the key of each
/// other such rank, since a launcher carries its values in clear. Every rank must call this.
fn share_secret(pmi: &mut Pmi, own: &Range<u32>, keys: &KeyPair) -> Result<Option<Secret>, Error> {
    let made = (pmi.rank == 0).then(Secret::random).transpose()?;
    if let Some(secret) = &made {
        let mut last_node = String::new();
        for rank in own.end..pmi.size {
            let node: String = pmi.get(rank, "node")?;
            if std::mem::replace(&mut last_node, node.clone()) != node {
                let key: String = pmi.get(rank, "key")?;
                pmi.put(&format!("secret-{rank}"), &KeyPair::seal(secret, &key)?)?;
            }
        }
    }
    if *own != (0..pmi.size) {
        pmi.barrier()?;
    }
    if made.is_some() || pmi.rank != own.start {
        return Ok(made);
    }
    Ok(Some(keys.open(&pmi.get::<String>(0, &format!("secret-{}", pmi.rank))?)?))
}

/// Names the running kernel, its network as this process sees it, and the directory of sockets.
fn node_id(root: &Path) -> io::Result<String> {
    ferrow_os::ensure_private_directory(root)?;
    let (directory, mut hasher) = (fs::metadata(root)?, DefaultHasher::new());
    let boot = procfs::sys::kernel::random::boot_id().ok();
    let network = fs::read_link("/proc/self/ns/net").ok();
    (nix::unistd::gethostname()?, boot, network, root, directory.dev(), directory.ino())
        .hash(&mut hasher);
    Ok(format!("{:016x}", hasher.finish()))
}

fn link_error(problem: &str) -> Error {
    Error::CannotJoin(format!(
        "its nodes cannot reach each other: {problem}; set FERROW_HOST to the interface to use"
    ))
}
