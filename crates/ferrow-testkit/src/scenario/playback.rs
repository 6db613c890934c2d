//! One run of one script.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Script;
use super::model::{Breach, Model, Permit, require};
use super::rig::{Heard, Rig};
use super::text::{Command, Report, Step, Verb, WorkerId};
use super::trace::{Entry, Trace};

/// How long to wait for what may never happen.
const UNSURE_WAIT: Duration = Duration::from_millis(10);
/// A run that says more than this is taken never to stop.
const MAX_LINES: usize = 1 << 20;
const ANSWERS: &str = "a worker answers in time";
const LIVES: &str = "a worker runs until it is ended";

pub(super) struct Playback<'a> {
    rig: &'a mut dyn Rig,
    model: Model,
    trace: Trace,
    started: Instant,
    /// The time of which the model has been told.
    clock: Instant,
    starting: BTreeSet<WorkerId>,
}

/// What the driver can wait for from one worker.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cue {
    Listening,
    Idle,
    Gone,
}

impl<'a> Playback<'a> {
    pub(super) fn run(rig: &'a mut dyn Rig, script: &Script) -> (Trace, Result<(), Breach>) {
        let (model, now) = (Model::new(rig.conditions()), rig.now());
        let mut this = Self {
            rig,
            model,
            trace: Trace::default(),
            started: now,
            clock: now,
            starting: BTreeSet::new(),
        };
        let played = this.play(script);
        // A hang may only follow from what the audit names.
        let result = this.model.audit(played.is_ok()).and(played);
        (this.trace, result)
    }

    fn play(&mut self, script: &Script) -> Result<(), Breach> {
        self.start(script.workers())?;
        for step in &script.steps {
            if !self.take(step)? {
                self.note(Entry::Skipped(step.clone()));
            }
        }

        self.note(Entry::Finale);
        self.take(&Step::Heal)?;
        self.tell_all(script, &Command::Resume)?;
        for (worker, command) in self.model.loose_ends() {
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

    fn tell_all(&mut self, script: &Script, command: &Command<WorkerId>) -> Result<(), Breach> {
        script.workers().try_for_each(|worker| self.command(worker, command).map(drop))
    }

    fn note(&mut self, entry: Entry) {
        self.trace.entries.push((self.rig.now() - self.started, entry));
    }

    /// Returns false for a step that cannot be taken now.
    fn take(&mut self, step: &Step) -> Result<bool, Breach> {
        let partitions = *step == Step::Partition;
        let applies = match *step {
            Step::Tell(worker, ref command) => return self.command(worker, command),
            Step::Sleep(_) => true,
            Step::Cut => self.rig.cut(),
            Step::Partition | Step::Heal => {
                self.model.is_partitioned != partitions && self.rig.set_partitioned(partitions)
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
                let until = self.rig.now() + self.rig.shorten(time);
                while self.listen(until)?.is_some() {}
            }
            Step::Partition | Step::Heal => self.model.is_partitioned = partitions,
            Step::Kill(worker) => {
                self.model.doom(worker);
                self.rig.kill(worker);
                self.expect(worker, Cue::Gone, "kill")?;
            }
            Step::Restart(worker) => self.start([worker])?,
            Step::Tell(..) | Step::Cut => {}
        }
        Ok(true)
    }

    /// Starts `workers` side by side, and waits until all listen.
    fn start(&mut self, workers: impl IntoIterator<Item = WorkerId>) -> Result<(), Breach> {
        for worker in workers {
            let failure =
                |why| Breach { claim: LIVES, detail: format!("{worker} did not start: {why}") };
            self.rig.start(worker).map_err(failure)?;
            self.model.start(worker);
            self.starting.insert(worker);
        }
        while let Some(&worker) = self.starting.first() {
            self.expect(worker, Cue::Listening, "its start")?;
        }
        Ok(())
    }

    /// Returns false for a command that makes no sense now.
    fn command(&mut self, worker: WorkerId, command: &Command<WorkerId>) -> Result<bool, Breach> {
        let mut command = command.clone();
        let permit = self.model.permit(worker, &command);
        match (permit, &mut command) {
            (Permit::Skip, _) => return Ok(false),
            (_, Command::On(_, Verb::Wait(_, timeout))) => {
                self.command(worker, &Command::Resume)?;
                if let Permit::Sure(peer) = permit {
                    self.take(&Step::Heal)?;
                    self.command(peer, &Command::Resume)?;
                } else {
                    *timeout = Some(self.rig.shorten(timeout.unwrap_or(UNSURE_WAIT)));
                }
            }
            _ => {}
        }
        self.note(Entry::Step(Step::Tell(worker, command.clone())));
        self.model.tell(worker, &command);
        if self.model.has_crossed_dials(worker, &command) {
            self.note(Entry::CrossedDials);
        }
        self.rig.tell(worker, &command.map_target(|target| self.rig.address(*target)));
        let cue = if command == Command::Quit { Cue::Gone } else { Cue::Idle };
        self.expect(worker, cue, command.name())?;
        self.model.finish(worker, &command);
        Ok(true)
    }

    fn expect(&mut self, worker: WorkerId, cue: Cue, after: &str) -> Result<(), Breach> {
        let (since, patience) = (self.rig.now(), self.rig.deadline());
        loop {
            let heard = self.listen(since + patience)?;
            if heard == Some((worker, Some(cue))) {
                return Ok(());
            }
            let waited = self.rig.now() - since;
            let is_waiting = heard.is_some() && waited < 2 * patience;
            require!(is_waiting, ANSWERS, "{worker} had not answered {after} after {waited:.1?}");
        }
    }

    /// Hears one line, unless `deadline` comes first.
    fn listen(&mut self, deadline: Instant) -> Result<Option<(WorkerId, Option<Cue>)>, Breach> {
        let heard = self.rig.hear(deadline);
        let now = self.rig.now();
        self.model.pass(now - std::mem::replace(&mut self.clock, now));
        let Some((worker, heard)) = heard else { return Ok(None) };
        require!(self.trace.entries.len() < MAX_LINES, ANSWERS, "{worker} does not stop talking");
        let cue = match heard {
            Heard::Listening => self.starting.remove(&worker).then_some(Cue::Listening),
            Heard::Report(Report::Idle) => Some(Cue::Idle),
            Heard::Report(report) => {
                let checked = self.model.hear(worker, &report);
                self.note(Entry::Report(worker, report));
                checked.map(|()| None)?
            }
            Heard::Noise(line) => {
                self.note(Entry::Noise(worker, line));
                None
            }
            Heard::Gone(how) => {
                let step = self.trace.last_step();
                let is_expected = step == Some(&Step::Kill(worker))
                    || step == Some(&Step::Tell(worker, Command::Quit)) && how.is_none();
                require!(
                    is_expected,
                    LIVES,
                    "{worker} died: {}",
                    how.as_deref().unwrap_or("it exited")
                );
                self.model.bury(worker);
                Some(Cue::Gone)
            }
        };
        Ok(Some((worker, cue)))
    }
}
