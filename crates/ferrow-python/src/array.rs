//! NumPy arrays and tensors as bytes.

use std::ffi::c_int;
use std::sync::Arc;
use std::{ptr, slice};

use ferrow::cache::{ElementType, Row};
use ferrow::{Bytes, Region};
use numpy::npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, get_type_object, npy_intp};
use numpy::prelude::*;
use numpy::{PyArrayDescr, PyUntypedArray, dtype};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::imports;

/// A NumPy array in C order, whose elements hold no pointers.
pub(crate) struct Dense<'py> {
    array: Bound<'py, PyUntypedArray>,
    /// For `bfloat16`, which NumPy lacks, the array's own type is `int16`.
    element: ElementType,
}

/// What read-only arrays may lie in.
#[derive(Clone)]
pub(crate) enum Owner {
    Row(Row),
    Bytes(Bytes),
}

/// Keeps memory that is not Python's for as long as an array looks at it.
#[pyclass(frozen, module = "ferrow._native")]
struct SharedPages(#[expect(dead_code, reason = "it is only held")] Box<dyn Send + Sync>);

/// Memory of NumPy's, on which one array after another may lie.
pub(crate) struct Block(Py<PyUntypedArray>);

impl Block {
    pub(crate) fn new(py: Python<'_>, bytes: u64) -> PyResult<Self> {
        Dense::empty(py, ElementType::U8, &[bytes]).map(|dense| Self(dense.array.unbind()))
    }

    /// `array`, which is new, and must be of so many writable bytes.
    pub(crate) fn of(array: &Bound<'_, PyAny>, bytes: u64) -> PyResult<Self> {
        Dense::of_destination(array, ElementType::U8, &[bytes]).map(|it| Self(it.array.unbind()))
    }

    pub(crate) fn clone_ref(&self, py: Python<'_>) -> Self {
        Self(self.0.clone_ref(py))
    }

    /// Every array, tensor or buffer on it holds a reference to it, directly or through another.
    pub(crate) fn is_unused(&self, _: Python<'_>) -> bool {
        // SAFETY: it is a live object, and the GIL is held.
        unsafe { pyo3::ffi::Py_REFCNT(self.0.as_ptr()) == 1 }
    }

    /// All of its memory, for other threads to write.
    ///
    /// # Safety
    /// Nothing else may read or write it until every part of the result has been dropped.
    pub(crate) unsafe fn lend(&self, py: Python<'_>) -> Lent {
        let whole = Dense { array: self.0.bind(py).clone(), element: ElementType::U8 };
        Lent { start: whole.data(), length: whole.size(), block: self.clone_ref(py).into() }
    }
}

/// A part of a [`Block`] that only its holder may touch. It counts as a use of the block.
pub(crate) struct Lent {
    start: *mut u8,
    length: usize,
    block: Arc<Block>,
}

// SAFETY: it stands for a `&mut [u8]`, and a `Block` may be sent and shared.
unsafe impl Send for Lent {}

impl Lent {
    /// Takes off its first `length` bytes.
    pub(crate) fn split_to(&mut self, length: usize) -> Self {
        let head = Self { start: self.start, length, block: self.block.clone() };
        self.length = self.length.checked_sub(length).expect("the block is large enough");
        self.start = self.start.wrapping_add(length);
        head
    }
}

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: `block` keeps the memory alive, and no two parts overlap.
        unsafe { slice::from_raw_parts_mut(self.start, self.length) }
    }
}

impl<'py> Dense<'py> {
    /// A new array, not yet filled.
    pub(crate) fn empty(py: Python<'py>, element: ElementType, shape: &[u64]) -> PyResult<Self> {
        // SAFETY: without data, NumPy allocates its own.
        unsafe { Self::over(py, element, shape, (ptr::null(), 0)) }
    }

    /// Likewise, at `offset` in `block`, which is large enough.
    pub(crate) fn within(
        py: Python<'py>,
        (block, offset): (&Block, usize),
        element: ElementType,
        shape: &[u64],
    ) -> PyResult<Self> {
        let whole = Self { array: block.0.bind(py).clone(), element: ElementType::U8 };
        let data = whole.data().wrapping_add(offset);
        // SAFETY: the array is given the owner of that memory, and is not used if it overruns it.
        let part = unsafe { Self::over(py, element, shape, (data, NPY_ARRAY_WRITEABLE)) }?;
        if offset + part.size() > whole.size() {
            return Err(PyValueError::new_err("the base of an earlier array has been changed"));
        }
        part.holding(whole.into_array())
    }

    /// A read-only array on `bytes`, which lie in `owner`.
    pub(crate) fn view(
        py: Python<'py>,
        (element, shape): (ElementType, &[u64]),
        (owner, bytes): (&Owner, &[u8]),
    ) -> PyResult<Self> {
        let whole = match owner {
            Owner::Row(row) => row.bytes().as_ptr_range(),
            Owner::Bytes(bytes) => bytes.as_ptr_range(),
        };
        let part = bytes.as_ptr_range();
        assert!(whole.start <= part.start && part.end <= whole.end);
        let pages = Bound::new(py, SharedPages(Box::new(owner.clone())))?;
        // SAFETY: the array is given `pages`, which keep `bytes` alive.
        let view = unsafe { Self::over(py, element, shape, (bytes.as_ptr(), 0)) }?;
        assert_eq!(view.size(), bytes.len());
        view.holding(pages.into_any())
    }

    /// A writable array on all of `region`, which was made by `Region::new`.
    pub(crate) fn of_region(py: Python<'py>, region: &Region) -> PyResult<Self> {
        assert!(region.read_only_bytes().is_none());
        let pages = Bound::new(py, SharedPages(Box::new(region.clone())))?;
        let memory = (region.as_ptr().cast_const(), NPY_ARRAY_WRITEABLE);
        // SAFETY: the array is given a clone of the region, which may be written while that lives.
        unsafe { Self::over(py, ElementType::U8, &[region.size() as u64], memory) }?
            .holding(pages.into_any())
    }

    /// `value` as it is if it is in C order, or else a copy. `None` for elements of other types.
    pub(crate) fn of_array(value: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let py = value.py();
        let array = match value.cast::<PyUntypedArray>() {
            Ok(array) if array.is_c_contiguous() => array.clone(),
            _ => imports::as_array(py)?.call1((value, py.None(), "C"))?.cast_into()?,
        };
        Ok(element_of(&array.dtype())?.map(|element| Self { array, element }))
    }

    /// Likewise for a tensor. `None` unless it is a plain one on the CPU.
    pub(crate) fn of_tensor(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let Some((array, is_bfloat)) = array_in(tensor)? else { return Ok(None) };
        let dense = Self::of_array(&array)?;
        Ok(dense.map(|it| if is_bfloat { Self { element: ElementType::BF16, ..it } } else { it }))
    }

    /// The memory of `out`, an array or a tensor that is to take `shape` elements of `element`.
    pub(crate) fn of_destination(
        out: &Bound<'py, PyAny>,
        element: ElementType,
        shape: &[u64],
    ) -> PyResult<Self> {
        // NumPy would be given a copy of a tensor that is conjugated or negated lazily.
        let is_lazy = || -> PyResult<bool> {
            Ok(out.call_method0("is_conj")?.is_truthy()?
                || out.call_method0("is_neg")?.is_truthy()?)
        };
        let inside = if imports::is_tensor(out)? && !is_lazy()? { array_in(out)? } else { None };
        let (array, is_bfloat) = inside.unwrap_or_else(|| (out.clone(), false));
        let array = array.cast_into::<PyUntypedArray>().map_err(|_| {
            PyTypeError::new_err("out must be a NumPy array, or a plain tensor on the CPU")
        })?;
        let dense = Self { array, element };
        let fits = dense.array.dtype().is_equiv_to(&descriptor(out.py(), element)?)
            && is_bfloat == (element == ElementType::BF16)
            && dense.shape() == shape;
        if !fits {
            let (found, found_shape) = (out.getattr("dtype")?, dense.shape());
            return Err(PyValueError::new_err(format!(
                "out is {found}{found_shape:?}, and these rows are {element}{shape:?}"
            )));
        }
        // SAFETY: it is a live array, and the GIL is held.
        let flags = unsafe { (*dense.array.as_array_ptr()).fields.flags };
        if flags & NPY_ARRAY_WRITEABLE == 0 || !dense.array.is_c_contiguous() {
            return Err(PyValueError::new_err("out must be writable, and contiguous in C order"));
        }
        Ok(dense)
    }

    pub(crate) fn element(&self) -> ElementType {
        self.element
    }

    pub(crate) fn shape(&self) -> Vec<u64> {
        self.array.shape().iter().map(|&length| length as u64).collect()
    }

    /// As with NumPy's own calls, it is for the user not to change the array from another thread.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the array is contiguous, and `self` keeps it alive.
        unsafe { slice::from_raw_parts(self.data(), self.size()) }
    }

    /// Only for an array that is new, or from [`of_destination`](Self::of_destination).
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`. Those arrays are writable, and any bytes are valid elements.
        unsafe { slice::from_raw_parts_mut(self.data(), self.size()) }
    }

    pub(crate) fn into_array(self) -> Bound<'py, PyAny> {
        self.array.into_any()
    }

    /// A tensor on the same memory.
    pub(crate) fn into_tensor(self) -> PyResult<Bound<'py, PyAny>> {
        let py = self.array.py();
        let tensor = imports::from_numpy(py)?.call1((self.array,))?;
        if self.element != ElementType::BF16 {
            return Ok(tensor);
        }
        tensor.call_method1(intern!(py, "view"), (imports::bfloat16(py)?,))
    }

    fn size(&self) -> usize {
        self.array.len() * self.element.bytes()
    }

    fn data(&self) -> *mut u8 {
        // SAFETY: it is a live array, whose data pointer never changes.
        let data = unsafe { (*self.array.as_array_ptr()).fields.data };
        if data.is_null() { ptr::dangling_mut() } else { data.cast() }
    }

    /// Has the array keep `owner` alive.
    fn holding(self, owner: Bound<'py, PyAny>) -> PyResult<Self> {
        let py = owner.py();
        // SAFETY: both are live objects, and the call takes over the reference to `owner`.
        let status = unsafe {
            PY_ARRAY_API.PyArray_SetBaseObject(py, self.array.as_array_ptr(), owner.into_ptr())
        };
        if status == 0 { Ok(self) } else { Err(PyErr::fetch(py)) }
    }

    /// # Safety
    /// Unless `data` is null, it holds these elements for as long as the array lives.
    unsafe fn over(
        py: Python<'py>,
        element: ElementType,
        shape: &[u64],
        (data, flags): (*const u8, c_int),
    ) -> PyResult<Self> {
        let mut lengths: Vec<_> = shape.iter().map(|&length| length as npy_intp).collect();
        let descriptor = descriptor(py, element)?;
        // SAFETY: the call takes over the descriptor, checks the lengths and copies them. With no
        // flags, an array on `data` is read-only. It returns a new array, or null with an error.
        let array: Bound<'py, PyUntypedArray> = unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                descriptor.into_dtype_ptr(),
                lengths.len() as c_int,
                lengths.as_mut_ptr(),
                ptr::null_mut(),
                data.cast_mut().cast(),
                flags,
                ptr::null_mut(),
            );
            Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked()
        };
        // NumPy widens strings of no characters.
        if array.dtype().itemsize() != element.bytes() {
            return Err(PyTypeError::new_err(format!("NumPy makes no arrays of {element}")));
        }
        Ok(Self { array, element })
    }
}

/// An array on the memory of `tensor`, and whether its `int16` stand for `bfloat16`.
fn array_in<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Option<(Bound<'py, PyAny>, bool)>> {
    let py = tensor.py();
    // Most tensors convert as they are, in half the time.
    if let Ok(array) = tensor.call_method0(intern!(py, "numpy")) {
        return Ok(Some((array, false)));
    }
    if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Ok(None);
    }
    let is_bfloat = tensor.getattr(intern!(py, "dtype"))?.is(imports::bfloat16(py)?);
    let options = PyDict::new(py);
    options.set_item(intern!(py, "force"), true)?;
    let convert = || {
        let bits = is_bfloat.then(|| tensor.call_method1("view", (imports::int16(py)?,)));
        let bits = bits.transpose()?;
        bits.as_ref().unwrap_or(tensor).call_method(intern!(py, "numpy"), (), Some(&options))
    };
    match convert() {
        Ok(array) => Ok(Some((array, is_bfloat))),
        // Sparse, nested and quantized tensors, and types that NumPy lacks.
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => Ok(None),
        Err(error) => Err(error),
    }
}

fn element_of(descriptor: &Bound<'_, PyArrayDescr>) -> PyResult<Option<ElementType>> {
    /// NumPy's own types have smaller numbers.
    const FIRST_USER_TYPE: c_int = 256;
    if descriptor.has_object() || descriptor.has_fields() || descriptor.num() >= FIRST_USER_TYPE {
        return Ok(None);
    }
    if let Some(common) = COMMON.into_iter().find(|&it| is_described_by(it, descriptor)) {
        return Ok(Some(common));
    }
    let text = descriptor.getattr(intern!(descriptor.py(), "str"))?;
    Ok(text.extract::<&str>()?.parse().ok().filter(|element: &ElementType| element.bytes() > 0))
}

/// The types that are found without text.
const COMMON: [ElementType; 4] =
    [ElementType::U8, ElementType::F32, ElementType::I64, ElementType::I32];

fn is_described_by(element: ElementType, found: &Bound<'_, PyArrayDescr>) -> bool {
    descriptor(found.py(), element).is_ok_and(|it| it.is(found))
}

fn descriptor(py: Python<'_>, element: ElementType) -> PyResult<Bound<'_, PyArrayDescr>> {
    Ok(match element {
        ElementType::U8 => dtype::<u8>(py),
        ElementType::I32 => dtype::<i32>(py),
        ElementType::I64 => dtype::<i64>(py),
        ElementType::F32 => dtype::<f32>(py),
        ElementType::BF16 => dtype::<i16>(py),
        _ => PyArrayDescr::new(py, element.to_string())?,
    })
}
