//! Has native threads gather rows into memory that Python owns.

use std::collections::{HashMap, VecDeque};
use std::num::NonZero;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ferrow::cache::{ElementType, Row};
use ferrow_loader::image::{Augmenter, Recipe};
use ferrow_loader::{Field, Format, Outcome, Pending, Plan, Problem, Task, Threads};
use numpy::PyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::batches::{Buffers, Fields, Node, Output};
use super::recipe::Augmentation;
use super::schedule::Schedule;
use super::template::{Learner, Template};
use crate::array::{Block, Lent};
use crate::cache::Cache;
use crate::computed_rows::PackedRow;
use crate::errors::UnsupportedRow;
use crate::format::only_column;
use crate::ids::{self, Purpose};

/// About what one task reads and writes. Waking a thread costs little beside that.
const TASK_BYTES: usize = 2 << 20;
/// Between such waits, Ctrl-C gets its turn.
const WAIT: Duration = Duration::from_millis(100);

/// The threads of one epoch, and what its batches look like.
#[pyclass(module = "ferrow._native")]
pub(crate) struct Ring {
    threads: Option<Threads<Lent>>,
    shape: Arc<BatchShape>,
    buffers: Py<Buffers>,
    /// About how many rows make one thread's task.
    #[pyo3(get)]
    task_rows: usize,
}

struct BatchShape {
    node: Node,
    outputs: Vec<Output>,
    texts_per_row: usize,
    batch_size: usize,
    as_tensors: bool,
}

#[pymethods]
impl Ring {
    #[new]
    #[pyo3(signature = (
        cache, schedule, *, ids, sample, is_split, image, batch_size, threads, buffers, as_tensors
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn new<'py>(
        cache: &Bound<'py, Cache>,
        schedule: &Schedule,
        ids: Option<&Bound<'py, PyAny>>,
        sample: &PackedRow,
        is_split: bool,
        image: Option<Augmentation<'py>>,
        batch_size: usize,
        threads: usize,
        buffers: Py<Buffers>,
        as_tensors: bool,
    ) -> PyResult<Self> {
        let (py, sample) = (cache.py(), &sample.0);
        let (mut format, node, mut outputs, texts_per_row) =
            Learner::learn(py, (sample.borrowed(), is_split), image.as_ref())?;
        let recipe = match (&image, outputs.iter_mut().find(|it| it.is_image)) {
            (Some(image), Some(output)) => fit(image, (&format, sample), output)?,
            (Some(_), None) => return Err(UnsupportedRow::new_err("the rows have no image")),
            (None, _) => Recipe::default(),
        };
        let field_bytes = Vec::from_iter(outputs.iter().map(Output::row_bytes));
        let row_bytes = field_bytes.iter().sum::<usize>() + sample.bytes().len();
        let shape = BatchShape { node, outputs, texts_per_row, batch_size, as_tensors };
        shape.check(py)?;

        let cache = cache.get().handles.with(py, |handle| Ok(handle.cache.clone()))?;
        // Another program may have given the column another name.
        if let (Some(whole), Some(stored)) = (&mut format.whole, &cache.info().layout)
            && let (Some(ours), Some(theirs)) = (only_column(whole), only_column(stored))
            && (ours.element(), ours.shape()) == (theirs.element(), theirs.shape())
        {
            *whole = stored.clone();
        }
        let ids = ids.map(|ids| ids::many(ids, Purpose::Reading)).transpose()?;
        let plan =
            Arc::new(Plan { schedule: schedule.0.clone(), ids, format, recipe, field_bytes });
        let threads = Some(py.detach(|| Threads::start(threads, &cache, &plan))?);
        let task_rows = (TASK_BYTES / row_bytes.max(1)).max(1);
        Ok(Self { threads, shape: shape.into(), buffers, task_rows })
    }

    /// Starts to gather the turns from `first` to before `end`, with `supplied` for missing rows.
    fn submit(
        &self,
        py: Python<'_>,
        first: u64,
        end: u64,
        supplied: HashMap<u64, Py<PackedRow>>,
    ) -> PyResult<Gathering> {
        let threads = self.threads.as_ref().ok_or_else(|| PyValueError::new_err("it is closed"))?;
        let (outputs, rows) = (&self.shape.outputs, (end - first) as usize);
        let blocks = outputs.iter().map(|output| {
            // The short batch at the end takes a block that is there already.
            let bytes = output.row_bytes().saturating_mul(rows.max(self.shape.batch_size));
            self.buffers.get().take(py, bytes.max(1) as u64, outputs.len())
        });
        let blocks: Vec<Block> = blocks.collect::<PyResult<_>>()?;
        // SAFETY: nothing else refers to these blocks, and arrays are made on them only once every
        // task has given its outcome.
        let mut memory = Vec::from_iter(blocks.iter().map(|block| unsafe { block.lend(py) }));
        let supplied = supplied.into_iter().map(|(id, row)| (id, row.get().0.clone()));
        let supplied = Arc::new(HashMap::from_iter(supplied));

        let task_rows = rows.div_ceil(rows.div_ceil(self.task_rows).max(1)).max(1);
        let pending = (first..end).step_by(task_rows).map(|start| {
            let turns = start..end.min(start + task_rows as u64);
            let rows = (turns.end - start) as usize;
            let parts = memory.iter_mut().zip(outputs);
            let outputs = parts.map(|(rest, it)| rest.split_to(rows * it.row_bytes())).collect();
            threads.submit(Task { turns, outputs, supplied: supplied.clone() })
        });
        Ok(Gathering {
            pending: pending.collect(),
            shape: self.shape.clone(),
            blocks,
            ids: Vec::new(),
            texts: Vec::new(),
            missing: None,
            problem: None,
            is_whole: true,
        })
    }

    /// Ends the threads, and waits for that.
    fn close(&mut self, py: Python<'_>) {
        let threads = self.threads.take();
        py.detach(|| drop(threads));
    }
}

/// Completes the recipe and the image's `output` by trying the steps on the sample.
fn fit(
    image: &Augmentation<'_>,
    (template, sample): (&Template, &Row),
    output: &mut Output,
) -> PyResult<Recipe> {
    let (mut recipe, table_element) = image.recipe()?;
    let measured = template.split(sample.borrowed(), |field| {
        if let Field::Image(image) = field {
            recipe.shape = Augmenter::default().measure(&recipe, image)?;
        }
        Ok(())
    });
    measured.map_err(|problem| match problem {
        Problem::Unusual(what) => UnsupportedRow::new_err(format!("a row {what}")),
        Problem::Broken(cause) => UnsupportedRow::new_err(format!("in a row, {cause}")),
    })?;
    let size = [recipe.shape.size.height, recipe.shape.size.width].map(|side| side as u64);
    let parts = [&image.channels[..], &size[..]];
    output.shape = if image.channels_last { [parts[1], parts[0]] } else { parts }.concat();
    output.element = table_element.unwrap_or(output.element);
    Ok(recipe)
}

impl BatchShape {
    /// Fails unless each array can be given as what was asked for.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.outputs.iter().try_for_each(|&Output { element, .. }| {
            let fits = match self.as_tensors {
                true => crate::array::Dense::empty(py, element, &[0])?.into_tensor().is_ok(),
                false => element != ElementType::BF16,
            };
            let refusal = || UnsupportedRow::new_err(format!("the rows have arrays of {element}"));
            fits.then_some(()).ok_or_else(refusal)
        })
    }
}

/// Rows that are being gathered. Its attributes hold once it is done.
#[pyclass(module = "ferrow._native")]
pub(crate) struct Gathering {
    pending: VecDeque<Pending>,
    shape: Arc<BatchShape>,
    blocks: Vec<Block>,
    ids: Vec<u64>,
    texts: Vec<Vec<u8>>,
    /// Whether every row is in its place.
    #[pyo3(get)]
    is_whole: bool,
    /// The ids that the cache lacked, if it lacked any.
    #[pyo3(get)]
    missing: Option<Vec<u64>>,
    /// The first turn whose row was refused, why, and whether it is broken.
    #[pyo3(get)]
    problem: Option<(u64, String, bool)>,
}

#[pymethods]
impl Gathering {
    fn is_done(&mut self) -> bool {
        while let Some(outcome) = self.pending.front().and_then(|it| it.wait(Duration::ZERO)) {
            self.pending.pop_front();
            self.note(outcome);
        }
        self.pending.is_empty()
    }

    fn wait(&mut self, py: Python<'_>) -> PyResult<()> {
        // The last task mostly ends last, so this thread is woken once.
        let mut outcomes = Vec::new();
        while let Some(last) = self.pending.back() {
            if let Some(outcome) =
                last.wait(Duration::ZERO).or_else(|| py.detach(|| last.wait(WAIT)))
            {
                outcomes.push(outcome);
                self.pending.pop_back();
            } else {
                py.check_signals().inspect_err(|_| self.is_whole = false)?;
            }
        }
        outcomes.into_iter().rev().for_each(|outcome| self.note(outcome));
        Ok(())
    }

    fn ids<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        PyArray1::from_iter(py, self.ids.iter().map(|id| id.cast_signed()))
    }

    fn batches<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        if !(self.is_whole && self.pending.is_empty()) {
            return Err(PyValueError::new_err("not all rows have been gathered"));
        }
        let BatchShape { ref node, ref outputs, texts_per_row, batch_size, as_tensors } =
            *self.shape;
        let fields =
            Fields { outputs, blocks: &self.blocks, texts: &self.texts, texts_per_row, as_tensors };
        let rows = self.ids.len();
        let starts = (0..rows).step_by(batch_size);
        starts.map(|start| fields.batch(py, node, &(start..rows.min(start + batch_size)))).collect()
    }
}

impl Gathering {
    fn note(&mut self, outcome: Outcome) {
        self.is_whole &= matches!(outcome, Outcome::Gathered(_));
        match outcome {
            Outcome::Gathered(gathered) => {
                self.ids.extend(gathered.ids);
                self.texts.extend(gathered.texts);
            }
            Outcome::Missing(ids) => self.missing.get_or_insert_default().extend(ids),
            Outcome::Refused(turn, problem) => {
                self.problem.get_or_insert(match problem {
                    Problem::Unusual(what) => (turn, what.into(), false),
                    Problem::Broken(cause) => (turn, cause, true),
                });
            }
            Outcome::Unreadable => {}
        }
    }
}

/// How many cores this process may use, within its affinity and its control group's quota.
#[pyfunction]
pub(crate) fn usable_cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}
