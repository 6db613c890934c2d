use std::fmt::{self, Display};
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use super::words::{Between, Time, Words, write_flags};
use super::{Command, Tuning};

const LONGEST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_SLEEP: Duration = Duration::from_secs(300);

/// A scenario: commands for several workers, and faults between them. It prints as the text that
/// it parses from.
///
/// ```
/// let script: ferrow_testkit::scenario::Script = "
///     b: accept 1
///     a: connect 1 timeout=24h to=b
///     a: send 1 id=1 bytes=100000
///     cut
///     a: wait completion 1 id=1
/// ".parse()?;
/// # Ok::<(), ferrow_testkit::scenario::ScriptError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Script {
    /// Seeds the network's own choices.
    pub(crate) seed: u64,
    pub(crate) tuning: Tuning,
    pub(crate) network: NetworkFaults,
    pub(crate) steps: Vec<Step>,
}

/// What the network does unasked. Real networks only follow `cut_every`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NetworkFaults {
    pub(crate) delay: Duration,
    pub(crate) partial_io: bool,
    pub(crate) direct_rma: bool,
    pub(crate) encrypted: bool,
    /// Whether connections carry packets and loans. Nothing cuts or holds up those.
    pub(crate) shared_memory: bool,
    pub(crate) buffer_bytes: Option<usize>,
    pub(crate) cut_every: Option<Range<u64>>,
    pub(crate) hold_every: Option<Range<u64>>,
}

#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Step {
    Tell(WorkerId, Command<WorkerId>),
    Sleep(Duration),
    Cut,
    Partition,
    Heal,
    Kill(WorkerId),
    Restart(WorkerId),
}

/// A worker, through all its restarts. As text it is a letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Default)]
pub(crate) struct WorkerId(pub(crate) usize);

/// Text that is not a [`Script`], or not a [`Tuning`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ScriptError {
    pub(super) line: usize,
    pub(super) problem: String,
}

impl WorkerId {
    pub(crate) const MOST: usize = 8;
}

impl FromStr for WorkerId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = (0..Self::MOST).map(Self);
        all.find(|worker| worker.to_string() == text).ok_or("a worker is a letter from a to h")
    }
}

impl Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", char::from(b'a' + self.0 as u8))
    }
}

impl Script {
    /// The workers up to the last that it names.
    pub(crate) fn workers(&self) -> impl Iterator<Item = WorkerId> + use<> {
        let last = |step: &Step| match step {
            Step::Tell(worker, Command::Dial(.., target)) => Some(*worker.max(target)),
            Step::Tell(worker, _) | Step::Kill(worker) | Step::Restart(worker) => Some(*worker),
            _ => None,
        };
        (0..self.steps.iter().filter_map(last).max().map_or(0, |last| last.0 + 1)).map(WorkerId)
    }

    fn add_line(&mut self, line: &str) -> Result<(), String> {
        let mut words = Words::new(line);
        let step = match words.word("the step")? {
            "seed" => {
                self.seed = words.next("the seed")?;
                return words.finish(());
            }
            "tuning" => {
                return Tuning::read(&line["tuning".len()..]).map(|tuning| self.tuning = tuning);
            }
            "network" => {
                self.network = NetworkFaults::parse(&mut words)?;
                return words.finish(());
            }
            "sleep" => match words.next("the time")? {
                Time(time) if time <= LONGEST_SLEEP => Step::Sleep(time),
                _ => return Err(format!("the longest sleep is {}", Time(LONGEST_SLEEP))),
            },
            "cut" => Step::Cut,
            "partition" => Step::Partition,
            "heal" => Step::Heal,
            "kill" => Step::Kill(words.next("the worker")?),
            "restart" => Step::Restart(words.next("the worker")?),
            word => {
                let (worker, command) =
                    line.split_once(':').ok_or_else(|| format!("{word:?} is not a step"))?;
                self.steps.push(Step::Tell(worker.trim().parse()?, command.parse()?));
                return Ok(());
            }
        };
        words.finish(step).map(|step| self.steps.push(step))
    }
}

impl FromStr for Script {
    type Err = ScriptError;

    fn from_str(text: &str) -> Result<Self, ScriptError> {
        let mut script = Self::default();
        for (line, text) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            match text.split('#').next().unwrap_or_default().trim() {
                "" => {}
                text => script.add_line(text).map_err(|problem| ScriptError { line, problem })?,
            }
        }
        Ok(script)
    }
}

impl Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "seed {}", self.seed)?;
        if self.tuning != Tuning::default() {
            writeln!(f, "tuning {}", self.tuning)?;
        }
        if self.network != NetworkFaults::default() {
            writeln!(f, "network{}", self.network)?;
        }
        self.steps.iter().try_for_each(|step| writeln!(f, "{step}"))
    }
}

impl Step {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Tell(_, command) => command.name(),
            other => other.into(),
        }
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tell(worker, command) => write!(f, "{worker}: {command}"),
            Self::Sleep(time) => write!(f, "sleep {}", Time(*time)),
            Self::Kill(worker) | Self::Restart(worker) => write!(f, "{} {worker}", self.name()),
            Self::Cut | Self::Partition | Self::Heal => f.write_str(self.name()),
        }
    }
}

impl NetworkFaults {
    fn parse(words: &mut Words<'_>) -> Result<Self, String> {
        let delay = words.time("delay")?.unwrap_or_default();
        if delay > LONGEST_DELAY {
            return Err(format!("the longest delay is {}", Time(LONGEST_DELAY)));
        }
        Ok(Self {
            delay,
            partial_io: words.flag("partial-io"),
            direct_rma: words.flag("direct-rma"),
            encrypted: words.flag("encrypted"),
            shared_memory: words.flag("shared-memory"),
            buffer_bytes: words.optional("buffer")?,
            cut_every: words.optional("cut-every")?.map(|Between(bytes)| bytes),
            hold_every: words.optional("hold-every")?.map(|Between(bytes)| bytes),
        })
    }
}

impl Display for NetworkFaults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.delay.is_zero() {
            write!(f, " delay={}", Time(self.delay))?;
        }
        self.buffer_bytes.iter().try_for_each(|bytes| write!(f, " buffer={bytes}"))?;
        self.cut_every.iter().try_for_each(|bytes| write!(f, " cut-every={bytes:?}"))?;
        self.hold_every.iter().try_for_each(|bytes| write!(f, " hold-every={bytes:?}"))?;
        write_flags(
            f,
            &[
                ("partial-io", self.partial_io),
                ("direct-rma", self.direct_rma),
                ("encrypted", self.encrypted),
                ("shared-memory", self.shared_memory),
            ],
        )
    }
}
