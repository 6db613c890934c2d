//! Making a failing script short.

use super::text::{Command, Step, Verb};
use super::{Script, Tuning};

const SIMPLER_SETTINGS: [fn(&mut Script); 9] = [
    |script| script.weather.cut_every = None,
    |script| script.weather.hold_every = None,
    |script| script.weather.buffer_bytes = None,
    |script| script.weather.partial_io = false,
    |script| script.weather.direct_rma = false,
    |script| script.weather.delay = Default::default(),
    |script| script.tuning.short_timeouts = false,
    |script| script.tuning.queue_bytes = Tuning::default().queue_bytes,
    |script| script.tuning.window_bytes = Tuning::default().window_bytes,
];

const SIMPLER_VERBS: [fn(&mut Verb); 3] = [
    |verb| {
        if let Verb::Send(burst) = verb {
            burst.count = burst.count.div_ceil(2);
        }
    },
    |verb| match verb {
        Verb::Send(burst) => burst.bytes /= 2,
        Verb::Write(span) => span.bytes /= 2,
        _ => {}
    },
    |verb| {
        if let Verb::Send(burst) = verb {
            (burst.owned, burst.silent) = (false, false);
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
            for simplify in SIMPLER_VERBS {
                let change = |script: &mut Script| {
                    if let Step::Tell(_, Command::On(_, verb)) = &mut script.steps[at] {
                        simplify(verb);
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
