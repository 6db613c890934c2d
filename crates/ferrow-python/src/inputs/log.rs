//! The inputs of a cache's rows, kept in order in a second cache beside it.
//!
//! A record is appended before the rows that it lists are stored, so no row is ever there without
//! its inputs. Its id is its position. Two writers that want the same one conflict, and the loser
//! reads the winner's record first: so runs whose environments differ never both add rows.

use std::collections::HashSet;
use std::thread;
use std::time::SystemTime;

use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use bincode::{Decode, Encode};
use ferrow::cache::{Column, ElementType, Error, Layout, Row};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::input::{Input, Kind, Stamp};
use super::recorder::Recorder;
use crate::cache::Cache;
use crate::errors::{CacheError, exception};
use crate::ids::{self, Purpose};

const VERSION: u8 = 1;
pub(super) const ENCODING: Configuration<LittleEndian, Varint, Limit<{ 1 << 30 }>> =
    bincode::config::standard().with_limit();

const INPUTS_PER_RECORD: usize = 1 << 14;
const RECORDS_PER_READ: u64 = 256;
/// They mostly wait, on a network's file system, so there may be more of them than cores.
const THREADS: usize = 16;
/// Between so many files a check may end early, and Ctrl-C gets its turn.
const FILES_PER_ROUND: usize = 1 << 14;

/// The start of a record. Its files follow, and are read only by a check.
#[derive(Encode, Decode)]
struct Header {
    version: u8,
    /// The writer's node in a pool, or else empty.
    node: String,
    written: SystemTime,
    description: String,
    ids: Vec<u64>,
    /// The inputs that each process must compare with its own.
    conditions: Vec<Input>,
}

/// What the records that this process has read say.
#[derive(Default)]
struct Progress {
    records: u64,
    /// A bit for each row that a record lists.
    listed: Vec<u64>,
    conditions: HashSet<Input>,
    description: String,
}

impl Progress {
    fn is_listed(&self, id: u64) -> bool {
        self.listed.get(id as usize / 64).is_some_and(|word| word >> (id % 64) & 1 == 1)
    }

    /// Another thread may have got there first.
    fn add(&mut self, position: u64, head: Header, length: u64) {
        if position != self.records {
            return;
        }
        self.records += 1;
        for id in head.ids.into_iter().filter(|&id| id < length) {
            self.listed.resize(self.listed.len().max(id as usize / 64 + 1), 0);
            self.listed[id as usize / 64] |= 1 << (id % 64);
        }
        self.conditions.extend(head.conditions);
        if position == 0 {
            self.description = head.description;
        }
    }
}

/// What the rows of one cache have read.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct InputLog {
    store: Py<Cache>,
    length: u64,
    run: String,
    node: String,
    /// Locked only under the GIL, which a fork holds too.
    progress: Mutex<Progress>,
}

#[pymethods]
impl InputLog {
    #[new]
    fn new(store: Py<Cache>, length: u64, run: String, node: String) -> Self {
        Self { store, length, run, node, progress: Mutex::default() }
    }

    fn __getnewargs__(&self) -> (&Py<Cache>, u64, &str, &str) {
        (&self.store, self.length, &self.run, &self.node)
    }

    /// What the first record says of the pipeline. It is empty if there is none.
    #[getter]
    fn description(&self, py: Python<'_>) -> PyResult<String> {
        if self.progress.lock().records == 0 {
            self.read_more(py, None)?;
        }
        Ok(self.progress.lock().description.clone())
    }

    /// Reads the whole log, and says what has changed. It stops once it has found `most` things.
    fn changes(&self, py: Python<'_>, most: usize) -> PyResult<Vec<String>> {
        let stored = self.store.get().call(py, |store| store.stat())?.rows;
        *self.progress.lock() = Progress::default();
        let (mut changes, mut files) = (Vec::new(), Vec::new());
        let mut is_at_end = false;
        while !is_at_end && changes.len() < most {
            is_at_end = !self.read_more(py, Some(&mut files))?;
            changes.extend(self.changed_conditions());
            if changes.len() < most && (is_at_end || files.len() >= FILES_PER_ROUND) {
                for round in files.chunks(FILES_PER_ROUND) {
                    changes.extend(py.detach(|| changed_files(round))?);
                    py.check_signals()?;
                }
                files.clear();
            }
            changes.sort();
            changes.dedup();
        }
        if is_at_end && self.progress.lock().records < stored {
            changes.push("a part of the record of its inputs was lost".into());
        }
        changes.truncate(most);
        Ok(changes)
    }

    /// Whether the log lists every row of `rows`. It does not if records have been lost.
    fn covers(&self, py: Python<'_>, rows: &Cache) -> PyResult<bool> {
        let missing = rows.call(py, |rows| rows.missing(..self.length))?;
        while self.read_more(py, None)? {}
        let (progress, mut next) = (self.progress.lock(), 0);
        let end = self.length..=self.length;
        Ok(missing.iter().chain([&end]).all(|gap| {
            let mut present = std::mem::replace(&mut next, gap.end() + 1)..*gap.start();
            present.all(|id| progress.is_listed(id))
        }))
    }

    /// Whether this process may use the rows `ids`, which it has just read.
    fn admits(&self, ids: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.lists(ids.py(), ids::many(ids, Purpose::Reading)?)?;
        Ok(self.changed_conditions().is_empty())
    }

    /// Whether the log has the inputs of the rows `ids`.
    fn lists(&self, py: Python<'_>, ids: Vec<u64>) -> PyResult<bool> {
        while !self.has_listed(&ids) && self.read_more(py, None)? {}
        Ok(self.has_listed(&ids))
    }

    /// Appends what `recorder` has, for the rows `ids`. `False` if they must not be stored here.
    ///
    /// With a `description` the record must be the first.
    #[pyo3(signature = (recorder, ids, description=None))]
    fn append(
        &self,
        py: Python<'_>,
        recorder: &Recorder,
        ids: Vec<u64>,
        description: Option<&str>,
    ) -> PyResult<bool> {
        // A row that the cache had no room for is computed again in every epoch.
        if !ids.is_empty() && self.has_listed(&ids) && !self.has_new_conditions(recorder) {
            return Ok(self.changed_conditions().is_empty());
        }
        let pending = recorder.pending();
        let (mut conditions, files): (Vec<_>, Vec<_>) =
            pending.iter().cloned().partition(|input| input.kind.is_per_process());
        for condition in conditions.iter_mut().filter(|it| it.kind == Kind::Run) {
            condition.stamp = self.run_stamp();
        }
        let records = files.len().div_ceil(INPUTS_PER_RECORD).max(1);
        let mut parts = files.chunks(INPUTS_PER_RECORD);
        for record in 0..records {
            let head = Header {
                version: VERSION,
                node: self.node.clone(),
                written: SystemTime::now(),
                description: description.filter(|_| record == 0).unwrap_or_default().into(),
                ids: if record + 1 == records { ids.clone() } else { Vec::new() },
                conditions: std::mem::take(&mut conditions),
            };
            if !self.push(py, head, parts.next().unwrap_or_default())? {
                return Ok(false);
            }
        }
        recorder.forget(&pending);
        Ok(true)
    }
}

impl InputLog {
    fn run_stamp(&self) -> Stamp {
        Stamp::of_bytes(self.run.as_bytes())
    }

    fn has_listed(&self, ids: &[u64]) -> bool {
        let progress = self.progress.lock();
        ids.iter().all(|&id| progress.is_listed(id))
    }

    /// Whether the rows were computed under a condition that the log lacks.
    fn has_new_conditions(&self, recorder: &Recorder) -> bool {
        let (pending, progress) = (recorder.pending(), self.progress.lock());
        pending.iter().any(|it| it.kind.is_per_process() && !progress.conditions.contains(it))
    }

    fn changed_conditions(&self) -> Vec<String> {
        let (run, progress) = (self.run_stamp(), self.progress.lock());
        progress.conditions.iter().filter_map(|input| input.change(run, None)).collect()
    }

    fn push(&self, py: Python<'_>, head: Header, files: &[Input]) -> PyResult<bool> {
        let bytes = bincode::encode_to_vec((&head, files), ENCODING).map_err(unreadable)?;
        let layout = Layout::new([Column::new("inputs", ElementType::U8, [bytes.len() as u64])]);
        let row = layout.and_then(|it| Row::new(&it, &[&bytes])).map_err(|it| exception(&it))?;
        let store = self.store.get();
        let mut conflict = None;
        loop {
            while self.read_more(py, None)? {}
            let position = self.progress.lock().records;
            if !self.changed_conditions().is_empty() || position > 0 && !head.description.is_empty()
            {
                return Ok(false);
            }
            if conflict.replace(position) == Some(position) {
                return Err(unreadable("a record cannot be read"));
            }
            let put = store.call(py, |store| match store.put(position, row.borrowed()) {
                Err(Error::Conflict { .. }) => Ok(None),
                stored => stored.map(Some),
            })?;
            let Some(stored) = put else { continue };
            store.check(stored)?;
            self.progress.lock().add(position, head, self.length);
            return Ok(true);
        }
    }

    /// Reads some more records, and says whether there may be yet more.
    fn read_more(&self, py: Python<'_>, mut files: Option<&mut Vec<Recorded>>) -> PyResult<bool> {
        let first = self.progress.lock().records;
        let rows = self.store.get().call(py, |store| match store.contains(first)? {
            true => store.get_many(&Vec::from_iter(first..first + RECORDS_PER_READ)),
            false => Ok(vec![None]),
        })?;
        for (position, row) in (first..).zip(rows) {
            let Some(row) = row else { return Ok(false) };
            if row.bytes().first() != Some(&VERSION) {
                return Err(unreadable("another version of ferrow wrote it"));
            }
            let (head, head_bytes): (Header, _) =
                bincode::decode_from_slice(row.bytes(), ENCODING).map_err(unreadable)?;
            if let Some(files) = &mut files {
                let (inputs, _): (Vec<Input>, _) =
                    bincode::decode_from_slice(&row.bytes()[head_bytes..], ENCODING)
                        .map_err(unreadable)?;
                let is_copy =
                    !self.node.is_empty() && !head.node.is_empty() && head.node != self.node;
                files.extend(inputs.into_iter().map(|it| (it, is_copy.then_some(head.written))));
            }
            self.progress.lock().add(position, head, self.length);
        }
        Ok(true)
    }
}

/// A file, and when it was recorded if another node of the pool did that.
type Recorded = (Input, Option<SystemTime>);

fn changed_files(files: &[Recorded]) -> std::io::Result<Vec<String>> {
    let check = |share: &[Recorded]| -> Vec<String> {
        share.iter().filter_map(|(file, at)| file.change(Stamp::default(), *at)).collect()
    };
    thread::scope(|scope| {
        let shares = files.chunks(files.len().div_ceil(THREADS).max(256));
        let threads =
            shares.map(|it| thread::Builder::new().spawn_scoped(scope, move || check(it)));
        let threads = threads.collect::<Result<Vec<_>, _>>()?;
        Ok(threads.into_iter().flat_map(|it| it.join().expect("a check does not panic")).collect())
    })
}

fn unreadable(cause: impl std::fmt::Display) -> PyErr {
    CacheError::new_err(format!("cannot use the record of a cache's inputs: {cause}"))
}
