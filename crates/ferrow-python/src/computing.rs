//! Filling a cache from a data set, with each row computed by one process.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use ferrow::cache::{Build, CacheOptions, Error, Key, Loader, Row};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::cache::Cache;
use crate::capture::capture;
use crate::errors::{CacheError, Failure, declined};
use crate::handles::{Handle, Handles};
use crate::ids::{self, Purpose};
use crate::location::{Location, Secrets};
use crate::restore::{Mode, restore};
use crate::waiting::{ask, detached};

/// After a failure the server is left alone for this many times as long as the failure took, so
/// one that has fallen silent costs a tenth of the time at most.
const REST_FACTOR: u32 = 10;

/// A private copy of each id's row, and what kept any of them from being stored.
#[pyfunction]
#[pyo3(signature = (cache, ids, compute, check=None))]
pub(crate) fn get_or_compute<'py>(
    cache: &Cache,
    ids: &Bound<'py, PyAny>,
    compute: Py<PyAny>,
    check: Option<Py<PyAny>>,
) -> PyResult<(Vec<Bound<'py, PyAny>>, Option<PyErr>)> {
    let (py, ids) = (ids.py(), ids::many(ids, Purpose::Writing)?);
    let mut maker =
        Maker { compute, check, made: HashMap::new(), progress: Instant::now(), raised: None };
    let resting = (cache.rest.lock().as_ref())
        .and_then(|(until, trouble)| (maker.progress < *until).then(|| trouble.clone_ref(py)));
    let (rows, trouble) = match resting {
        Some(trouble) => (without_server(py, cache, &ids, &mut maker)?, Some(trouble)),
        None => match cache.handles.with(py, |handle| with_server(py, handle, &ids, &mut maker)) {
            Err(trouble) if maker.raised.is_none() && trouble.is_instance_of::<CacheError>(py) => {
                let until = Instant::now() + maker.progress.elapsed() * REST_FACTOR;
                let _older = cache.rest.lock().replace((until, trouble.clone_ref(py)));
                (without_server(py, cache, &ids, &mut maker)?, Some(trouble))
            }
            outcome => outcome?,
        },
    };
    let copies = ids.iter().zip(rows).map(|(id, row)| {
        restore(py, &row, maker.made.remove(id).map_or(Mode::Copy, |_| Mode::Move))
    });
    Ok((copies.collect::<PyResult<_>>()?, trouble))
}

/// Computes rows, and keeps them in case the server fails before it has them.
struct Maker {
    compute: Py<PyAny>,
    check: Option<Py<PyAny>>,
    made: HashMap<u64, Row>,
    /// When the call began, or its latest row was done.
    progress: Instant,
    /// What `compute` failed with. It may use a cache of its own, whose errors are not ours.
    raised: Option<PyErr>,
}

impl Maker {
    fn row(&mut self, py: Python<'_>, id: u64) -> PyResult<Row> {
        if let Some(row) = self.made.get(&id) {
            return Ok(row.clone());
        }
        let row = self.compute.bind(py).call1((id,)).and_then(|row| capture(&row));
        self.progress = Instant::now();
        self.raised = row.as_ref().err().map(|error| error.clone_ref(py));
        row.inspect(|row| _ = self.made.insert(id, row.clone()))
    }

    /// Its refusal takes the place of an error of `compute`, but never of Ctrl-C.
    fn check(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some(Err(refusal)) = self.check.as_ref().map(|it| it.call0(py)) else { return Ok(()) };
        Err(self.raised.take_if(|it| !it.is_instance_of::<PyException>(py)).unwrap_or(refusal))
    }
}

fn with_server(
    py: Python<'_>,
    Handle { cache, .. }: &mut Handle,
    ids: &[u64],
    maker: &mut Maker,
) -> PyResult<(Vec<Row>, Option<PyErr>)> {
    let rows = detached(py, || {
        let maker = RefCell::new(maker);
        cache.get_or_compute_checked(
            ids,
            |id| Ok(Python::attach(|py| maker.borrow_mut().row(py, id))?),
            || Ok(Python::attach(|py| maker.borrow_mut().check(py))?),
        )
    })?;
    Ok((rows, cache.take_decline().map(|reason| declined(&cache.info().key, &reason))))
}

/// Reads what is still mapped, and computes the rest.
fn without_server(
    py: Python<'_>,
    cache: &Cache,
    ids: &[u64],
    maker: &mut Maker,
) -> PyResult<Vec<Row>> {
    let read = || cache.call(py, |it| if it.is_local() { it.get_many(ids) } else { Ok(vec![]) });
    let mut mapped = match cache.handles.is_open(py).then(read) {
        Some(Ok(rows)) => rows.into_iter(),
        Some(Err(error)) if !error.is_instance_of::<CacheError>(py) => return Err(error),
        _ => Default::default(),
    };
    ids.iter().map(|&id| mapped.next().flatten().map_or_else(|| maker.row(py, id), Ok)).collect()
}

/// A private copy of each row that the cache has. It claims nothing.
#[pyfunction]
pub(crate) fn get_present<'py>(
    cache: &Cache,
    ids: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyDict>> {
    let (py, ids) = (ids.py(), ids::many(ids, Purpose::Reading)?);
    let present = PyDict::new(py);
    for (id, row) in ids.iter().zip(cache.call(py, |cache| cache.get_many(&ids))?) {
        if let Some(row) = row {
            present.set_item(id, restore(py, &row, Mode::Copy)?)?;
        }
    }
    Ok(present)
}

/// The sealed cache of `rows()`, with ids from 0. One process calls `rows`, and the others wait.
#[pyfunction]
#[pyo3(signature = (name, fingerprint, rows, *, server=None, secret=None))]
pub(crate) fn build(
    name: &str,
    fingerprint: &str,
    rows: &Bound<'_, PyAny>,
    server: Option<String>,
    secret: Option<Secrets>,
) -> PyResult<Cache> {
    let (py, key) = (rows.py(), Key::new(name).with_fingerprint(fingerprint));
    let location = Location::new(server, secret)?;
    let client = location.connect_or_start(py)?;
    loop {
        match ask(py, || client.build(&key, CacheOptions::new()))? {
            Build::Won(loader) => break load(loader, rows)?,
            Build::Attached(cache) => match ask(py, || cache.wait_ready(Duration::MAX)) {
                Err(Failure::Cache(Error::Dropped(_))) => {}
                ready => break ready.map(drop)?,
            },
        }
    }
    let cache = ask(py, || client.open(&key))?;
    Ok(Handles::new(py, location, client, cache).into())
}

fn load(mut loader: Loader, rows: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = rows.py();
    let mut push_all = || {
        rows.call0()?.try_iter()?.try_for_each(|row| {
            let row = capture(&row?)?;
            ask(py, || loader.push_rows(row.layout(), 1, row.bytes()))?;
            py.check_signals()
        })
    };
    let pushed = push_all();
    // Giving the load up waits for the server too.
    Ok(detached(py, || {
        pushed?;
        Ok(loader.finish().map(drop)?)
    })?)
}
