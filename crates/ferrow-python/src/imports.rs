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
    from_buffer = "numpy" "frombuffer";
    ndarray = "numpy" "ndarray";
    numpy_scalar = "numpy" "generic";
    bfloat16 = "torch" "bfloat16";
    from_numpy = "torch" "from_numpy";
    int16 = "torch" "int16";
    tensor = "torch" "Tensor";
    modules = "sys" "modules";
    run_task = "ferrow._tasks" "run";
    rows_of = "ferrow._rows.batches" "rows_of";
    put_together = "ferrow._rows.kinds" "put_together";
    stackable_kinds = "ferrow._rows.kinds" "STACKABLE_KINDS";
    take_apart = "ferrow._rows.kinds" "take_apart";
    viewable_kinds = "ferrow._rows.kinds" "VIEWABLE_KINDS";
    fill_object = "ferrow._rows.objects" "fill";
    make_object = "ferrow._rows.objects" "make";
}

/// Whether `value` is a `torch.Tensor`, and of no subclass. It does not import PyTorch.
pub(crate) fn is_tensor(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = value.py();
    let torch = modules(py)?.cast::<PyDict>()?.get_item(pyo3::intern!(py, "torch"))?;
    Ok(torch.is_some_and(|torch| !torch.is_none()) && value.get_type().is(tensor(py)?))
}
