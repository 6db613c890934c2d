//! Medians, spread, ratios and verdicts, as text and as JSON.

use std::fmt;

use serde::Serialize;

use crate::distance::Kind;
use crate::rounds::{Turn, Turns};
use crate::sample::quantile;
use crate::{Metric, Target, Work};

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
    /// The number of each of `rounds`.
    #[serde(skip)]
    numbers: Vec<usize>,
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
    /// One report, or one for each kind of cores that pinned work ran on.
    pub(crate) fn all(suite: &'static str, work: &Work, turns: &[Turns]) -> Vec<Self> {
        let taken = turns.iter().flat_map(|turns| match turns {
            Turns::Taken(turns) => &turns[..],
            _ => &[],
        });
        let kinds = Kind::all(taken.filter_map(|turn| turn.line_us).collect());
        if kinds.is_empty() {
            return vec![Self::new(suite, work, turns, None)];
        }
        kinds.iter().map(|kind| Self::new(suite, work, turns, Some(kind))).collect()
    }

    fn new(suite: &'static str, work: &Work, turns: &[Turns], kind: Option<&Kind>) -> Self {
        let (mut figures, mut missing, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for (contender, turns) in work.contenders.iter().zip(turns) {
            match turns {
                Turns::Taken(turns) => {
                    let of_kind =
                        turns.iter().filter(|it| kind.is_none_or(|kind| kind.has(it.line_us)));
                    figures.extend(Figure::all(&contender.name, &of_kind.collect::<Vec<_>>()));
                }
                Turns::Missing(error) => missing.push(format!("{}: {error:#}", contender.name)),
                Turns::Failed(error) => failed.push(format!("{}: {error:#}", contender.name)),
            }
        }
        let name = kind.map_or(work.name.clone(), |kind| kind.title(&work.name));
        let notes = kind.map(Kind::note).into_iter().chain(work.notes.clone()).collect();
        let (targets, plotted) = (Vec::new(), work.plotted.clone());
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
        let Target { metric, contender, is_floor, bound, baselines } = target;
        let ours = self.figure(contender, metric);
        let ratio = |name: &str| Some(ours?.over(self.figure(name, metric)?));
        let absent: Vec<_> =
            baselines.iter().map(|it| &**it).filter(|it| ratio(it).is_none()).collect();
        let ratios = baselines.iter().filter_map(|name| Some((ratio(name)?, name)));
        let sign = if *is_floor { 1.0 } else { -1.0 };
        let (measured, limit) = match ratios.min_by(|a, b| (sign * a.0).total_cmp(&(sign * b.0))) {
            None if baselines.is_empty() => (ours.map(|ours| ours.median), short(*bound)),
            None => (None, format!("{bound}× {}", baselines.join(" and "))),
            Some((ratio, best)) => {
                let mut limit = format!("{bound}× {best}");
                if baselines.len() > 1 {
                    limit += &format!(", the best of {}", baselines.len() - absent.len());
                }
                if !absent.is_empty() {
                    limit += &format!(" without {}", absent.join(" and "));
                }
                (Some(ratio), limit)
            }
        };
        let met = measured.map(|value| if *is_floor { value >= *bound } else { value <= *bound });
        let side = if *is_floor { "at least" } else { "at most" };
        Verdict {
            target: format!("{} of {contender} {side} {limit}", metric.0),
            measured,
            // A peer that is absent might have been the best.
            met: met.filter(|met| !met || absent.is_empty()),
            is_ratio: !baselines.is_empty(),
        }
    }
}

impl Figure {
    fn all(contender: &str, turns: &[&Turn]) -> impl Iterator<Item = Self> {
        turns.iter().take(1).flat_map(|first| &first.sample.0).map(|(metric, _)| {
            let (numbers, rounds): (_, Vec<f64>) =
                turns.iter().filter_map(|it| Some((it.round, it.sample.get(metric)?))).unzip();
            let (contender, median) = (contender.into(), quantile(&rounds, 0.5));
            Self { contender, metric: metric.clone(), rounds, numbers, median, ratio: None }
        })
    }

    /// Ratios are taken within a round, where both saw the machine in the same state. If the two
    /// never had this kind of cores in the same round, their medians are compared.
    fn over(&self, other: &Self) -> f64 {
        let theirs = |number| Some(other.rounds[other.numbers.binary_search(number).ok()?]);
        let ours = self.numbers.iter().zip(&self.rounds);
        let ratios: Vec<f64> = ours.filter_map(|(number, it)| Some(it / theirs(number)?)).collect();
        if ratios.is_empty() { self.median / other.median } else { quantile(&ratios, 0.5) }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.suite, self.name)?;
        let width = self.figures.iter().map(|it| it.contender.chars().count()).max().unwrap_or(0);
        for Figure { contender, metric, rounds, median, ratio, .. } in &self.figures {
            let spread = [0.0, 1.0].map(|share| short(quantile(rounds, share))).join(" to ");
            let spread = format!("{spread}, n={}", rounds.len());
            let ratio = ratio.map(|it| format!("{} is {it:.2}×", self.figures[0].contender));
            let (median, metric, ratio) = (short(*median), &metric.0, ratio.unwrap_or_default());
            let line = format!("{contender:width$} {median:>9} {metric:12} {spread:24} {ratio}");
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
        let outcome = match self.met {
            Some(true) => "met",
            Some(false) => "MISSED",
            None => "incomplete",
        };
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
