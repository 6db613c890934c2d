//! One open cache, shared by Python's threads.

use std::sync::Arc;

use ferrow::cache::{Cache, Client, Key, Layout};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::array_pool;
use crate::gil::call_client;
use crate::location::Location;

/// What one thread at a time reads through.
pub(crate) struct Handle {
    pub(crate) cache: Cache,
    /// The layout that the next batch will probably have.
    pub(crate) expected: Option<Layout>,
}

pub(crate) struct Handles {
    pub(crate) location: Location,
    pub(crate) key: Key,
    opened: PyOnceLock<(Arc<Client>, Cache)>,
    /// Locked only under the GIL, which a fork holds too. So no child inherits it locked.
    idle: Mutex<Vec<Handle>>,
}

impl Handles {
    /// Handles that open the cache `key` when they are first used.
    pub(crate) fn unopened(location: Location, key: Key) -> Self {
        Self { location, key, opened: PyOnceLock::new(), idle: Mutex::default() }
    }

    pub(crate) fn new(
        py: Python<'_>,
        location: Location,
        client: Arc<Client>,
        cache: Cache,
    ) -> Self {
        let key = &cache.info().key;
        let handles = Self::unopened(location, key.clone().with_fingerprint(key.fingerprint()));
        _ = handles.opened.set(py, (client, cache));
        handles
    }

    pub(crate) fn is_open(&self, py: Python<'_>) -> bool {
        self.opened.get(py).is_some()
    }

    pub(crate) fn client(&self, py: Python<'_>) -> PyResult<&Client> {
        self.opened(py).map(|(client, _)| &**client)
    }

    /// Lends `work` a handle that no other thread has.
    pub(crate) fn with<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Handle) -> PyResult<T>,
    ) -> PyResult<T> {
        let idle = self.idle.lock().pop();
        let mut handle = match idle {
            Some(handle) => handle,
            None => {
                let cache = self.opened(py)?.1.clone();
                Handle { expected: cache.info().layout.clone(), cache }
            }
        };
        let outcome = work(&mut handle);
        self.idle.lock().push(handle);
        outcome
    }

    /// Threads may race to open it. None waits for another, which a fork could leave behind.
    fn opened(&self, py: Python<'_>) -> PyResult<&(Arc<Client>, Cache)> {
        if let Some(opened) = self.opened.get(py) {
            return Ok(opened);
        }
        let client = self.location.connect(py)?;
        let cache = call_client(py, || client.open(&self.key))?;
        Ok(self.opened.get_or_init(py, || (client, cache)))
    }
}

impl Drop for Handles {
    /// Closing waits for a server that is behind.
    fn drop(&mut self) {
        let open = (self.opened.take(), std::mem::take(self.idle.get_mut()));
        Python::try_attach(|py| {
            array_pool::clear(py);
            py.detach(|| drop(open));
        });
    }
}
