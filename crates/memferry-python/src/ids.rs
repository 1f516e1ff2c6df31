//! Block ids, which stay on the GPU if they are there.

use memferry::{BlockIds, GpuIds};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::integers::{Integers, converted, in_host_memory};
use crate::{python, streams};

pub(crate) enum Ids {
    Host(Integers),
    Snapshot(BlockIds),
}

impl Ids {
    /// For an array on a GPU, this queues a snapshot on the array's current stream.
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Some(integers) = in_host_memory(object)? {
            return Ok(Self::Host(integers));
        }
        let py = object.py();
        let found = python!(py, "_ids", "for_snapshot")?.call1((object,))?;
        let Some((array, stream)) = found.extract::<Option<(GpuArray, Bound<'_, PyAny>)>>()? else {
            return converted(object).map(Self::Host);
        };
        let (ids, stream) = (array.ids(), streams::from_tuple(&stream)?);
        py.detach(|| ids.snapshot(stream)).map(Self::Snapshot).or_raise()
    }

    pub(crate) fn into_list(self) -> BlockIds {
        match self {
            Self::Host(integers) => BlockIds::new(&integers),
            Self::Snapshot(ids) => ids,
        }
    }
}

/// The `GpuArray` of `_ids.py`.
#[derive(FromPyObject)]
pub(crate) struct GpuArray {
    address: usize,
    length: usize,
    item_size: usize,
    /// Keeps the memory allocated.
    pub(crate) owner: Py<PyAny>,
    pub(crate) stream_source: Option<Py<PyAny>>,
}

impl GpuArray {
    /// An array that the kernels of a prepared batch can read in place.
    pub(crate) fn in_place(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        python!(object.py(), "_ids", "in_place")?.call1((object,))?.extract()
    }

    pub(crate) fn ids(&self) -> GpuIds {
        // SAFETY: a prepared batch keeps the owner. For a snapshot, the array's framework frees it in stream order.
        unsafe {
            match self.item_size {
                4 => GpuIds::from_i32(self.address as _, self.length),
                _ => GpuIds::from_i64(self.address as _, self.length),
            }
        }
    }
}
