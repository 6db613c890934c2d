//! `ferrow.Region`.

use ferrow::{Access, Error};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::endpoint::Shared;
use super::waiting::wait;
use crate::array::Dense;

/// Memory that peers reach with `Connection.read` and `write`, until it is closed.
#[pyclass(frozen, module = "ferrow")]
pub(crate) struct Region {
    inner: ferrow::Region,
    endpoint: Shared,
}

impl Region {
    pub(super) fn register(
        py: Python<'_>,
        endpoint: &Shared,
        size: usize,
        writable: bool,
    ) -> PyResult<Self> {
        let access = if writable { Access::ReadWrite } else { Access::Read };
        let inner = wait(py, None, |_| {
            let region = ferrow::Region::new(size, access)?;
            endpoint.register(&region).map(|()| region)
        })?;
        Ok(Self { inner, endpoint: endpoint.clone() })
    }
}

#[pymethods]
impl Region {
    /// What a peer needs to reach it. Send it like any other bytes.
    #[getter]
    fn handle<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.inner.handle().to_bytes())
    }

    /// The memory itself, as a writable array of bytes.
    #[getter]
    fn array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Dense::of_region(py, &self.inner).map(Dense::into_array)
    }

    /// Waits until no peer can reach it. Its arrays stay valid.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, None, |slice| match self.endpoint.deregister_timeout(&self.inner, slice) {
            Err(Error::Rma(_)) => Ok(()),
            outcome => outcome,
        })
    }
}
