use std::fmt::{self, Debug, Display};
use std::ops::Range;
use std::time::{Duration, Instant};

use ferrow_core::{Error, Transport};
use ferrow_wire::Settings;

use super::environment::{ChildProcesses, Environment, Make, Simulated};
use super::model::Violation;
use super::runner::Runner;
use super::{Coverage, Processes, Script, Trace, shrink};
use crate::simulator::Host;

const LAST_LINES: usize = 40;

/// Runs scenarios, and holds the workers' reports to the delivery promise.
///
/// A worker is killed when the thread that started it ends, however it does.
pub struct Driver {
    place: Place,
    shrink_for: Duration,
    requires_alignment: bool,
    coverage: Coverage,
}

enum Place {
    Simulator(Box<Make>),
    Processes(Processes),
}

/// A run that broke a promise. It prints the promise, the last lines and the script.
pub struct Failure {
    violation: Violation,
    script: Script,
    trace: Trace,
}

impl Driver {
    fn new(place: Place) -> Self {
        Self {
            place,
            shrink_for: Duration::from_secs(60),
            requires_alignment: false,
            coverage: Coverage::default(),
        }
    }

    /// Runs Ferrow's protocol in the [`Simulator`](crate::Simulator), where a script gives the
    /// same trace every time.
    pub fn simulated() -> Self {
        Self::simulated_with(|host, settings| host.transport(settings, None)).requiring_alignment()
    }

    /// The same with the transports of `make`, such as a layer of yours over the host's own.
    pub fn simulated_with(
        make: impl Fn(&Host, Settings) -> Result<Box<dyn Transport>, Error> + 'static,
    ) -> Self {
        Self::new(Place::Simulator(Box::new(make)))
    }

    /// Runs each worker as a process.
    pub fn processes(processes: Processes) -> Self {
        Self::new(Place::Processes(processes))
    }

    /// The time after which no further attempt is made to shrink a failure: a minute by default.
    pub fn shrink_for(self, time: Duration) -> Self {
        Self { shrink_for: time, ..self }
    }

    /// Requires that every payload is [aligned](ferrow_core::Message::alignment), as those of
    /// Ferrow's own transports are.
    pub fn requiring_alignment(self) -> Self {
        Self { requires_alignment: true, ..self }
    }

    /// What has occurred in all runs so far, but for those of shrinking.
    pub fn coverage(&self) -> &Coverage {
        &self.coverage
    }

    /// Runs the scenario of each seed.
    ///
    /// # Errors
    /// The first failure, shrunk.
    pub fn check(&mut self, seeds: Range<u64>) -> Result<(), Box<Failure>> {
        let failure = seeds.map(Script::generate).find_map(|script| self.run(&script).err());
        failure.map_or(Ok(()), |failure| Err(self.shrink(failure)))
    }

    /// Runs one script. A step that makes no sense when its turn comes is skipped, and the trace
    /// says so.
    ///
    /// # Errors
    /// When a promise is broken, or a worker hangs or dies.
    pub fn run(&mut self, script: &Script) -> Result<Trace, Box<Failure>> {
        let result = self.attempt(script);
        self.coverage.add(result.as_ref().unwrap_or_else(|failure| &failure.trace));
        result
    }

    fn attempt(&mut self, script: &Script) -> Result<Trace, Box<Failure>> {
        let run = |place: &mut dyn Environment| Runner::run(place, script, self.requires_alignment);
        let (trace, result) = match &mut self.place {
            Place::Simulator(make) => run(&mut Simulated::new(make, script)),
            Place::Processes(how) => run(&mut ChildProcesses::new(how, script)),
        };
        match result {
            Ok(()) => Ok(trace),
            Err(violation) => Err(Box::new(Failure { violation, script: script.clone(), trace })),
        }
    }

    fn shrink(&mut self, mut failure: Box<Failure>) -> Box<Failure> {
        let started = Instant::now();
        shrink::minimize(failure.script.clone(), |script| {
            (started.elapsed() < self.shrink_for).then(|| match self.attempt(script) {
                Err(smaller) if smaller.claim() == failure.claim() => {
                    failure = smaller;
                    true
                }
                _ => false,
            })
        });
        failure
    }
}

impl Failure {
    /// The promise that was broken, such as "nothing arrives twice".
    pub fn claim(&self) -> &str {
        self.violation.claim
    }

    /// The script that broke it.
    pub fn script(&self) -> &Script {
        &self.script
    }

    /// The whole run.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Violation { claim, detail } = &self.violation;
        writeln!(f, "seed {} breaks the promise that {claim}: {detail}", self.script.seed)?;
        writeln!(f, "\nThe last lines:")?;
        self.trace.write_last(f, LAST_LINES)?;
        write!(f, "\nThe script:\n{}", self.script)
    }
}

/// As `unwrap` prints it.
impl Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("shrink_for", &self.shrink_for).finish_non_exhaustive()
    }
}
