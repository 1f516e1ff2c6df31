//! The two protocols whose pointers Python code cannot read: the buffer protocol and DLPack.

use std::ffi::c_void;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::errors::invalid;

/// The address of the first element of an object that has the buffer protocol.
#[pyfunction]
pub(crate) fn address_of(view: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(PyUntypedBuffer::get(view)?.buf_ptr() as usize)
}

/// `DLTensor`, with which a `DLManagedTensor` begins.
#[repr(C)]
struct Tensor {
    data: usize,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: usize,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// The address, the shape, the strides in elements, the bits of an element, and whether it may be written.
type Layout = (usize, Vec<i64>, Option<Vec<i64>>, u32, bool);

/// Reads a DLPack capsule without consuming it, so that the memory lives as long as the capsule.
#[pyfunction]
pub(crate) fn read_capsule(capsule: &Bound<'_, PyCapsule>) -> PyResult<Layout> {
    // SAFETY: by DLPack's rules a capsule of either name holds that structure, whose arrays have those lengths, and
    // the version comes first in every release.
    unsafe {
        let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() == 1 => {
                let managed = pointer.cast::<Versioned>().as_ref();
                (&managed.tensor, managed.flags)
            }
            Ok(_) => return Err(invalid("the buffer has a DLPack version other than 1")),
            Err(_) => (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0),
        };
        let list =
            |start: *const i64| (0..tensor.dimensions as isize).map(|index| *start.offset(index)).collect();
        let (strides, bits) = (
            (!tensor.strides.is_null()).then(|| list(tensor.strides)),
            u32::from(tensor.bits) * u32::from(tensor.lanes),
        );
        // A tensor that was exported as a copy counts as read-only, since writes would not reach the original.
        Ok((
            tensor.data + tensor.byte_offset,
            list(tensor.shape),
            strides,
            bits,
            flags & (READ_ONLY | IS_COPIED) == 0,
        ))
    }
}
