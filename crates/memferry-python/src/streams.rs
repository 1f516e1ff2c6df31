//! The `stream` argument.

use memferry::CudaStream;
use pyo3::prelude::*;

use crate::arguments::InArgument;
use crate::python;

pub(crate) enum StreamChoice {
    /// The current stream of the framework that owns the memory.
    Current,
    Named(Option<CudaStream>),
}

impl FromPyObject<'_, '_> for StreamChoice {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<&str>() {
            Ok("current") => Ok(Self::Current),
            _ if object.is_none() => Ok(Self::Named(None)),
            _ => named(&object).map(|stream| Self::Named(Some(stream))),
        }
    }
}

impl StreamChoice {
    /// The named stream or none, for an operation that has no buffer and so no current stream.
    pub(crate) fn exactly(stream: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        stream.map(named).transpose().map(Self::Named).in_argument("stream")
    }

    /// The stream of an operation that can follow only one.
    pub(crate) fn resolve_one(&self, py: Python<'_>, sources: &[Py<PyAny>]) -> PyResult<Option<CudaStream>> {
        match self.resolve(py, sources)?[..] {
            [_, _, ..] => {
                Err(crate::errors::invalid("the region's parts have several current streams, so name one"))
            }
            ref streams => Ok(streams.first().copied()),
        }
    }

    /// The streams that the operation must wait for, without duplicates.
    pub(crate) fn resolve<'a>(
        &self,
        py: Python<'_>,
        sources: impl IntoIterator<Item = &'a Py<PyAny>>,
    ) -> PyResult<Vec<CudaStream>> {
        match self {
            Self::Named(stream) => Ok(stream.iter().copied().collect()),
            Self::Current => {
                let mut streams = Vec::new();
                for source in sources {
                    let found = from_optional_tuple(source.call0(py)?.bind(py))?;
                    streams.extend(found.filter(|stream| !streams.contains(stream)));
                }
                Ok(streams)
            }
        }
    }
}

/// Converts a stream that the caller has named: a framework's stream object, or a handle.
pub(crate) fn named(object: &Bound<'_, PyAny>) -> PyResult<CudaStream> {
    from_tuple(&python!(object.py(), "_streams", "describe")?.call1((object,))?)
}

/// Converts a `Stream` of `_streams.py`, which is a handle and its GPU.
pub(crate) fn from_tuple(stream: &Bound<'_, PyAny>) -> PyResult<CudaStream> {
    from_optional_tuple(stream)?.ok_or_else(|| crate::errors::invalid("the object is not a CUDA stream"))
}

/// Converts `None`, or a tuple of a stream handle and its GPU if that is known.
fn from_optional_tuple(found: &Bound<'_, PyAny>) -> PyResult<Option<CudaStream>> {
    Ok(found.extract::<Option<(usize, Option<u32>)>>()?.map(|(handle, gpu)| {
        // SAFETY: the stream is used only during the Python call that named it, or for which it is current.
        let stream = unsafe { CudaStream::from_raw(handle as _) };
        gpu.map_or(stream, |gpu| stream.on_gpu(gpu))
    }))
}
