use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use ferrow_core::{Address, Error, Secret, Transport, Wait};
use ferrow_wire::Settings;

use super::{Environment, Output};
use crate::clock::Clock;
use crate::scenario::model::Conditions;
use crate::scenario::text::{Command, Script, Step, WorkerId};
use crate::scenario::worker::Worker;
use crate::simulator::{Faults, Host, Simulator};

/// Short enough for a script's stalls and partitions to outlast it.
const KEEPALIVE: Duration = Duration::from_secs(2);
/// A transport that polls this often without a report is taken to spin.
const MAX_ROUNDS: u32 = 300_000;

pub(crate) type Make = dyn Fn(&Host, Settings) -> Result<Box<dyn Transport>, Error>;

/// Workers on one thread, in virtual time.
pub(crate) struct Simulated<'a> {
    make: &'a Make,
    script: &'a Script,
    simulator: Simulator,
    random: fastrand::Rng,
    workers: BTreeMap<WorkerId, (Host, Worker)>,
    output: VecDeque<(WorkerId, Output)>,
    has_rma: bool,
}

impl<'a> Simulated<'a> {
    pub(crate) fn new(make: &'a Make, script: &'a Script) -> Self {
        let mut network = script.network.clone();
        if network.shared_memory {
            (network.cut_every, network.hold_every) = (None, None);
        }
        let mut faults = Faults::default().delay(network.delay);
        if network.partial_io {
            faults = faults.partial_io();
        }
        faults = network.buffer_bytes.into_iter().fold(faults, Faults::buffer_bytes);
        faults = network.cut_every.into_iter().fold(faults, Faults::cut_every);
        if let Some(bytes) = network.hold_every {
            faults = faults.stall_every(bytes, KEEPALIVE * 5 / 4);
        }
        let simulator = Simulator::new(script.seed);
        simulator.set_faults(faults);
        let has_rma = |mut transport: Box<dyn Transport>| transport.rma().is_some();
        Self {
            has_rma: make(&simulator.host(), Settings::default()).is_ok_and(has_rma),
            make,
            script,
            simulator,
            random: fastrand::Rng::with_seed(!script.seed),
            workers: BTreeMap::new(),
            output: VecDeque::new(),
        }
    }

    fn settings(&self) -> Settings {
        let settings = self.script.tuning.settings();
        if self.script.tuning.short_timeouts {
            return settings;
        }
        let settings = settings.keepalive(Some(KEEPALIVE)).handshake_timeout(KEEPALIVE / 2);
        settings.reconnect_timeout(30 * KEEPALIVE)
    }

    /// Calls into a worker. A panic is its death.
    fn call<T>(&mut self, id: WorkerId, call: impl FnOnce(&mut Worker, Instant) -> T) -> Option<T> {
        let (now, (_, worker)) = (self.now(), self.workers.get_mut(&id)?);
        let result = catch_unwind(AssertUnwindSafe(|| call(worker, now)));
        self.output.extend(worker.reports.drain(..).map(|report| (id, Output::Report(report))));
        let panic = match result {
            Ok(value) => return Some(value),
            Err(panic) => panic,
        };
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        self.output.push_back((id, Output::Gone(Some(format!("it panicked: {text}")))));
        // Dropping a transport runs more of the code that has just failed.
        std::mem::forget(self.workers.remove(&id));
        None
    }

    /// Ends a worker. Its transport takes leave of its peers, unless the host has crashed.
    fn remove(&mut self, id: WorkerId, crashes: bool) {
        let Some((host, worker)) = self.workers.remove(&id) else { return };
        if crashes {
            host.crash();
        }
        let dropped = catch_unwind(AssertUnwindSafe(|| drop(worker)));
        let how = dropped.err().map(|_| "it panicked as it dropped its transport".into());
        self.output.push_back((id, Output::Gone(how)));
    }
}

impl Environment for Simulated<'_> {
    fn conditions(&self) -> Conditions {
        let Script { network, steps, tuning, .. } = self.script;
        let has_faults = network.cut_every.is_some()
            || network.hold_every.is_some()
            || steps.iter().any(|step| matches!(step, Step::Cut | Step::Partition));
        Conditions {
            has_rma: self.has_rma,
            short_timeouts: tuning.short_timeouts,
            streams_may_break: has_faults && !network.shared_memory,
            notices_loss: true,
        }
    }

    fn now(&self) -> Instant {
        self.simulator.now()
    }

    fn deadline(&self) -> Duration {
        600 * KEEPALIVE
    }

    fn shorten(&self, sleep: Duration) -> Duration {
        if self.script.tuning.short_timeouts { sleep.min(KEEPALIVE / 10) } else { sleep }
    }

    fn start(&mut self, worker: WorkerId) -> Result<(), String> {
        let mut host = self.simulator.host();
        if self.script.network.direct_rma {
            host = host.with_direct_rma();
        }
        host.secret = self.script.network.encrypted.then(|| Secret::from_key([7; 32]));
        if self.script.network.shared_memory {
            host = host.with_shared_memory();
        }
        let mut transport = (self.make)(&host, self.settings()).map_err(|it| it.to_string())?;
        transport.listen(&self.address(worker)).map_err(|error| error.to_string())?;
        self.workers.insert(worker, (host, Worker::new(transport)));
        self.output.push_back((worker, Output::Listening));
        Ok(())
    }

    fn address(&self, worker: WorkerId) -> Address {
        format!("sim://{worker}:1").parse().expect("a letter is a host name")
    }

    fn tell(&mut self, id: WorkerId, command: &Command<Address>) {
        self.call(id, |worker, now| worker.execute(Ok(command.clone()), now));
        if *command == Command::Quit {
            self.remove(id, false);
        } else if self.random.bool() {
            // A process may or may not get to poll before the next command.
            self.call(id, Worker::turn);
        }
    }

    fn next_output(&mut self, deadline: Instant) -> Option<(WorkerId, Output)> {
        let mut ids = Vec::new();
        for _ in 0..MAX_ROUNDS {
            if !self.output.is_empty() || self.now() >= deadline {
                break;
            }
            ids.clear();
            ids.extend(self.workers.keys());
            self.random.shuffle(&mut ids);
            ids.iter().for_each(|id| _ = self.call(*id, Worker::turn));
            if self.output.is_empty() {
                let now = self.now();
                let timer = |id: &WorkerId| match self.call(*id, |it, _| it.prepare_wait())?? {
                    Wait::PollAgain => Some(now),
                    Wait::Sleep { deadline, .. } | Wait::NoDescriptor { deadline } => deadline,
                };
                let until = ids.iter().filter_map(timer).fold(deadline, Instant::min);
                self.simulator.pass(&[], until);
            }
        }
        self.output.pop_front()
    }

    fn kill(&mut self, worker: WorkerId) {
        self.remove(worker, true);
    }

    fn cut(&mut self) -> bool {
        let can = !self.script.network.shared_memory;
        can.then(|| self.simulator.cut()).is_some()
    }

    fn set_partitioned(&mut self, partitioned: bool) -> bool {
        let can = !self.script.network.shared_memory;
        can.then(|| self.simulator.set_partitioned(partitioned)).is_some()
    }
}

impl Drop for Simulated<'_> {
    fn drop(&mut self) {
        while let Some(&worker) = self.workers.keys().next() {
            self.remove(worker, true);
        }
    }
}
