//! Medians, spread, ratios and verdicts, as text and as JSON.

use std::fmt;

use serde::Serialize;

use crate::sample::quantile;
use crate::{Metric, Sample, Target, Work};

/// What came of one contender's turns.
pub(crate) enum Turns {
    Taken(Vec<Sample>),
    Missing(anyhow::Error),
    Failed(anyhow::Error),
}

#[derive(Serialize)]
pub(crate) struct Report {
    suite: &'static str,
    name: String,
    notes: Vec<String>,
    figures: Vec<Figure>,
    missing: Vec<String>,
    failed: Vec<String>,
    targets: Vec<Verdict>,
    #[serde(skip)]
    pub(crate) plotted: Option<(String, usize)>,
}

#[derive(Serialize)]
struct Figure {
    contender: String,
    metric: Metric,
    rounds: Vec<f64>,
    median: f64,
    /// The first contender's figure over this one.
    ratio: Option<f64>,
}

#[derive(Serialize)]
struct Verdict {
    target: String,
    measured: Option<f64>,
    met: Option<bool>,
    is_ratio: bool,
}

impl Report {
    pub(crate) fn new(suite: &'static str, work: &Work, turns: &[Turns]) -> Self {
        let (mut figures, mut missing, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for (contender, turns) in work.contenders.iter().zip(turns) {
            match turns {
                Turns::Taken(samples) => figures.extend(Figure::all(&contender.name, samples)),
                Turns::Missing(error) => missing.push(format!("{}: {error:#}", contender.name)),
                Turns::Failed(error) => failed.push(format!("{}: {error:#}", contender.name)),
            }
        }
        let (name, notes, plotted) = (work.name.clone(), work.notes.clone(), work.plotted.clone());
        let targets = Vec::new();
        let mut report = Self { suite, name, notes, figures, missing, failed, targets, plotted };
        for index in 0..report.figures.len() {
            let (first, figure) = (&work.contenders[0].name, &report.figures[index]);
            let ours = report.figure(first, &figure.metric).filter(|_| *first != figure.contender);
            report.figures[index].ratio = ours.map(|ours| ours.over(figure));
        }
        report.targets = work.targets.iter().map(|target| report.judge(target)).collect();
        report
    }

    pub(crate) fn has_failure(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Each figure's contender, unit and median.
    pub(crate) fn medians(&self) -> impl Iterator<Item = (&str, &str, f64)> {
        self.figures.iter().map(|it| (&*it.contender, &*it.metric.0, it.median))
    }

    pub(crate) fn tally(reports: &[Self]) -> String {
        let verdicts = || reports.iter().flat_map(|report| &report.targets);
        let [met, missed, open] = [Some(true), Some(false), None]
            .map(|outcome| verdicts().filter(|verdict| verdict.met == outcome).count());
        format!("Targets: {met} met, {missed} missed, {open} not measured")
    }

    fn figure(&self, contender: &str, metric: &Metric) -> Option<&Figure> {
        self.figures.iter().find(|it| it.contender == contender && it.metric == *metric)
    }

    fn judge(&self, target: &Target) -> Verdict {
        let Target { metric, contender, is_floor, bound, baseline } = target;
        let ours = self.figure(contender, metric);
        let (measured, limit) = match baseline {
            Some(baseline) => {
                let pair = ours.zip(self.figure(baseline, metric));
                (pair.map(|(ours, theirs)| ours.over(theirs)), format!("{bound}× {baseline}"))
            }
            None => (ours.map(|ours| ours.median), short(*bound)),
        };
        let side = if *is_floor { "at least" } else { "at most" };
        Verdict {
            target: format!("{} of {contender} {side} {limit}", metric.0),
            measured,
            met: measured.map(|value| if *is_floor { value >= *bound } else { value <= *bound }),
            is_ratio: baseline.is_some(),
        }
    }
}

impl Figure {
    fn all(contender: &str, samples: &[Sample]) -> impl Iterator<Item = Self> {
        samples.iter().take(1).flat_map(|first| &first.0).map(|(metric, _)| {
            let rounds: Vec<f64> = samples.iter().filter_map(|it| it.get(metric)).collect();
            let median = quantile(&rounds, 0.5);
            Self {
                contender: contender.into(),
                metric: metric.clone(),
                rounds,
                median,
                ratio: None,
            }
        })
    }

    /// Ratios are taken within a round, where both saw the machine in the same state.
    fn over(&self, other: &Self) -> f64 {
        let ratios: Vec<f64> = self.rounds.iter().zip(&other.rounds).map(|(a, b)| a / b).collect();
        quantile(&ratios, 0.5)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.suite, self.name)?;
        let width = self.figures.iter().map(|it| it.contender.chars().count()).max().unwrap_or(0);
        for Figure { contender, metric, rounds, median, ratio } in &self.figures {
            let spread = [0.0, 1.0].map(|share| short(quantile(rounds, share))).join(" to ");
            let ratio = ratio.map(|it| format!("{} is {it:.2}×", self.figures[0].contender));
            let (median, metric, ratio) = (short(*median), &metric.0, ratio.unwrap_or_default());
            let line = format!("{contender:width$} {median:>9} {metric:12} {spread:20} {ratio}");
            writeln!(f, "  {}", line.trim_end())?;
        }
        let remarks = [("note", &self.notes), ("not run", &self.missing), ("FAILED", &self.failed)];
        for (label, lines) in remarks {
            lines.iter().try_for_each(|line| writeln!(f, "  {label}: {line}"))?;
        }
        self.targets.iter().try_for_each(|verdict| writeln!(f, "  {verdict}"))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(value) = self.measured else { return write!(f, "not measured: {}", self.target) };
        let outcome = if self.met == Some(true) { "met" } else { "MISSED" };
        let value = if self.is_ratio { format!("{value:.2}×") } else { short(value) };
        write!(f, "{outcome}: {}; measured {value}", self.target)
    }
}

/// Three significant digits, with a decimal prefix.
pub(crate) fn short(value: f64) -> String {
    let mut prefixes = [(1e9, " G"), (1e6, " M"), (1e3, " k")].into_iter();
    let (scale, prefix) = prefixes.find(|&(scale, _)| value >= scale).unwrap_or((1.0, ""));
    let value = value / scale;
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&step| value < step).count();
    format!("{value:.decimals$}{prefix}")
}
