//! How long `ferrow.cached` takes to find that none of a cache's files has changed.

use std::cell::RefCell;
use std::rc::Rc;

use super::{Kept, SECONDS, script};
use crate::{Effort, Sample, Target, Work};

const FERROW: &str = "Ferrow";
const STAT: &str = "a stat of each";
const ALLOWANCE: &str = "1.5× that, the probes and 0.3 s";

pub(super) fn works(effort: Effort) -> Vec<Work> {
    effort.pick(vec![10_000], vec![100_000, 1_000_000]).into_iter().map(work).collect()
}

fn work(files: usize) -> Work {
    let kept = Rc::new(RefCell::new(Kept::default()));
    let time = move |what: &str| kept.borrow_mut().ask(what, || script("warm_start.py", &files));
    let turns = |what: &'static str| {
        let time = time.clone();
        move || Ok(Sample::new().with(SECONDS, time(what)?))
    };
    Work::new(format!("A warm start over {files} files"))
        .note("Each row has read one file. The kernel has all their inodes in memory.")
        .contender(FERROW, turns("start"))
        .contender(STAT, turns("stat"))
        .contender(ALLOWANCE, move || {
            Ok(Sample::new().with(SECONDS, 1.5 * time("stat")? + time("probe")? + 0.3))
        })
        .target(Target::at_most(SECONDS, FERROW, 1.0).times(ALLOWANCE))
}
