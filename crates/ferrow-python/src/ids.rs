//! Row ids, as Python holds them.

use numpy::prelude::*;
use numpy::{PyArray1, PyUntypedArray};
use pyo3::exceptions::{PyKeyError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::imports;

const MAX_IDS: usize = 1 << 28;

/// What the ids are for, which decides what a number is that no row can have.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Reading,
    Writing,
}

pub(crate) fn one(id: &Bound<'_, PyAny>, purpose: Purpose) -> PyResult<u64> {
    id.extract().map_err(|error: PyErr| match purpose {
        _ if error.is_instance_of::<PyTypeError>(id.py()) => {
            PyTypeError::new_err(format!("an id is an integer, not {id:?}"))
        }
        _ if !error.is_instance_of::<PyOverflowError>(id.py()) => error,
        Purpose::Reading => PyKeyError::new_err((id.clone().unbind(),)),
        Purpose::Writing => {
            PyValueError::new_err(format!("an id is from 0 to 2**64 - 1, not {id}"))
        }
    })
}

pub(crate) fn many(ids: &Bound<'_, PyAny>, purpose: Purpose) -> PyResult<Vec<u64>> {
    let check_count = |count| match count {
        ..=MAX_IDS => Ok(()),
        _ => Err(PyValueError::new_err(format!("one call takes at most {MAX_IDS} ids"))),
    };
    if let Ok(array) = ids.cast::<PyUntypedArray>() {
        check_count(array.len())?;
        if array.ndim() != 1 || !(array.is_empty() || b"iuO".contains(&array.dtype().kind())) {
            let (element, shape) = (array.dtype(), array.shape());
            return Err(PyTypeError::new_err(format!(
                "ids are integers in one dimension, not {element}{shape:?}"
            )));
        }
        let signed = ids.cast::<PyArray1<i64>>().ok().and_then(|array| array.to_vec().ok());
        return match signed.filter(|ids| ids.iter().fold(0, |all, id| all | id) >= 0) {
            Some(ids) => Ok(ids.into_iter().map(i64::cast_unsigned).collect()),
            None => many(&ids.call_method0("tolist")?, purpose),
        };
    }
    if !ids.is_exact_instance_of::<PyList>() && imports::is_tensor(ids)? {
        return many(&ids.call_method0("cpu")?.call_method0("numpy")?, purpose);
    }
    let Some(each) = ids.try_iter().ok().filter(|_| !ids.is_instance_of::<PyBytes>()) else {
        return Err(PyTypeError::new_err("ids are a list, a range or an array of integers"));
    };
    let expected = ids.len().unwrap_or(0);
    check_count(expected)?;
    let mut all = Vec::with_capacity(expected);
    for id in each {
        all.push(one(&id?, purpose)?);
        check_count(all.len())?;
    }
    Ok(all)
}
