//! The command line, and the rounds.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;

use crate::child::RUNNING_SUITE;
use crate::report::Report;
use crate::rounds::take_turns;
use crate::{Effort, Suite, plot, suites};

/// Runs Ferrow, its peers and the physical limit on the same work.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    /// The suite to run [default: all]
    suite: Option<String>,
    /// Do less work, in fewer rounds
    #[arg(long)]
    quick: bool,
    /// Also write every figure to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the sweeps as SVG files in this folder
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// Run only the work whose name contains this, in any case
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// How many turns each contender gets [default: 7, or 2 with --quick]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    #[arg(long, hide = true, requires = "suite")]
    role: Option<String>,
    /// A role that stands in for a program reads these itself.
    #[arg(last = true, hide = true, requires = "role")]
    _of_role: Vec<std::ffi::OsString>,
}

/// Runs what the command line asks for. A missed target is a result; a failed contender, an error.
pub fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let suites = choose(arguments.suite.as_deref())?;
    if let Some(role) = &arguments.role {
        let (_, body) = suites[0].roles.iter().find(|(name, _)| name == role).context("no role")?;
        return body().with_context(|| format!("the {role} process failed"));
    }

    let effort = if arguments.quick { Effort::Quick } else { Effort::Full };
    let rounds = arguments.rounds.unwrap_or(effort.pick(2, 7)).into();
    let filter = arguments.filter.as_deref().unwrap_or_default().to_lowercase();
    let mut reports = Vec::new();
    save(&arguments, &reports)?;
    for suite in suites {
        *RUNNING_SUITE.lock() = suite.name;
        for mut work in (suite.works)(effort) {
            if work.name.to_lowercase().contains(&filter) {
                let turns = take_turns(&mut work, rounds)?;
                for report in Report::all(suite.name, &work, &turns) {
                    writeln!(io::stdout(), "{report}")?;
                    reports.push(report);
                }
                save(&arguments, &reports)?;
            }
        }
    }
    ensure!(!reports.is_empty(), "no work has {filter:?} in its name");
    if let Some(folder) = &arguments.plots {
        plot::draw_all(&reports, folder)?;
    }
    writeln!(io::stdout(), "{}", Report::tally(&reports))?;
    ensure!(!reports.iter().any(Report::has_failure), "a contender failed; see above");
    Ok(())
}

fn choose(name: Option<&str>) -> Result<&'static [Suite]> {
    let Some(name) = name else { return Ok(suites::ALL) };
    match suites::ALL.iter().find(|suite| suite.name == name) {
        Some(suite) => Ok(std::slice::from_ref(suite)),
        None => {
            let names: Vec<_> = suites::ALL.iter().map(|suite| suite.name).collect();
            bail!("there is no suite {name:?}; the suites are: {}", names.join(", "))
        }
    }
}

fn save(arguments: &Arguments, reports: &[Report]) -> Result<()> {
    let Some(path) = &arguments.json else { return Ok(()) };
    let cores = std::thread::available_parallelism()?;
    let all = serde_json::json!({
        "version": 1, "quick": arguments.quick, "cores": cores, "work": reports,
    });
    fs::write(path, format!("{all:#}\n")).with_context(|| format!("cannot write {path:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rounds::{Turn, Turns};
    use crate::{Child, Metric, Sample, Target, Work};
    use std::{cell::RefCell, process::Command, rc::Rc};

    fn rates(rates: [f64; 3]) -> impl FnMut() -> Result<Sample> {
        let mut rates = rates.into_iter();
        move || Ok(Sample::new().with(Metric::ROWS, rates.next().unwrap()))
    }

    fn report(mut work: Work) -> Report {
        let turns = take_turns(&mut work, 3).unwrap();
        Report::all("test", &work, &turns).remove(0)
    }

    #[test]
    fn contenders_are_interleaved_and_take_turns_to_go_first() {
        let order = Rc::new(RefCell::new(String::new()));
        report(["a", "b"].into_iter().fold(Work::new("order"), |work, name| {
            let order = Rc::clone(&order);
            work.contender(name, move || {
                order.borrow_mut().push_str(name);
                Ok(Sample::new())
            })
        }));
        assert_eq!(*order.borrow(), "abbaab");
    }

    #[test]
    fn a_target_is_met_or_missed_by_the_median_ratio() {
        let work = Work::new("read")
            .contender("ours", rates([2e6, 4e6, 90e6]))
            .contender("theirs", rates([1e6, 2e6, 1e6]))
            .target(Target::at_least(Metric::ROWS, "ours", 2.0).times("theirs"))
            .target(Target::at_least(Metric::ROWS, "ours", 2.1).times("theirs"))
            .target(Target::at_most(Metric::ROWS, "ours", 3e6));
        let text = report(work).to_string();
        assert!(text.contains("met: rows/s of ours at least 2× theirs; measured 2.00×"), "{text}");
        assert!(text.contains("MISSED: rows/s of ours at least 2.1× theirs"), "{text}");
        assert!(text.contains("MISSED: rows/s of ours at most 3.00 M; measured 4.00 M"), "{text}");
    }

    #[test]
    fn a_target_is_held_against_the_best_peer_and_is_not_met_without_one_of_them() {
        let floor = |bound| Target::at_least(Metric::ROWS, "ours", bound);
        let work = Work::new("read")
            .contender("ours", rates([4.0; 3]))
            .contender("slow", rates([1.0; 3]))
            .contender("fast", rates([2.0; 3]))
            .target(floor(3.0).times_best(["slow", "fast"]))
            .target(floor(2.0).times_best(["slow", "fast", "absent"]));
        let text = report(work).to_string();
        assert!(text.contains("MISSED: rows/s of ours at least 3× fast, the best of 2;"), "{text}");
        assert!(text.contains("incomplete: rows/s of ours at least 2× fast"), "{text}");
        assert!(text.contains("without absent; measured 2.00×"), "{text}");
    }

    #[test]
    fn near_turns_are_never_compared_with_far_ones() {
        let turns = |turns: [(f64, f64); 3]| {
            let turn = |(round, (rate, line_us))| Turn {
                round,
                sample: Sample::new().with(Metric::ROWS, rate),
                line_us: Some(line_us),
            };
            Turns::Taken(turns.into_iter().enumerate().map(turn).collect())
        };
        let work = Work::new("read")
            .contender("ours", rates([0.0; 3]))
            .contender("theirs", rates([0.0; 3]))
            .target(Target::at_least(Metric::ROWS, "ours", 1.0).times("theirs"));
        let ours = turns([(30.0, 0.1), (5.0, 0.4), (2.0, 0.4)]);
        let theirs = turns([(1.0, 0.4), (10.0, 0.1), (4.0, 0.4)]);
        let reports = Report::all("test", &work, &[ours, theirs]);
        let [near, far] = [0, 1].map(|at| reports[at].to_string());
        assert!(near.contains("read, near cores") && near.contains("measured 3.00×"), "{near}");
        assert!(far.contains("read, far cores") && far.contains("measured 0.50×"), "{far}");
    }

    #[test]
    fn a_missing_peer_is_named_and_its_target_is_not_judged() {
        let absent = || Child::program(&mut Command::new("/no/peer"), "get peer")?.result();
        let work = Work::new("read")
            .contender("ours", rates([1.0; 3]))
            .contender("peer", absent)
            .target(Target::at_least(Metric::ROWS, "ours", 1.0).times("peer"));
        let missing = report(work);
        let text = missing.to_string();
        assert!(text.contains("/no/peer is missing; install it with `get peer`"), "{text}");
        assert!(text.contains("not measured: rows/s") && !missing.has_failure(), "{text}");
        assert!(report(Work::new("read").contender("ours", || bail!("wrong bytes"))).has_failure());
    }
}
