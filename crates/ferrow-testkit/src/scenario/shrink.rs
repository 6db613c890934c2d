//! Making a failing script short.

use super::text::{Action, Command, Script, Step, Tuning};

const SIMPLER_SETTINGS: [fn(&mut Script); 11] = [
    |script| script.network.cut_every = None,
    |script| script.network.hold_every = None,
    |script| script.network.buffer_bytes = None,
    |script| script.network.partial_io = false,
    |script| script.network.direct_rma = false,
    |script| script.network.encrypted = false,
    |script| script.network.shared_memory = false,
    |script| script.network.delay = Default::default(),
    |script| script.tuning.short_timeouts = false,
    |script| script.tuning.queue_bytes = Tuning::default().queue_bytes,
    |script| script.tuning.window_bytes = Tuning::default().window_bytes,
];

const SIMPLER_ACTIONS: [fn(&mut Action); 4] = [
    |action| {
        if let Action::Send(burst) = action {
            burst.count = burst.count.div_ceil(2);
        }
    },
    |action| match action {
        Action::Send(burst) => burst.bytes /= 2,
        Action::Write(span) => span.bytes /= 2,
        _ => {}
    },
    |action| {
        if let Action::Send(burst) = action {
            (burst.owned, burst.silent) = (false, false);
        }
    },
    |action| {
        if let Action::Send(burst) = action {
            burst.lent = false;
        }
    },
];

/// Offers ever simpler scripts to `fails`, until none of them does or it answers `None`.
pub(super) fn minimize(
    mut best: Script,
    mut fails: impl FnMut(&Script) -> Option<bool>,
) -> Option<()> {
    let mut attempt = |best: &mut Script, change: &dyn Fn(&mut Script)| {
        let mut candidate = best.clone();
        change(&mut candidate);
        let is_better = candidate != *best && fails(&candidate)?;
        if is_better {
            *best = candidate;
        }
        Some(is_better)
    };
    loop {
        let before = best.clone();
        let halves = std::iter::successors(Some(best.steps.len()), |it| Some(it / 2));
        for length in halves.take_while(|length| *length > 0) {
            let mut at = 0;
            while at < best.steps.len() {
                let run = at..best.steps.len().min(at + length);
                if !attempt(&mut best, &|script| drop(script.steps.drain(run.clone())))? {
                    at += length;
                }
            }
        }
        for simplify in SIMPLER_SETTINGS {
            attempt(&mut best, &simplify)?;
        }
        for at in 0..best.steps.len() {
            for simplify in SIMPLER_ACTIONS {
                let change = |script: &mut Script| {
                    if let Step::Tell(_, Command::On(_, action)) = &mut script.steps[at] {
                        simplify(action);
                    }
                };
                while attempt(&mut best, &change)? {}
            }
        }
        if best == before {
            return Some(());
        }
    }
}
