//! `ferrow.Cache`.

use std::time::Duration;

use ferrow::cache::{
    self, CacheOptions, Client, DEFAULT_SESSION, Error, Key, Missing, Rejection, Row, Stored,
};
use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::capture::capture;
use crate::errors::declined;
use crate::gil::call_client;
use crate::handles::Handles;
use crate::ids::{self, Purpose};
use crate::location::{Location, Secrets};
use crate::restore::{Mode, restore};
use crate::{batch, stats};

/// Rows by id, shared by every process that names them.
///
/// It opens the cache, and creates it and starts the local server if need be. It may be used from
/// any thread and after a fork, and it can be pickled.
#[pyclass(frozen, module = "ferrow")]
pub(crate) struct Cache {
    pub(crate) handles: Handles,
}

#[pymethods]
impl Cache {
    #[new]
    #[pyo3(signature = (
        name, *, fingerprint=None, session=None, recomputable=false, server=None, secret=None
    ))]
    fn new(
        py: Python<'_>,
        name: &str,
        fingerprint: Option<&str>,
        session: Option<&str>,
        recomputable: bool,
        server: Option<String>,
        secret: Option<Secrets>,
    ) -> PyResult<Self> {
        let key = Key::new(name).in_session(session.unwrap_or(DEFAULT_SESSION));
        let key = key.with_fingerprint(fingerprint.unwrap_or_default());
        let location = Location::new(server, secret)?;
        let client = location.connect_or_start(py)?;
        let cache = call_client(py, || open_or_create(&client, &key, recomputable))?;
        Ok(Self { handles: Handles::new(py, location, client, cache) })
    }

    #[getter]
    fn name(&self) -> &str {
        self.handles.key.name()
    }

    #[getter]
    fn fingerprint(&self) -> &str {
        self.handles.key.fingerprint()
    }

    /// Stores a row. The same row again does nothing.
    fn put(&self, py: Python<'_>, id: &Bound<'_, PyAny>, row: &Bound<'_, PyAny>) -> PyResult<()> {
        let (id, row) = (ids::one(id, Purpose::Writing)?, capture(row)?);
        self.check(self.call(py, |cache| cache.put(id, row.borrowed()))?)
    }

    /// Stores a row for each id, from an array, a list of rows, or what `get_batch` returns.
    fn put_batch(&self, ids: &Bound<'_, PyAny>, rows: &Bound<'_, PyAny>) -> PyResult<()> {
        let ids = ids::many(ids, Purpose::Writing)?;
        self.check(self.handles.with(rows.py(), |handle| batch::put(handle, &ids, rows))?)
    }

    /// A copy of the row, which the caller may change.
    fn get<'py>(&self, id: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        restore(id.py(), &self.row(id, cache::Cache::get)?, Mode::Copy)
    }

    /// The rows as one array, whose first index is the row.
    #[pyo3(signature = (ids, out=None))]
    fn get_batch<'py>(
        &self,
        ids: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, ids) = (ids.py(), ids::many(ids, Purpose::Reading)?);
        self.handles.with(py, |handle| batch::get(py, handle, &ids, out))
    }

    /// The row, with read-only arrays. A large one lies on the shared pages, copy-on-write.
    fn view<'py>(&self, id: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        restore(id.py(), &self.row(id, cache::Cache::get_private)?, Mode::View)
    }

    /// Returns at once, and has rows that other machines hold sent ahead of the next read of `ids`.
    fn prefetch(&self, ids: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, ids) = (ids.py(), ids::many(ids, Purpose::Reading)?);
        self.call(py, |cache| cache.prefetch(&ids))
    }

    /// The cache and its servers, as they are now.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let info = self.call(py, cache::Cache::stat)?;
        stats::describe(py, &info, self.handles.client(py)?)
    }

    /// Removes the cache, for every process. In a pool that takes every member, unless the lost are
    /// given up.
    #[pyo3(signature = (*, give_up_lost_members=false))]
    fn drop(&self, py: Python<'_>, give_up_lost_members: bool) -> PyResult<()> {
        let client = self.handles.client(py)?;
        let client = if give_up_lost_members { &client.giving_up_lost_members() } else { client };
        self.call(py, |cache| match cache.stat() {
            // Its name may belong to a newer cache by now.
            Err(Error::Dropped(_)) => Ok(()),
            described => described.and_then(|_| client.drop_cache(&self.handles.key)).map(drop),
        })
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        let info = self.call(py, cache::Cache::stat)?;
        // A loaded cache is as long as ever while a member of its pool is away.
        let loaded = info.id_bounds.filter(|_| info.state.assigns_ids());
        Ok(loaded.map_or(info.rows, |(_, last)| last.saturating_add(1)) as usize)
    }

    fn __contains__(&self, py: Python<'_>, id: &Bound<'_, PyAny>) -> PyResult<bool> {
        match ids::one(id, Purpose::Reading) {
            Ok(id) => self.call(py, |cache| cache.contains(id)),
            Err(it) if it.is_instance_of::<PyKeyError>(py) => Ok(false),
            Err(it) if it.is_instance_of::<PyTypeError>(py) => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let (key, quoted) = (&self.handles.key, |text| format!("{:?}", PyString::new(py, text)));
        let mut arguments = quoted(key.name());
        for (label, value, default) in
            [("fingerprint", key.fingerprint(), ""), ("session", key.session(), DEFAULT_SESSION)]
        {
            if value != default {
                arguments += &format!(", {label}={}", quoted(value));
            }
        }
        format!("ferrow.Cache({arguments})")
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let Handles { key, location: Location { server, secret, .. }, .. } = &self.handles;
        let arguments = (key.name(), key.fingerprint(), key.session(), server, secret);
        (py.import("ferrow._native")?.getattr("reopen")?, arguments).into_pyobject(py)
    }
}

impl Cache {
    /// Runs `call` on a handle, without the GIL.
    pub(crate) fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut cache::Cache) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        self.handles.with(py, |handle| Ok(call_client(py, || call(&mut handle.cache))?))
    }

    fn row(
        &self,
        id: &Bound<'_, PyAny>,
        get: fn(&mut cache::Cache, u64) -> Result<Row, Error>,
    ) -> PyResult<Row> {
        let (py, id) = (id.py(), ids::one(id, Purpose::Reading)?);
        self.call(py, |cache| get(cache, id))
    }

    /// Fails if the cache declined any row.
    pub(crate) fn check(&self, stored: Stored) -> PyResult<()> {
        stored.reason.map_or(Ok(()), |reason| Err(declined(&self.handles.key, &reason)))
    }
}

/// Unpickles a cache. It is opened at its first use, and neither it nor a server is created.
#[pyfunction]
pub(crate) fn reopen(
    name: &str,
    fingerprint: &str,
    session: &str,
    server: String,
    secret: Option<Secrets>,
) -> PyResult<Cache> {
    let key = Key::new(name).with_fingerprint(fingerprint).in_session(session);
    Ok(Cache { handles: Handles::unopened(Location::new(Some(server), secret)?, key) })
}

/// A cache that is being loaded is waited for. Another user's is opened for reading, unless the
/// caller would take its rows for those that it computes.
fn open_or_create(client: &Client, key: &Key, recomputable: bool) -> Result<cache::Cache, Error> {
    let options =
        if recomputable { CacheOptions::new().recomputable() } else { CacheOptions::new() };
    match client.create(key, options) {
        Err(Error::NotFound(Missing::Session(session))) => {
            client.create_session(&session)?;
            Ok(client.create(key, options)?.0)
        }
        Err(refused @ Error::Rejected { reason: Rejection::NotPermitted(_), .. })
            if recomputable =>
        {
            Err(refused)
        }
        Err(Error::Rejected {
            reason: Rejection::WrongKind { .. } | Rejection::NotPermitted(_),
            ..
        }) => {
            client.watch(key)?.wait_ready(Duration::MAX)?;
            client.open(key)
        }
        created => Ok(created?.0),
    }
}
