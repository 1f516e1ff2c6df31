//! The signals and checksums of a get, put or copy.

use memferry::{Checksums, Transfer};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes};

use crate::python;

/// The argument `checksums`: false, true, or the values to expect.
pub(crate) struct ChecksumChoice(pub(crate) Option<Checksums>);

impl FromPyObject<'_, '_> for ChecksumChoice {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_none() || object.is_instance_of::<PyBool>() {
            return Ok(Self(object.is_truthy()?.then(Checksums::new)));
        }
        let bytes =
            python!(object.py(), "_ids", "checksum_bytes")?.call1((object,))?.cast_into::<PyBytes>()?;
        let expected: Vec<_> =
            bytes.as_bytes().as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok(Self(Some(Checksums::expecting(expected))))
    }
}

/// The checksums that a transfer made, as an `array.array` of unsigned 64-bit integers.
pub(crate) fn checksum_array<'py>(py: Python<'py>, checksums: &Checksums) -> PyResult<Bound<'py, PyAny>> {
    let bytes: Vec<_> = checksums.values().into_iter().map(u64::to_le_bytes).collect();
    py.import("array")?.call_method1("array", ("Q", PyBytes::new(py, bytes.as_flattened())))
}

/// The keywords of a get or put that the core takes on a `Transfer`.
pub(crate) struct Options {
    pub(crate) after_signal: Option<u64>,
    pub(crate) then_signal: Option<u64>,
    pub(crate) checksums: ChecksumChoice,
}

impl Options {
    pub(crate) fn on<'a>(&self, peer: &'a memferry::Endpoint) -> Transfer<'a> {
        let transfer = self.after_signal.into_iter().fold(peer.transfer(), Transfer::after_signal);
        let transfer = self.then_signal.into_iter().fold(transfer, Transfer::then_signal);
        self.checksums.0.iter().fold(transfer, Transfer::checksums)
    }
}
