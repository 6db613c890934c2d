//! What a suite declares: pieces of work, their contenders and their targets.

use anyhow::Result;

use crate::cores::Placement;
use crate::{Metric, Sample};

/// The name and the body of a process that [`Child::role`](crate::Child::role) starts.
pub type Role = (&'static str, fn() -> Result<()>);

/// Pieces of work that belong together.
pub struct Suite {
    /// As typed after `cargo xtask bench`.
    pub name: &'static str,
    /// Lists the work. It starts nothing, since a filter may leave any of it out.
    pub works: fn(Effort) -> Vec<Work>,
    /// The processes that its contenders start. Other suites may use the same names.
    pub roles: &'static [Role],
}

/// How much work a run does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Enough to see that everything runs.
    Quick,
    /// Enough for figures that can be published.
    Full,
}

impl Effort {
    /// Whichever of the two applies.
    pub fn pick<T>(self, quick: T, full: T) -> T {
        if self == Self::Quick { quick } else { full }
    }
}

/// One job that several contenders do. It is dropped, with whatever its contenders kept between
/// rounds, before the next one starts.
pub struct Work {
    pub(crate) name: String,
    pub(crate) notes: Vec<String>,
    pub(crate) contenders: Vec<Contender>,
    pub(crate) targets: Vec<Target>,
    pub(crate) most_rounds: usize,
    pub(crate) placement: Placement,
    pub(crate) plotted: Option<(String, usize)>,
}

pub(crate) struct Contender {
    pub(crate) name: String,
    pub(crate) turn: Box<dyn FnMut() -> Result<Sample>>,
}

impl Work {
    /// Work with no contenders yet.
    pub fn new(name: impl Into<String>) -> Self {
        let (name, (notes, contenders, targets)) = (name.into(), Default::default());
        let (most_rounds, placement) = (usize::MAX, Placement::Anywhere);
        Self { name, notes, contenders, targets, most_rounds, placement, plotted: None }
    }

    /// Adds a contender, whose `turn` is called once a round. Ratios are shown for the first
    /// contender against each of the others, so Ferrow goes first.
    pub fn contender(
        mut self,
        name: impl Into<String>,
        turn: impl FnMut() -> Result<Sample> + 'static,
    ) -> Self {
        self.contenders.push(Contender { name: name.into(), turn: Box::new(turn) });
        self
    }

    /// Adds a target, which is reported as met or missed.
    pub fn target(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    /// Adds something that a reader needs to judge the figures, such as a peer's settings.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }

    /// Makes this the point at `size` on the chart called `curve`.
    pub fn plotted(self, curve: String, size: usize) -> Self {
        Self { plotted: Some((curve, size)), ..self }
    }

    /// Pins each side of every contender to a core of its own, and reports near and far cores apart.
    pub(crate) fn pinned(self) -> Self {
        Self { placement: Placement::TwoCores, ..self }
    }

    /// Pins both sides of every contender to the same core.
    pub(crate) fn on_one_core(self) -> Self {
        Self { placement: Placement::OneCore, ..self }
    }

    /// Limits the rounds of work that is slow and steady.
    pub fn at_most_rounds(mut self, rounds: usize) -> Self {
        self.most_rounds = rounds;
        self
    }
}

/// A bound on a contender's median, or on the median of its round-by-round ratio to another.
#[derive(Clone, Debug)]
pub struct Target {
    pub(crate) metric: Metric,
    pub(crate) contender: String,
    pub(crate) is_floor: bool,
    pub(crate) bound: f64,
    pub(crate) baselines: Vec<String>,
}

impl Target {
    /// `contender` must reach `bound`.
    pub fn at_least(metric: Metric, contender: &str, bound: f64) -> Self {
        Self { metric, contender: contender.into(), is_floor: true, bound, baselines: Vec::new() }
    }

    /// `contender` must not pass `bound`.
    pub fn at_most(metric: Metric, contender: &str, bound: f64) -> Self {
        Self { is_floor: false, ..Self::at_least(metric, contender, bound) }
    }

    /// Makes the bound a multiple of what the contender named `baseline` measured.
    pub fn times(self, baseline: &str) -> Self {
        self.times_best([baseline])
    }

    /// Makes the bound a multiple of what the best of these contenders measured.
    pub fn times_best<'a>(self, baselines: impl IntoIterator<Item = &'a str>) -> Self {
        Self { baselines: baselines.into_iter().map(String::from).collect(), ..self }
    }
}
