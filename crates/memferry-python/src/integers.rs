//! Ids, offsets and lengths, from a list or from an array with no Python work for each element.

use std::ops::Deref;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyList, PyRange, PyRangeMethods};

use crate::errors::invalid;
use crate::{exit, python};

/// The most blocks and spans that a batch has.
const MAX_ITEMS: usize = 1 << 24;

pub(crate) enum Integers {
    /// A contiguous, aligned array of `i64`, which is what NumPy and PyTorch make by default.
    InPlace(PyUntypedBuffer),
    Copied(Vec<i64>),
}

impl Deref for Integers {
    type Target = [i64];

    fn deref(&self) -> &[i64] {
        match self {
            // SAFETY: the export keeps the items in place, and callers must not change an array during the call.
            Self::InPlace(array) => unsafe {
                std::slice::from_raw_parts(array.buf_ptr().cast(), array.item_count())
            },
            Self::Copied(values) => values,
        }
    }
}

/// Reads a list that holds nothing but `int`s that fit. It takes no reference to each item, which under the stable
/// ABI costs more than reading it, and SGLang passes tens of thousands for each transfer.
fn plain_integers(list: &Bound<'_, PyList>) -> Option<Vec<i64>> {
    let mut values = Vec::with_capacity(list.len());
    for index in 0..list.len() {
        let mut overflow = 0;
        // SAFETY: the index is within the list, and its item is alive: we hold the GIL, and reading an exact `int`
        // runs no Python code that could change the list.
        let value = unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), index as ffi::Py_ssize_t);
            (ffi::PyLong_CheckExact(item) != 0)
                .then(|| ffi::PyLong_AsLongLongAndOverflow(item, &mut overflow))
        };
        values.push(value.filter(|_| overflow == 0)?);
    }
    Some(values)
}

/// Expands a range. Python would take a second for a long one, and could not be interrupted meanwhile.
fn expand(range: &Bound<'_, PyRange>) -> PyResult<Vec<i64>> {
    let (start, step, count) = (range.start()? as i64, range.step()? as i64, range.len()?);
    if count > MAX_ITEMS {
        return Err(invalid(format!("the range has {count} items, and a batch has at most {MAX_ITEMS}")));
    }
    Ok((0..count as i64).map(|index| start.saturating_add(index.saturating_mul(step))).collect())
}

pub(crate) fn integers(object: &Bound<'_, PyAny>) -> PyResult<Integers> {
    in_host_memory(object)?.map_or_else(|| converted(object), Ok)
}

/// The integers of a list, a range or an array with the buffer protocol. It is `None` for anything else.
pub(crate) fn in_host_memory(object: &Bound<'_, PyAny>) -> PyResult<Option<Integers>> {
    let py = object.py();
    exit::protect_thread();
    py.check_signals()?;
    if let Ok(list) = object.cast::<PyList>() {
        if let Some(values) = plain_integers(list) {
            return Ok(Some(Integers::Copied(values)));
        }
        if list.iter().any(|item| item.is_instance_of::<PyBool>()) {
            return Err(invalid("ids, offsets and lengths must be integers, not a mask of booleans"));
        }
        return list.extract().map(Integers::Copied).map(Some);
    } else if let Ok(range) = object.cast::<PyRange>() {
        return expand(range).map(Integers::Copied).map(Some);
    } else if object.is_instance_of::<PyBytes>() || object.is_instance_of::<PyByteArray>() {
        return Err(invalid(
            "bytes do not say how wide their integers are; use numpy.frombuffer or memoryview.cast",
        ));
    }
    PyUntypedBuffer::get(object).ok().map(|array| of_array(py, array)).transpose()
}

/// The integers of a tensor or of any other iterable, which Python code brings to the host.
pub(crate) fn converted(object: &Bound<'_, PyAny>) -> PyResult<Integers> {
    let on_host = python!(object.py(), "_ids", "integers_on_host")?.call1((object,))?;
    of_array(object.py(), PyUntypedBuffer::get(&on_host)?)
}

fn of_array(py: Python<'_>, array: PyUntypedBuffer) -> PyResult<Integers> {
    if array.item_count() == 0 {
        return Ok(Integers::Copied(Vec::new()));
    } else if array.format().to_bytes().starts_with(b">") {
        return Err(invalid("the array of integers is big-endian; convert it with astype(int)"));
    } else if array.as_typed::<i64>().is_ok() && array.is_c_contiguous() {
        return Ok(Integers::InPlace(array));
    }
    macro_rules! widen {
        ($($type:ty),*) => {$(
            if let Ok(typed) = array.as_typed::<$type>() {
                // A value above `i64::MAX` lies outside any buffer, so it saturates and then fails the bounds check.
                let wide = typed.to_vec(py)?.into_iter().map(|value| value.try_into().unwrap_or(i64::MAX));
                return Ok(Integers::Copied(wide.collect()));
            }
        )*};
    }
    widen!(i32, i64, u32, u64, i16, u16, i8, u8);
    Err(invalid(format!(
        "ids, offsets and lengths must be integers, aligned in memory, and this array has the format {:?}",
        array.format()
    )))
}
