//! The launcher's store of values and its barrier, by either process management interface.

mod one;
mod slurm;

use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ferrow_oob::Error;
use ferrow_pmix::Client;

use self::one::Pmi1;
use self::slurm::Step;
use super::variable;

/// How long a rank that has found another dead has to say so, before the job is ended.
const ABORT_DELAY: Duration = Duration::from_secs(2);

/// The connection to the launcher.
#[derive(Debug)]
pub(super) struct Pmi {
    pub(super) rank: u32,
    pub(super) size: u32,
    /// There is none once the rank has left.
    interface: Option<Interface>,
}

#[derive(Debug)]
enum Interface {
    One(Pmi1),
    X(Box<Client>),
}

impl Pmi {
    /// It is `None` if no such launcher started this process.
    pub(super) fn from_environment() -> Result<Option<Self>, Error> {
        static IS_TAKEN: AtomicBool = AtomicBool::new(false);
        let is_pmi1 = !variable("PMI_FD").is_empty() || !variable("PMI_PORT").is_empty();
        if !is_pmi1 && variable("PMIX_NAMESPACE").is_empty() {
            return slurm::without_pmi().map_or(Ok(None), Err);
        } else if IS_TAKEN.swap(true, Relaxed) {
            return Err(launcher_error("lets a process join only once"));
        }
        let (rank, size, interface) = if is_pmi1 {
            Pmi1::connect().map(|(pmi, rank, size)| (rank, size, Interface::One(pmi)))?
        } else {
            let client = Client::connect().map_err(pmix_error)?;
            (client.rank(), client.size().map_err(pmix_error)?, Interface::X(client.into()))
        };
        if rank >= size {
            return Err(launcher_error(&format!("calls this rank {rank} of {size}")));
        }
        Ok(Some(Self { rank, size, interface: Some(interface) }))
    }

    /// Publishes `value` for after the next barrier. It must be one short word: MPICH's client
    /// counts on 256 bytes for a key and for a value, and Hydra allows a key 64.
    pub(super) fn put(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let key = full_key(self.rank, key);
        match self.interface()? {
            Interface::One(pmi) => pmi.put(&key, value),
            Interface::X(client) => client.put(&key, value).map_err(pmix_error),
        }
    }

    /// What `rank` put under `key`.
    pub(super) fn get<T: FromStr>(&mut self, rank: u32, key: &str) -> Result<T, Error> {
        let key = full_key(rank, key);
        let text = match self.interface()? {
            Interface::One(pmi) => pmi.get(&key)?,
            Interface::X(client) => client.get(rank, &key).map_err(pmix_error)?,
        };
        text.parse().map_err(|_| launcher_error(&format!("gave {text:?} for {key}")))
    }

    /// Waits for every rank. If one dies, the launcher ends the job, or else this does.
    pub(super) fn barrier(&mut self) -> Result<(), Error> {
        let step = Step::of(self.rank, self.size);
        let wait = |is_over: &mut dyn FnMut(Duration) -> Result<bool, Error>| match &step {
            Some(step) => step.watch(is_over),
            None => is_over(Duration::MAX).map(|_| None),
        };
        let loss = match self.interface()? {
            Interface::One(pmi) => {
                pmi.enter_barrier()?;
                wait(&mut |timeout| pmi.leave_barrier(timeout))?
            }
            Interface::X(client) => {
                let fence = client.fence().map_err(pmix_error)?;
                wait(&mut |timeout| fence.wait(timeout).map_err(pmix_error))?
            }
        };
        let Some(loss) = loss else { return Ok(()) };
        self.abort_soon();
        Err(loss)
    }

    /// Tells the launcher that this rank ends in good order.
    pub(super) fn finalize(&mut self) {
        match self.interface.take() {
            Some(Interface::One(pmi)) => _ = pmi.finalize(),
            Some(Interface::X(client)) => _ = client.finalize(),
            None => {}
        }
    }

    fn abort_soon(&mut self) {
        let Some(interface) = self.interface.take() else { return };
        _ = ferrow_os::finish_before_exit("ferrow-abort", move || {
            thread::sleep(ABORT_DELAY);
            match interface {
                Interface::One(pmi) => _ = pmi.abort(),
                Interface::X(client) => _ = client.abort(),
            }
        });
    }

    fn interface(&mut self) -> Result<&mut Interface, Error> {
        self.interface.as_mut().ok_or_else(|| launcher_error("has been left"))
    }
}

/// PMI-1 has one set of keys for all ranks.
fn full_key(rank: u32, key: &str) -> String {
    format!("ferrow-{rank}-{key}")
}

fn pmix_error(error: ferrow_pmix::Error) -> Error {
    Error::CannotJoin(error.to_string())
}

fn launcher_error(problem: &str) -> Error {
    Error::CannotJoin(format!("its PMI launcher {problem}"))
}
