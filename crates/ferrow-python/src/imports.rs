//! The Python objects that this module calls. Each is imported at its first use.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

macro_rules! imports {
    ($($function:ident = $module:literal $name:literal;)*) => {$(
        pub(crate) fn $function(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
            static OBJECT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            OBJECT.import(py, $module, $name)
        }
    )*};
}

imports! {
    as_array = "numpy" "asarray";
    memmap = "numpy" "memmap";
    ndarray = "numpy" "ndarray";
    numpy_scalar = "numpy" "generic";
    bfloat16 = "torch" "bfloat16";
    from_numpy = "torch" "from_numpy";
    int16 = "torch" "int16";
    tensor = "torch" "Tensor";
    modules = "sys" "modules";
    put_together = "ferrow._adapters" "put_together";
    stackable_kinds = "ferrow._adapters" "STACKABLE_KINDS";
    take_apart = "ferrow._adapters" "take_apart";
}

/// Whether `value` is a `torch.Tensor`, and of no subclass. It does not import PyTorch.
pub(crate) fn is_tensor(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = value.py();
    let torch = modules(py)?.cast::<PyDict>()?.get_item(pyo3::intern!(py, "torch"))?;
    Ok(torch.is_some_and(|torch| !torch.is_none()) && value.get_type().is(tensor(py)?))
}
