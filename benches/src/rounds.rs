//! The contenders' turns.

use anyhow::Result;

use crate::cores::{Pair, RUNNING_PAIR};
use crate::distance::{line_us, steady};
use crate::work::Contender;
use crate::{Missing, Sample, Work};

/// How often a turn is tried while its cores keep being moved. After that it counts for no kind.
const MOST_TRIES: usize = 3;

/// What came of one contender's turns.
pub(crate) enum Turns {
    Taken(Vec<Turn>),
    Missing(anyhow::Error),
    Failed(anyhow::Error),
}

pub(crate) struct Turn {
    pub(crate) round: usize,
    pub(crate) sample: Sample,
    /// A bare cache line's round trip between its cores, if it was pinned to two that stayed put.
    pub(crate) line_us: Option<f64>,
}

/// Each round starts with another contender, so that none always runs in the same one's wake.
/// Pinned work has all of its rounds on each pair of cores.
pub(crate) fn take_turns(work: &mut Work, rounds: usize) -> Result<Vec<Turns>> {
    let (count, pairs) = (work.contenders.len(), work.placement.pairs()?);
    let mut all: Vec<_> = (0..count).map(|_| Turns::Taken(Vec::new())).collect();
    for round in 0..rounds.min(work.most_rounds) * pairs.len() {
        let (first, pair) = (round / pairs.len(), pairs[round % pairs.len()]);
        for index in (0..count).map(|place| (place + first) % count) {
            let Turns::Taken(turns) = &mut all[index] else { continue };
            match take_turn(&mut work.contenders[index], pair) {
                Ok((sample, line_us)) => turns.push(Turn { round, sample, line_us }),
                Err(error) if error.is::<Missing>() => all[index] = Turns::Missing(error),
                Err(error) => all[index] = Turns::Failed(error),
            }
        }
    }
    Ok(all)
}

fn take_turn(contender: &mut Contender, pair: Option<Pair>) -> Result<(Sample, Option<f64>)> {
    *RUNNING_PAIR.lock() = pair;
    let Some(pair) = pair.filter(|[one, other]| one != other) else {
        return Ok(((contender.turn)()?, None));
    };
    let (mut before, mut tries) = (line_us(pair)?, 1);
    loop {
        let (sample, after) = ((contender.turn)()?, line_us(pair)?);
        match steady(before, after) {
            None if tries < MOST_TRIES => (before, tries) = (after, tries + 1),
            line_us => return Ok((sample, line_us)),
        }
    }
}
