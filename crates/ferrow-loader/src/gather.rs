//! From rows in the cache to their places in a batch.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ferrow_cache::{Cache, Error, Layout, Missing, Row, RowRef};
use ferrow_core::support::copy;

use crate::Problem;
use crate::image::{Augmenter, Image, Recipe};
use crate::order::Schedule;

/// One part of a row.
pub enum Field<'a> {
    /// Goes into the next of the task's `outputs` as it is.
    Fixed(&'a [u8]),
    /// Goes there once it is augmented.
    Image(Image<'a>),
    /// Has a length of its own, and is returned.
    Text(&'a [u8]),
}

/// How the rows of one data set are made up.
pub trait Format: Send + Sync + 'static {
    /// Shows `each` the fields of `row`, which are of the same kinds and sizes for every row.
    fn split(
        &self,
        row: RowRef<'_>,
        each: impl FnMut(Field<'_>) -> Result<(), Problem>,
    ) -> Result<(), Problem>;

    /// The layout of rows that are one fixed field and nothing else, if they are.
    fn whole(&self) -> Option<&Layout>;
}

/// What all tasks of an epoch have in common.
pub struct Plan<F> {
    /// The order of the rows.
    pub schedule: Schedule,
    /// The id in the cache of each row of the schedule, if that is another number.
    pub ids: Option<Vec<u64>>,
    /// How to take a row apart.
    pub format: F,
    /// What is done to its image.
    pub recipe: Recipe,
    /// The bytes that a row takes in each output.
    pub field_bytes: Vec<usize>,
}

/// Some consecutive rows of the schedule.
pub struct Task<M> {
    /// Which they are.
    pub turns: Range<u64>,
    /// For each field but the texts, memory for just these rows.
    pub outputs: Vec<M>,
    /// Rows that the cache does not have, by id.
    pub supplied: Arc<HashMap<u64, Row>>,
}

/// How a task ended.
pub enum Outcome {
    /// Its outputs are full.
    Gathered(Gathered),
    /// The cache lacks the rows of these ids.
    Missing(Vec<u64>),
    /// The row at this turn has a problem.
    Refused(u64, Problem),
    /// The cache is gone or out of reach.
    Unreadable,
}

/// What a task gives besides its outputs.
pub struct Gathered {
    /// The id of each row.
    pub ids: Vec<u64>,
    /// The texts of the first row, then those of the second, and so on.
    pub texts: Vec<Vec<u8>>,
}

enum Stop {
    Cache(Error),
    Row(Problem),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Cache(error)
    }
}

/// What one thread keeps between tasks.
pub(crate) struct Gatherer<F> {
    cache: Cache,
    plan: Arc<Plan<F>>,
    augmenter: Augmenter,
}

impl<F: Format> Gatherer<F> {
    pub(crate) fn new(cache: Cache, plan: Arc<Plan<F>>) -> Self {
        Self { cache, plan, augmenter: Augmenter::default() }
    }

    pub(crate) fn run<M: AsMut<[u8]>>(&mut self, mut task: Task<M>) -> Outcome {
        let Self { cache, plan, augmenter } = self;
        let mut ids = plan.schedule.rows(task.turns.clone());
        if let Some(in_cache) = &plan.ids {
            ids.iter_mut().for_each(|id| *id = in_cache[*id as usize]);
        }
        if let (Some(layout), [out]) = (plan.format.whole(), &mut task.outputs[..])
            && task.supplied.is_empty()
            && cache.gather_rows(&ids, layout, out.as_mut()).is_ok()
        {
            return Outcome::Gathered(Gathered { ids, texts: Vec::new() });
        }

        let (mut done, mut texts) = (0, Vec::new());
        let outputs = task.outputs.iter_mut().map(M::as_mut);
        let mut outputs = Vec::from_iter(outputs.zip(plan.field_bytes.iter().copied()));
        let mut place = |row: RowRef<'_>| {
            let mut outputs = outputs.iter_mut().map(|(it, size)| &mut it[done * *size..][..*size]);
            let mut next = || outputs.next().expect("there is an output for each field");
            let placed = plan.format.split(row, |field| {
                match field {
                    Field::Fixed(bytes) => copy(next(), bytes),
                    Field::Text(text) => texts.push(text.to_vec()),
                    Field::Image(image) => {
                        let seed = plan.schedule.seed_at(task.turns.start + done as u64);
                        augmenter.write(&plan.recipe, image, seed, next())?;
                    }
                }
                Ok(())
            });
            placed.map(|()| done += 1).map_err(Stop::Row)
        };
        let is_supplied = |id: &u64| task.supplied.contains_key(id);
        let read = ids.chunk_by(|a, b| is_supplied(a) == is_supplied(b)).try_for_each(|run| {
            match is_supplied(&run[0]) {
                true => run.iter().try_for_each(|id| place(task.supplied[id].borrowed())),
                false => cache.for_each(run, |_, row| place(row)),
            }
        });
        match read {
            Ok(()) => Outcome::Gathered(Gathered { ids, texts }),
            Err(Stop::Row(problem)) => Outcome::Refused(task.turns.start + done as u64, problem),
            Err(Stop::Cache(Error::NotFound(Missing::Row(..)))) => missing(cache, &ids[done..]),
            Err(Stop::Cache(_)) => Outcome::Unreadable,
        }
    }
}

fn missing(cache: &mut Cache, ids: &[u64]) -> Outcome {
    let Ok(rows) = cache.get_many(ids) else { return Outcome::Unreadable };
    let absent = ids.iter().zip(rows).filter_map(|(&id, row)| row.is_none().then_some(id));
    Outcome::Missing(absent.collect())
}
