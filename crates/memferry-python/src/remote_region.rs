//! The `RemoteRegion` class.

use pyo3::prelude::*;

use crate::arguments::arg;
use crate::errors::invalid;
use crate::fork::ProcessLocal;
use crate::strides::PartStrides;
use crate::view::{PartChoice, View, ViewLayout};
use crate::{abbreviated, key};

/// A peer's region, from `Endpoint.open`.
#[pyclass(frozen, weakref, module = "memferry")]
pub(crate) struct RemoteRegion {
    pub(crate) inner: ProcessLocal<memferry::RemoteRegion>,
    pub(crate) strides: PartStrides,
    peer: memferry::Endpoint,
}

impl RemoteRegion {
    pub(crate) fn is_strided(&self) -> bool {
        !self.strides.is_empty()
    }

    pub(crate) fn open(py: Python<'_>, peer: &memferry::Endpoint, key: &[u8]) -> PyResult<Self> {
        let (inner, strides) = key::open(py, peer, key)?;
        Ok(Self { inner: ProcessLocal::new(inner), strides, peer: peer.clone() })
    }

    /// Where a single buffer of `length` bytes goes. A view with no offset and no strides means the part's first
    /// elements, and any other means bytes as they lie in memory.
    pub(crate) fn view_for(
        &self,
        layout: ViewLayout,
        length: u64,
    ) -> PyResult<memferry::View<'_, memferry::RemoteRegion>> {
        let rows = match self.strides.get(&layout.part) {
            Some(strides) if layout.names_only_a_part() => strides.rows_for(layout.part, length)?,
            _ => layout.rows,
        };
        Ok(layout.with_rows(rows).of(&*self.inner))
    }

    /// Like `view_for`, for the word of an atomic, which must be contiguous.
    pub(crate) fn view_for_word(
        &self,
        layout: ViewLayout,
        size: u64,
    ) -> PyResult<memferry::View<'_, memferry::RemoteRegion>> {
        let part = layout.part;
        if let Some(strides) = self.strides.get(&part)
            && layout.names_only_a_part()
            && !matches!(strides.rows_for(part, size), Ok(None))
        {
            return Err(invalid(format!(
                "part {part} of the remote region is a strided array that does not start with a word of {size} bytes; \
                 name the word with view(part={part}, offset=...)"
            )));
        }
        Ok(layout.of(&*self.inner))
    }
}

#[pymethods]
impl RemoteRegion {
    /// The length of each part in bytes.
    #[getter]
    fn lengths(&self) -> Vec<u64> {
        self.inner.lengths().to_vec()
    }

    /// A place in the region, and how blocks lie from there, all in bytes. See `View`.
    #[pyo3(signature = (*, part = PartChoice(Some(0)), offset = None, block_stride = None, row_size = None, row_stride = None))]
    fn view(
        this: Bound<'_, Self>,
        #[pyo3(from_py_with = arg::part)] part: PartChoice,
        #[pyo3(from_py_with = arg::offset)] offset: Option<u64>,
        #[pyo3(from_py_with = arg::block_stride)] block_stride: Option<u64>,
        #[pyo3(from_py_with = arg::row_size)] row_size: Option<u64>,
        #[pyo3(from_py_with = arg::row_stride)] row_stride: Option<u64>,
    ) -> PyResult<View> {
        View::new(this.into_any(), part, offset, block_stride, (row_size, row_stride))
    }

    fn __repr__(&self) -> String {
        format!("RemoteRegion(peer={:?}, lengths={})", self.peer, abbreviated(self.inner.lengths()))
    }
}
