//! Finding the ranks that have died, for which Slurm's barrier would wait until the time limit.
//!
//! Only a task's own node knows that it has ended, and no other rank may be there. So a rank that
//! has waited long runs `scontrol listpids` on every node, as a step beside its own.

use std::collections::BTreeSet;
use std::env;
use std::process::{Command, Stdio};
use std::time::Duration;

use ferrow_oob::Error;

use crate::rank::variable;

/// The ranks ask in turn, this far apart. Each later round takes twice as long as the last.
const TURN: Duration = Duration::from_secs(10);
/// A node that is slow to start its tasks looks like one that has lost them, but not for this long.
const CONFIRMATION: Duration = Duration::from_secs(3);
/// How many ranks an error names.
const NAMED: usize = 8;

/// The step of which this process is a task.
pub(super) struct Step {
    rank: u32,
    size: u32,
}

impl Step {
    /// It is `None` unless the job's ranks are a step's tasks.
    pub(super) fn of(rank: u32, size: u32) -> Option<Self> {
        let is_task = variable("SLURM_PROCID") == rank.to_string()
            && variable("SLURM_STEP_NUM_TASKS") == size.to_string();
        is_task.then_some(Self { rank, size })
    }

    /// Waits with `is_over` until that says yes, or returns an error that names the dead.
    pub(super) fn watch(
        &self,
        is_over: &mut dyn FnMut(Duration) -> Result<bool, Error>,
    ) -> Result<Option<Error>, Error> {
        let (mut wait, mut round) = (TURN * (self.rank + 1), TURN * self.size);
        let mut suspects = BTreeSet::new();
        while !is_over(wait)? {
            let ended = self.ended().unwrap_or_default();
            let dead = Vec::from_iter(ended.intersection(&suspects).copied());
            if !dead.is_empty() {
                return Ok(Some(loss(&dead)));
            }
            wait = if ended.is_empty() { round } else { CONFIRMATION };
            (round, suspects) = (round.saturating_mul(2), ended);
        }
        Ok(None)
    }

    /// The ranks whose tasks do not run, if every node answers.
    fn ended(&self) -> Option<BTreeSet<u32>> {
        let (job, nodes) = (variable("SLURM_JOB_ID"), variable("SLURM_STEP_NUM_NODES"));
        let mut srun = Command::new("srun");
        // srun would take what describes this task for its own options.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            let is_option = ["SLURM_", "SRUN_", "PMI"].iter().any(|it| text.starts_with(it));
            if is_option && !text.starts_with("SLURM_CONF") {
                srun.env_remove(name);
            }
        }
        srun.args(["--overlap", "--mpi=none", "--immediate=10", "--time=1", "--label"])
            .args(["--job-name=ferrow-join", "--kill-on-bad-exit=0", "--jobid", &job])
            .args(["--nodes", &nodes, "--ntasks", &nodes, "--ntasks-per-node=1"])
            .args(["--nodelist", &variable("SLURM_STEP_NODELIST")])
            .args(["scontrol", "listpids", &format!("{job}.{}", variable("SLURM_STEP_ID"))]);
        let output = srun.stdin(Stdio::null()).output().ok()?;
        let said = [output.stdout, output.stderr].concat();
        let running = running(&String::from_utf8_lossy(&said), nodes.parse().ok()?)?;
        let is_sane = running.contains(&self.rank);
        is_sane.then(|| (0..self.size).filter(|it| !running.contains(it)).collect())
    }
}

/// The ranks in the labelled output of `scontrol listpids`, if that is from all `nodes`.
fn running(output: &str, nodes: usize) -> Option<BTreeSet<u32>> {
    let (mut answered, mut ranks) = (BTreeSet::new(), BTreeSet::new());
    for (label, line) in output.lines().filter_map(|line| line.split_once(':')) {
        let Ok(node) = label.trim().parse::<u32>() else { continue };
        // The columns are PID, JOBID, STEPID, LOCALID and GLOBALID.
        let rank = line.split_whitespace().nth(4).and_then(|it| it.parse::<u32>().ok());
        if line.contains("does not exist on") {
            answered.insert(node);
        } else if let Some(rank) = rank {
            answered.insert(node);
            ranks.insert(rank);
        }
    }
    (answered.len() == nodes).then_some(ranks)
}

fn loss(dead: &[u32]) -> Error {
    let named = Vec::from_iter(dead.iter().take(NAMED).map(u32::to_string)).join(", ");
    Error::CannotJoin(match dead.len() {
        1 => format!("rank {named} has ended without joining"),
        2..=NAMED => format!("ranks {named} have ended without joining"),
        count => format!("ranks {named} and {} more have ended without joining", count - NAMED),
    })
}

/// The error for a task that `srun` has started with no process management interface.
pub(super) fn without_pmi() -> Option<Error> {
    let advice = "srun started this process without PMI; give it --mpi=pmix or --mpi=pmi2";
    (!variable("SLURM_STEP_NUM_TASKS").is_empty()).then(|| Error::NotAvailable(advice.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_NODES: &str = "\
 0: PID      JOBID    STEPID   LOCALID GLOBALID
 0: 8811     2        0        0       0
 0: 8813     2        0        2       2
 0: 8842     2        0        -       -
 1: PID      JOBID    STEPID   LOCALID GLOBALID
 1: 8816     2        0        0       3
";

    #[test]
    fn a_node_that_no_longer_has_the_step_has_answered() {
        let rest = " 2: StepId=2.0 does not exist on node (null).\nsrun: error: node-3: task 2";
        assert_eq!(running(&format!("{TWO_NODES}{rest}"), 3), Some([0, 2, 3].into()));
    }

    #[test]
    fn nobody_is_taken_for_dead_because_a_node_cannot_say() {
        for rest in
            ["", " 2: PID JOBID STEPID LOCALID GLOBALID\n 2: Unable to connect to slurmstepd"]
        {
            assert_eq!(running(&format!("{TWO_NODES}{rest}"), 3), None);
        }
    }
}
