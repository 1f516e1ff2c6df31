//! Regions, ours and peers', and views of them.

use std::sync::Arc;

use memferry::Access;
use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::buffers::{Held, Use, bytes_of, length_to_read};
use crate::errors::{OrRaise, invalid, raise};
use crate::fork::Uninherited;
use crate::home::Home;
use crate::request::Request;

pub(crate) type Registered = memferry::Region<Vec<Held>>;

fn access_named(name: &str) -> PyResult<Access> {
    crate::named(
        "access",
        name,
        &[("read", Access::Read), ("write", Access::Write), ("read_write", Access::ReadWrite)],
    )
}

/// One or many registered buffers, its *parts*, under one key. It keeps them alive, and is revoked when it is
/// garbage-collected.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct Region {
    inner: Uninherited<RwLock<Option<Arc<Registered>>>>,
    /// What `register` or `register_all` was given.
    object: Mutex<Option<Py<PyAny>>>,
    pub(crate) stream_sources: Vec<Py<PyAny>>,
    key: Vec<u8>,
    lengths: Vec<u64>,
    home: Arc<Home>,
}

impl Region {
    pub(crate) fn register<'py>(
        home: &Arc<Home>,
        object: &Bound<'py, PyAny>,
        buffers: impl Iterator<Item = Bound<'py, PyAny>>,
        access: Option<&str>,
    ) -> PyResult<Self> {
        let (py, worker) = (object.py(), home.worker()?);
        let parts: Vec<_> = buffers.map(|buffer| Held::new(&buffer, Use::Region)).collect::<PyResult<_>>()?;
        let natural = if parts.iter().all(|part| part.writable) { Access::ReadWrite } else { Access::Read };
        let access = access.map_or(Ok(natural), access_named)?;
        if access != Access::Read && natural == Access::Read {
            return Err(raise(
                "AccessDeniedError",
                "the buffer is read-only, so peers cannot put into it; register a copy, or pass access='read'",
            ));
        }
        let mut stream_sources = Vec::new();
        crate::batch::gather(
            py,
            &mut stream_sources,
            parts.iter().filter_map(|part| part.stream_source.as_ref()),
        );
        let inner = py.detach(|| worker.register_all(parts, access)).or_raise()?;
        let (key, lengths, object) =
            (inner.key().to_vec(), inner.lengths().to_vec(), Some(object.clone().unbind()).into());
        Ok(Self {
            inner: Uninherited::new(Some(Arc::new(inner)).into()),
            object,
            stream_sources,
            key,
            lengths,
            home: home.clone(),
        })
    }

    pub(crate) fn live(&self) -> PyResult<Arc<Registered>> {
        let inner = self.inner.ours()?.read().clone();
        inner.ok_or_else(revoked)
    }
}

fn revoked() -> PyErr {
    raise("RevokedError", "the region was revoked")
}

#[pymethods]
impl Region {
    /// The bytes with which a peer opens the region. They cannot be guessed.
    fn key(&self) -> &[u8] {
        &self.key
    }

    /// The length of each part in bytes.
    #[getter]
    fn lengths(&self) -> Vec<u64> {
        self.lengths.clone()
    }

    /// A place in the region, and how blocks lie from there, all in bytes. See `View`.
    #[pyo3(signature = (*, part = 0, offset = 0, block_stride = None, row_size = None, row_stride = None))]
    fn view(
        this: Bound<'_, Self>,
        part: usize,
        offset: u64,
        block_stride: Option<u64>,
        row_size: Option<u64>,
        row_stride: Option<u64>,
    ) -> PyResult<View> {
        View::new(this.into_any(), part, offset, block_stride, (row_size, row_stride))
    }

    /// Makes another key to the region, with rights of its own, that can be revoked alone.
    #[pyo3(signature = (access = "read"))]
    fn lease(this: Bound<'_, Self>, access: &str) -> PyResult<Lease> {
        let inner = this.get().live()?.lease(access_named(access)?).or_raise()?;
        Ok(Lease {
            key: inner.key().to_vec(),
            inner: Uninherited::new(Some(inner).into()),
            region: this.unbind(),
        })
    }

    /// Copies bytes out of a part, and waits for it. By default they are all from `offset` on. It follows no stream.
    #[pyo3(signature = (offset = 0, length = None, *, part = 0))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        length: Option<usize>,
        part: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let (inner, rest) =
            (self.live()?, self.lengths.get(part).map_or(0, |length| length.saturating_sub(offset)));
        PyBytes::new_with(py, length_to_read(length, rest)?, |out| {
            py.detach(move || inner.read(part, offset, out)).or_raise()
        })
    }

    /// Copies bytes into a part, and waits for it. It follows no stream.
    #[pyo3(signature = (data, offset = 0, *, part = 0))]
    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>, offset: u64, part: usize) -> PyResult<()> {
        let (bytes, inner) = (bytes_of(data)?, self.live()?);
        py.detach(move || inner.write(part, offset, &bytes)).or_raise()
    }

    /// Withdraws the key and every lease. The request finishes when our own batches on the region have, and every
    /// peer has let go of it or died.
    fn revoke(&self, py: Python<'_>) -> PyResult<Request> {
        let inner = self.inner.ours()?.write().take();
        let mut shared = inner.ok_or_else(revoked)?;
        // Another thread may be in the middle of a call on it.
        let request = py.detach(|| {
            loop {
                match Arc::try_unwrap(shared) {
                    Ok(inner) => break inner.revoke(),
                    Err(still_shared) => shared = still_shared,
                }
                std::thread::yield_now();
            }
        });
        Ok(Request::new(&self.home, request, self.object.lock().take()))
    }
}

/// A second key to a region. It is revoked when it is garbage-collected, and with its region.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct Lease {
    inner: Uninherited<Mutex<Option<memferry::Lease>>>,
    key: Vec<u8>,
    region: Py<Region>,
}

#[pymethods]
impl Lease {
    /// The bytes with which a peer opens the region.
    fn key(&self) -> &[u8] {
        &self.key
    }

    /// Withdraws the key. The bytes may be overwritten at once: a get that could have seen that fails. A put may go on
    /// writing until the request has finished.
    fn revoke(&self, py: Python<'_>) -> PyResult<Request> {
        let inner = self.inner.lock().take();
        let inner = inner.ok_or_else(|| raise("RevokedError", "the lease was revoked"))?;
        Ok(Request::new(&self.region.get().home, py.detach(|| inner.revoke()), None))
    }
}

/// A peer's region, from `Endpoint.open`.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct RemoteRegion(pub(crate) Uninherited<memferry::RemoteRegion>);

#[pymethods]
impl RemoteRegion {
    /// The length of each part in bytes.
    #[getter]
    fn lengths(&self) -> Vec<u64> {
        self.0.lengths().to_vec()
    }

    /// A place in the region, and how blocks lie from there, all in bytes. See `View`.
    #[pyo3(signature = (*, part = 0, offset = 0, block_stride = None, row_size = None, row_stride = None))]
    fn view(
        this: Bound<'_, Self>,
        part: usize,
        offset: u64,
        block_stride: Option<u64>,
        row_size: Option<u64>,
        row_stride: Option<u64>,
    ) -> PyResult<View> {
        View::new(this.into_any(), part, offset, block_stride, (row_size, row_stride))
    }
}

/// A place in a region. A region itself stands for the start of its first part.
///
/// Byte `b` of the block with id `i` is at `offset + i * block_stride + b // row_size * row_stride + b % row_size`.
/// By default a block is one row, and blocks follow each other without a gap.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct View {
    region: Py<PyAny>,
    place: Place,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    part: usize,
    offset: u64,
    block_stride: Option<u64>,
    rows: Option<(u64, u64)>,
}

impl Place {
    pub(crate) fn of<'a, R>(self, region: &'a R) -> memferry::View<'a, R> {
        let view = memferry::View::from(region).part(self.part).offset(self.offset);
        let view = self.block_stride.map_or(view, |stride| view.block_stride(stride));
        self.rows.map_or(view, |(size, stride)| view.rows(size, stride))
    }
}

impl View {
    fn new(
        region: Bound<'_, PyAny>,
        part: usize,
        offset: u64,
        block_stride: Option<u64>,
        (size, stride): (Option<u64>, Option<u64>),
    ) -> PyResult<Self> {
        if size.is_some() != stride.is_some() {
            return Err(invalid("row_size and row_stride go together"));
        }
        Ok(Self {
            region: region.unbind(),
            place: Place { part, offset, block_stride, rows: size.zip(stride) },
        })
    }

    /// Takes a region of this class, or a view of one.
    pub(crate) fn split<'py, R: pyo3::PyTypeCheck>(
        object: &Bound<'py, PyAny>,
        expected: &str,
    ) -> PyResult<(Bound<'py, R>, Place)> {
        let (region, place) = match object.cast::<Self>() {
            Ok(view) => (view.get().region.bind(object.py()), view.get().place),
            Err(_) => (object, Place::default()),
        };
        let wrong = |_| {
            pyo3::exceptions::PyTypeError::new_err(format!(
                "expected {expected}, or a view of one, not {}",
                region.get_type()
            ))
        };
        Ok((region.cast::<R>().map_err(wrong)?.clone(), place))
    }
}

pub(crate) const OURS: &str = "a Region from Worker.register";
pub(crate) const THEIRS: &str = "a RemoteRegion from Endpoint.open";
