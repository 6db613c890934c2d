//! One run of one script.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::environment::{Environment, Output};
use super::model::{Model, Permit, Violation, require};
use super::text::{Action, Command, Report, Script, Step, WorkerId};
use super::trace::{Entry, Trace};

/// How long to wait for what may never happen.
const UNSURE_WAIT: Duration = Duration::from_millis(10);
/// A run that says more than this is taken never to stop.
const MAX_LINES: usize = 1 << 20;
const ANSWERS: &str = "a worker answers in time";
const LIVES: &str = "a worker runs until it is ended";

pub(super) struct Runner<'a> {
    environment: &'a mut dyn Environment,
    model: Model,
    trace: Trace,
    started: Instant,
    /// The time of which the model has been told.
    clock: Instant,
    starting: BTreeSet<WorkerId>,
    requires_alignment: bool,
}

/// What the driver can wait for from one worker.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Milestone {
    Listening,
    Idle,
    Gone,
}

impl<'a> Runner<'a> {
    pub(super) fn run(
        environment: &'a mut dyn Environment,
        script: &Script,
        requires_alignment: bool,
    ) -> (Trace, Result<(), Violation>) {
        let (model, now) = (Model::new(environment.conditions()), environment.now());
        let mut this = Self {
            environment,
            model,
            trace: Trace::default(),
            started: now,
            clock: now,
            starting: BTreeSet::new(),
            requires_alignment,
        };
        let played = this.play(script);
        // A hang may only follow from what the audit names.
        let result = this.model.audit(played.is_ok()).and(played);
        (this.trace, result)
    }

    fn play(&mut self, script: &Script) -> Result<(), Violation> {
        self.start(script.workers())?;
        for step in &script.steps {
            if !self.take(step)? {
                self.note(Entry::Skipped(step.clone()));
            }
        }

        self.note(Entry::Teardown);
        self.take(&Step::Heal)?;
        self.tell_all(script, &Command::Resume)?;
        for (worker, command) in self.model.unfinished_work() {
            if self.model.permit(worker, &command) != Permit::Unsure {
                self.command(worker, &command)?;
            }
        }
        while let Some((worker, command)) = self.model.next_to_close() {
            self.command(worker, &command)?;
            if self.model.next_to_close().is_none() {
                // Reports of further connections may be on their way.
                self.tell_all(script, &Command::Sync)?;
            }
        }
        self.tell_all(script, &Command::Quit)
    }

    fn tell_all(&mut self, script: &Script, command: &Command<WorkerId>) -> Result<(), Violation> {
        script.workers().try_for_each(|worker| self.command(worker, command).map(drop))
    }

    fn note(&mut self, entry: Entry) {
        self.trace.entries.push((self.environment.now() - self.started, entry));
    }

    /// Returns false for a step that cannot be taken now.
    fn take(&mut self, step: &Step) -> Result<bool, Violation> {
        let partitions = *step == Step::Partition;
        let applies = match *step {
            Step::Tell(worker, ref command) => return self.command(worker, command),
            Step::Sleep(_) => true,
            Step::Cut => self.environment.cut(),
            Step::Partition | Step::Heal => {
                self.model.is_partitioned != partitions
                    && self.environment.set_partitioned(partitions)
            }
            Step::Kill(worker) => self.model.is_running(worker),
            Step::Restart(worker) => !self.model.is_running(worker),
        };
        if !applies {
            return Ok(false);
        }
        self.note(Entry::Step(step.clone()));
        match *step {
            Step::Sleep(time) => {
                let until = self.environment.now() + self.environment.shorten(time);
                while self.listen(until)?.is_some() {}
            }
            Step::Partition | Step::Heal => self.model.is_partitioned = partitions,
            Step::Kill(worker) => {
                self.model.mark_dying(worker);
                self.environment.kill(worker);
                self.expect(worker, Milestone::Gone, "kill")?;
            }
            Step::Restart(worker) => self.start([worker])?,
            Step::Tell(..) | Step::Cut => {}
        }
        Ok(true)
    }

    /// Starts `workers` side by side, and waits until all listen.
    fn start(&mut self, workers: impl IntoIterator<Item = WorkerId>) -> Result<(), Violation> {
        for worker in workers {
            let failure = |why| Violation::new(LIVES, format!("{worker} did not start: {why}"));
            self.environment.start(worker).map_err(failure)?;
            self.model.start(worker);
            self.starting.insert(worker);
        }
        while let Some(&worker) = self.starting.first() {
            self.expect(worker, Milestone::Listening, "its start")?;
        }
        Ok(())
    }

    /// Returns false for a command that makes no sense now.
    fn command(
        &mut self,
        worker: WorkerId,
        command: &Command<WorkerId>,
    ) -> Result<bool, Violation> {
        let mut command = command.clone();
        let permit = self.model.permit(worker, &command);
        match (permit, &mut command) {
            (Permit::Skip, _) => return Ok(false),
            (_, Command::On(_, Action::Wait(_, timeout))) => {
                self.command(worker, &Command::Resume)?;
                if let Permit::Sure(peer) = permit {
                    self.take(&Step::Heal)?;
                    self.command(peer, &Command::Resume)?;
                } else {
                    *timeout = Some(self.environment.shorten(timeout.unwrap_or(UNSURE_WAIT)));
                }
            }
            _ => {}
        }
        self.note(Entry::Step(Step::Tell(worker, command.clone())));
        self.model.tell(worker, &command);
        if self.model.has_crossed_dials(worker, &command) {
            self.note(Entry::CrossedDials);
        }
        self.environment
            .tell(worker, &command.map_target(|target| self.environment.address(*target)));
        let milestone = if command == Command::Quit { Milestone::Gone } else { Milestone::Idle };
        self.expect(worker, milestone, command.name())?;
        self.model.finish(worker, &command);
        Ok(true)
    }

    fn expect(
        &mut self,
        worker: WorkerId,
        milestone: Milestone,
        after: &str,
    ) -> Result<(), Violation> {
        let (since, patience) = (self.environment.now(), self.environment.deadline());
        loop {
            let output = self.listen(since + patience)?;
            if output == Some((worker, Some(milestone))) {
                return Ok(());
            }
            let waited = self.environment.now() - since;
            let is_waiting = output.is_some() && waited < 2 * patience;
            require!(is_waiting, ANSWERS, "{worker} had not answered {after} after {waited:.1?}");
        }
    }

    /// Hears one line, unless `deadline` comes first.
    fn listen(
        &mut self,
        deadline: Instant,
    ) -> Result<Option<(WorkerId, Option<Milestone>)>, Violation> {
        let output = self.environment.next_output(deadline);
        let now = self.environment.now();
        self.model.pass(now - std::mem::replace(&mut self.clock, now));
        let Some((worker, output)) = output else { return Ok(None) };
        require!(self.trace.entries.len() < MAX_LINES, ANSWERS, "{worker} does not stop talking");
        let milestone = match output {
            Output::Listening => self.starting.remove(&worker).then_some(Milestone::Listening),
            Output::Report(Report::Idle) => Some(Milestone::Idle),
            // Addresses differ from run to run, and a trace must not.
            Output::Report(Report::Misaligned(..)) if !self.requires_alignment => None,
            Output::Report(report) => {
                let checked = self.model.check(worker, &report);
                self.note(Entry::Report(worker, report));
                checked.map(|()| None)?
            }
            Output::Log(line) => {
                self.note(Entry::Log(worker, line));
                None
            }
            Output::Gone(how) => {
                let step = self.trace.last_step();
                let is_expected = step == Some(&Step::Kill(worker))
                    || step == Some(&Step::Tell(worker, Command::Quit)) && how.is_none();
                let how = how.as_deref().unwrap_or("it exited");
                require!(is_expected, LIVES, "{worker} died: {how}");
                self.model.mark_dead(worker);
                Some(Milestone::Gone)
            }
        };
        Ok(Some((worker, milestone)))
    }
}
