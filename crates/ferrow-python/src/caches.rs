//! The connection through which `ferrow.cached` finds and makes its caches.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use ferrow::cache::{
    self, Build, CacheOptions, Client, DEFAULT_SESSION, Error, Key, Loader, Missing,
};
use pyo3::prelude::*;

use crate::cache::Cache;
use crate::capture::capture;
use crate::errors::Failure;
use crate::gil::{call_client, detached};
use crate::handles::Handles;
use crate::location::{Location, Secrets};

/// The caches of one name, on a server or in a pool.
#[pyclass(frozen, module = "ferrow._native")]
pub(crate) struct Caches {
    name: String,
    location: Location,
    client: Arc<Client>,
    /// Who the caller is, unless it is the server's owner. Each user has caches of their own.
    user: Option<u32>,
}

#[pymethods]
impl Caches {
    #[new]
    #[pyo3(signature = (name, *, server=None, secret=None))]
    fn new(
        py: Python<'_>,
        name: String,
        server: Option<String>,
        secret: Option<Secrets>,
    ) -> PyResult<Self> {
        let location = Location::new(server, secret)?;
        let client = location.connect_or_start(py)?;
        let user = call_client(py, || client.server_info())?.user;
        let caches = Self { name, location, client, user };
        if user.is_some() {
            call_client(py, || caches.client.create_session(&caches.session()))?;
        }
        Ok(caches)
    }

    /// The fingerprint of each, from the newest to the oldest.
    fn fingerprints(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let mut all = call_client(py, || self.client.list())?;
        all.retain(|it| it.key.name() == self.name && it.key.session() == self.session());
        all.retain(|it| it.creator == self.user);
        all.sort_by_key(|it| Reverse(it.generation));
        Ok(all.iter().map(|it| it.key.fingerprint().into()).collect())
    }

    /// The cache of rows with this fingerprint, which is made if need be.
    fn rows(&self, py: Python<'_>, fingerprint: &str) -> PyResult<Cache> {
        self.create(py, &self.key(fingerprint))
    }

    /// The cache that holds the log of its inputs, which is made if need be.
    fn inputs(&self, py: Python<'_>, fingerprint: &str) -> PyResult<Cache> {
        self.create(py, &self.key(fingerprint).companion())
    }

    /// The sealed cache of `rows()`, with ids from 0. One process calls `rows`, and the others wait.
    fn build(&self, fingerprint: &str, rows: &Bound<'_, PyAny>) -> PyResult<Cache> {
        let (py, key) = (rows.py(), self.key(fingerprint));
        // It stays open until it is opened for reading, so that it is not evicted.
        let _built = loop {
            match call_client(py, || self.client.build(&key, CacheOptions::new().recomputable()))? {
                Build::Won(loader) => {
                    let cache = call_client(py, || self.client.watch(&key))?;
                    break load(loader, rows).map(|()| cache)?;
                }
                Build::Attached(cache) => match call_client(py, || cache.wait_ready(Duration::MAX))
                {
                    Err(Failure::Cache(Error::Dropped(_))) => {}
                    ready => break ready.map(|_| cache)?,
                },
            }
        };
        Ok(self.wrap(py, call_client(py, || self.client.open(&key))?))
    }

    /// Drops those of these caches that nobody has open.
    fn drop_unused(&self, py: Python<'_>, fingerprints: Vec<String>) -> PyResult<()> {
        let drop = |key: Key| match self.client.stat(&key) {
            Ok(info) if info.clients == 0 => {
                self.client.giving_up_lost_members().drop_cache(key).map(drop)
            }
            Ok(_) | Err(Error::NotFound(Missing::Cache(_))) => Ok(()),
            Err(error) => Err(error),
        };
        Ok(call_client(py, || fingerprints.iter().map(|it| self.key(it)).try_for_each(drop))?)
    }
}

impl Caches {
    fn key(&self, fingerprint: &str) -> Key {
        Key::new(&self.name).in_session(self.session()).with_fingerprint(fingerprint)
    }

    fn session(&self) -> String {
        self.user.map_or(DEFAULT_SESSION.into(), |user| format!("user-{user}"))
    }

    fn create(&self, py: Python<'_>, key: &Key) -> PyResult<Cache> {
        let (cache, _) =
            call_client(py, || self.client.create(key, CacheOptions::new().recomputable()))?;
        Ok(self.wrap(py, cache))
    }

    fn wrap(&self, py: Python<'_>, cache: cache::Cache) -> Cache {
        Cache { handles: Handles::new(py, self.location.clone(), self.client.clone(), cache) }
    }
}

fn load(mut loader: Loader, rows: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = rows.py();
    let mut push_all = || {
        rows.call0()?.try_iter()?.try_for_each(|row| {
            let row = capture(&row?)?;
            call_client(py, || loader.push_rows(row.layout(), 1, row.bytes()))?;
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
