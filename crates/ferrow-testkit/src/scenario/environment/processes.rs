use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::process::{self, Child, Stdio};
use std::time::{Duration, Instant};

use ferrow_core::Address;

use super::{Environment, Output};
use crate::proxy::{Cut, Proxy};
use crate::scenario::model::Conditions;
use crate::scenario::text::{Command, Lines, Script, Step, Tuning, WorkerId};

/// Long enough for the short timeouts of a [`Tuning`] to run out.
const LONGEST_SLEEP: Duration = Duration::from_millis(70);
/// How long a worker that has closed its output has to exit.
const EXIT_WITHIN: Duration = Duration::from_secs(10);

/// The worker that a driver wants started.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// Which of the scenario's workers it is, from 0.
    pub worker: usize,
    /// How many this scenario has started before, restarts included.
    pub number: usize,
    /// Where it listened before it was ended. If it can, it should listen there again.
    pub previous: Option<&'a Address>,
    /// What the scenario asks of its transport.
    pub tuning: Tuning,
}

type Launcher = dyn FnMut(Launch<'_>) -> io::Result<process::Command>;

/// How to run workers as processes, and what their transport can do.
#[must_use]
pub struct Processes {
    launch: Box<Launcher>,
    deadline: Duration,
    has_rma: bool,
    uses_proxies: bool,
    notices_loss: bool,
}

impl Processes {
    /// `launch` gives the command for a program that calls [`serve`](crate::scenario::serve).
    pub fn new(launch: impl FnMut(Launch<'_>) -> io::Result<process::Command> + 'static) -> Self {
        Self {
            launch: Box::new(launch),
            deadline: Duration::from_secs(60),
            has_rma: true,
            uses_proxies: false,
            notices_loss: false,
        }
    }

    /// How long a worker may take to start, or over one command: a minute by default, and a day
    /// at most.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline: deadline.min(crate::scenario::model::LONG_TIMEOUT), ..self }
    }

    /// Skips the steps that use RMA.
    pub fn without_rma(self) -> Self {
        Self { has_rma: false, ..self }
    }

    /// Carries out cuts, with a proxy before each worker. The transport must run over TCP,
    /// and resume. Without this, cuts are skipped.
    pub fn cutting(self) -> Self {
        Self { uses_proxies: true, ..self }
    }

    /// Requires that a connection ends at once when its other end goes, as a unix socket does.
    pub fn noticing_loss(self) -> Self {
        Self { notices_loss: true, ..self }
    }
}

/// The processes of one scenario.
pub(crate) struct ChildProcesses<'a> {
    processes: &'a mut Processes,
    script: &'a Script,
    launched: usize,
    running: BTreeMap<WorkerId, Running>,
    addresses: BTreeMap<WorkerId, Address>,
    /// By the address behind each. `None` in a scenario without cuts.
    proxies: Option<BTreeMap<Address, Proxy>>,
}

struct Running {
    child: Child,
    output: Lines,
    listens: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Running {
    /// How it ended, unless it was in order.
    fn reap(mut self) -> Option<String> {
        // The kernel closes a process's output a moment before it can be reaped.
        let started = Instant::now();
        while started.elapsed() < EXIT_WITHIN {
            match self.child.try_wait() {
                Ok(None) => std::thread::sleep(started.elapsed() / 2),
                Ok(Some(status)) => return (!status.success()).then(|| status.to_string()),
                Err(error) => return Some(error.to_string()),
            }
        }
        Some("it closed its output".into())
    }
}

impl<'a> ChildProcesses<'a> {
    pub(crate) fn new(processes: &'a mut Processes, script: &'a Script) -> Self {
        let has_cuts = script.network.cut_every.is_some() || script.steps.contains(&Step::Cut);
        Self {
            proxies: (processes.uses_proxies && has_cuts).then(BTreeMap::new),
            processes,
            script,
            launched: 0,
            running: BTreeMap::new(),
            addresses: BTreeMap::new(),
        }
    }

    fn spawn(&mut self, worker: WorkerId) -> io::Result<Running> {
        let mut command = (self.processes.launch)(Launch {
            worker: worker.0,
            number: self.launched,
            previous: self.addresses.get(&worker),
            tuning: self.script.tuning,
        })?;
        self.launched += 1;
        let (output, writer) = io::pipe()?;
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let child = ferrow_os::die_with_parent(&mut command).spawn()?;
        Ok(Running { child, output: Lines::new(output.into()), listens: false })
    }

    fn handle_address(&mut self, worker: WorkerId, address: Address) -> Output {
        if let Some(proxies) = self.proxies.as_mut().filter(|it| !it.contains_key(&address)) {
            let mut random = fastrand::Rng::with_seed(self.script.seed ^ worker.0 as u64);
            let every = self.script.network.cut_every.clone();
            let plan = move || {
                let Some(bytes) = &every else { return Cut::NEVER };
                let cut = Cut::after(random.u64(bytes.clone()), random.u64(bytes.clone()));
                if random.u8(..8) == 0 { cut.leaving_server_open() } else { cut }
            };
            match Proxy::start(&address, plan) {
                Ok(proxy) => _ = proxies.insert(address.clone(), proxy),
                Err(error) => return Output::Gone(Some(format!("it has no proxy: {error}"))),
            }
        }
        self.addresses.insert(worker, address);
        Output::Listening
    }

    /// What has been read of a worker, and not heard yet.
    fn take(&mut self, worker: WorkerId) -> Option<Output> {
        let running = self.running.get_mut(&worker)?;
        Some(match running.output.next() {
            None if running.output.has_ended() => {
                Output::Gone(self.running.remove(&worker)?.reap())
            }
            None => return None,
            Some(Ok(line)) if running.listens => {
                line.parse().map_or(Output::Log(line), Output::Report)
            }
            Some(Ok(line)) => match line.parse() {
                Ok(address) => {
                    running.listens = true;
                    self.handle_address(worker, address)
                }
                Err(_) => Output::Log(line),
            },
            Some(Err(problem)) => Output::Log(problem),
        })
    }
}

impl Environment for ChildProcesses<'_> {
    fn conditions(&self) -> Conditions {
        let short_timeouts = self.script.tuning.short_timeouts;
        Conditions {
            has_rma: self.processes.has_rma,
            short_timeouts,
            streams_may_break: self.proxies.is_some(),
            notices_loss: self.processes.notices_loss || short_timeouts,
        }
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn deadline(&self) -> Duration {
        self.processes.deadline
    }

    fn shorten(&self, sleep: Duration) -> Duration {
        sleep.min(LONGEST_SLEEP / if self.script.tuning.short_timeouts { 1 } else { 10 })
    }

    fn start(&mut self, worker: WorkerId) -> Result<(), String> {
        let running = self.spawn(worker).map_err(|error| error.to_string())?;
        self.running.insert(worker, running);
        Ok(())
    }

    fn address(&self, worker: WorkerId) -> Address {
        let address = &self.addresses[&worker];
        // A proxy would hide that nothing listens.
        let proxies = self.proxies.as_ref().filter(|_| self.running.contains_key(&worker));
        proxies.map_or_else(|| address.clone(), |proxies| proxies[address].address())
    }

    fn tell(&mut self, worker: WorkerId, command: &Command<Address>) {
        if let Some(input) = self.running.get_mut(&worker).and_then(|it| it.child.stdin.as_mut()) {
            // A worker that has died shows it by the end of its output.
            _ = input.write_all(format!("{command}\n").as_bytes());
        }
    }

    fn next_output(&mut self, deadline: Instant) -> Option<(WorkerId, Output)> {
        let workers: [_; WorkerId::MOST] = std::array::from_fn(WorkerId);
        loop {
            if let Some(output) = workers.iter().find_map(|it| Some((*it, self.take(*it)?))) {
                return Some(output);
            }
            let descriptor =
                |worker| self.running.get(&worker).map_or(-1, |it| it.output.descriptor());
            let readable =
                ferrow_os::wait_readable(workers.map(descriptor), Some(deadline)).ok()?;
            if !readable.contains(&true) && Instant::now() >= deadline {
                return None;
            }
            let ready = self.running.iter_mut().filter(|(worker, _)| readable[worker.0]);
            ready.for_each(|(_, running)| running.output.fill());
        }
    }

    fn kill(&mut self, worker: WorkerId) {
        self.running.entry(worker).and_modify(|running| _ = running.child.kill());
    }

    fn cut(&mut self) -> bool {
        self.proxies.iter().flat_map(BTreeMap::values).for_each(Proxy::cut);
        self.proxies.is_some()
    }

    fn set_partitioned(&mut self, _: bool) -> bool {
        false
    }
}

impl fmt::Debug for Processes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Processes").field("deadline", &self.deadline).finish_non_exhaustive()
    }
}
