mod channel;
mod faults;
mod host;
mod windows;
mod world;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrow_core::{Error, Transport, TransportFactory, Wait};
use ferrow_wire::Settings;
use parking_lot::{Mutex, MutexGuard};

pub use self::faults::Faults;
pub use self::host::Host;
use self::world::World;
use crate::clock::Clock;

/// What a round of polling costs, so that a transport that spins still runs out of time.
const ROUND: Duration = Duration::from_micros(1);

/// A network and a clock that exist only in memory. The same seed and calls give the same run.
///
/// As the [`Clock`] of a [`Stage`](crate::Stage) it jumps to the next arrival or timer, so a
/// minute of silence takes microseconds. Clones share it.
#[derive(Clone)]
pub struct Simulator(Arc<Mutex<World>>);

impl Simulator {
    /// A network without faults.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(World::new(seed))))
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock()
    }

    /// Sets what happens to streams from now on.
    pub fn set_faults(&self, faults: Faults) {
        self.world().faults = faults;
    }

    /// A new process.
    pub fn host(&self) -> Host {
        let id = self.world().next_id();
        Host {
            simulator: self.clone(),
            id,
            crashed: Arc::default(),
            direct_rma: false,
            shares_memory: false,
            plaintext: false,
            secret: None,
        }
    }

    /// The transport of a new process, with the default settings and no secret.
    pub fn transport(&self) -> Box<dyn Transport> {
        self.host().transport(Settings::default(), None).expect("the default settings are in range")
    }

    /// Cuts every stream, and tells both ends.
    pub fn cut(&self) {
        self.world().sever_all(true);
    }

    /// While partitioned, bytes vanish and nobody is told. Streams from before or during a
    /// partition stay dead after it.
    pub fn set_partitioned(&self, partitioned: bool) {
        let mut world = self.world();
        world.partitioned = partitioned;
        if partitioned {
            world.sever_all(false);
        }
    }
}

impl TransportFactory for Simulator {
    fn create(&self) -> Result<Box<dyn Transport>, Error> {
        Ok(self.transport())
    }
}

impl Clock for Simulator {
    fn now(&self) -> Instant {
        self.world().now
    }

    fn pass(&self, _: &[Wait], deadline: Instant) {
        let mut world = self.world();
        // Asked only now, since one host's last write may have come after another's wait began.
        let waiting = std::mem::take(&mut world.waiting);
        let events = waiting.into_iter().filter_map(|host| world.next_event_at(host));
        let next = events.fold(deadline, Instant::min);
        world.now = next.max(world.now + ROUND);
    }
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulator").finish_non_exhaustive()
    }
}
