//! Local and remote regions, leases and views.

use std::sync::Arc;
use std::time::Duration;

use memferry::Access;
use parking_lot::{Mutex, RwLock};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::buffers::{BorrowedBuffer, Use, bytes_of, length_to_read};
use crate::errors::{OrRaise, invalid, raise};
use crate::fork::ProcessLocal;
use crate::request::Request;
use crate::strides::{ElementCopy, PartStrides, Strides};
use crate::worker_handle::WorkerHandle;
use crate::{key, pins};

/// How long dropping a pinned region waits for peers to release it. After that, it is unpinned when they have.
const UNPIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) type Registered = memferry::Region<Vec<BorrowedBuffer>>;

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
    inner: ProcessLocal<RwLock<Option<Arc<Registered>>>>,
    /// The object that was passed to `register` or `register_all`, which `revoke` returns.
    object: Mutex<Option<Py<PyAny>>>,
    pub(crate) stream_sources: Vec<Py<PyAny>>,
    key: Vec<u8>,
    lengths: Vec<u64>,
    strides: PartStrides,
    is_pinned_on_request: bool,
    handle: Arc<WorkerHandle>,
}

impl Region {
    pub(crate) fn register<'py>(
        handle: &Arc<WorkerHandle>,
        object: &Bound<'py, PyAny>,
        buffers: impl Iterator<Item = Bound<'py, PyAny>>,
        access: Option<&str>,
        pin: bool,
    ) -> PyResult<Self> {
        let (py, worker) = (object.py(), handle.worker()?);
        let borrow = |buffer| match pin {
            true => pins::borrow_pinned(&worker, &buffer),
            false => BorrowedBuffer::new(&buffer, Use::Region),
        };
        let mut parts: Vec<_> = buffers.map(borrow).collect::<PyResult<_>>()?;
        let is_pinned_on_request = parts.iter().any(BorrowedBuffer::is_pinned_on_request);
        let natural = if parts.iter().all(|part| part.writable) { Access::ReadWrite } else { Access::Read };
        let access = access.map_or(Ok(natural), access_named)?;
        if access != Access::Read && natural == Access::Read {
            return Err(raise(
                "AccessDeniedError",
                "the buffer is read-only, so peers cannot put into it; register a copy, or pass access='read'",
            ));
        }
        let mut stream_sources = Vec::new();
        crate::batch::extend_unique(
            py,
            &mut stream_sources,
            parts.iter().filter_map(|part| part.stream_source.as_ref()),
        );
        let strides: PartStrides = parts
            .iter_mut()
            .enumerate()
            .filter_map(|(index, part)| Some((index, part.strides.take()?)))
            .collect();
        let inner = py.detach(|| worker.register_all(parts, access)).or_raise()?;
        let (key, lengths, object) = (
            key::encode(inner.key(), &strides),
            inner.lengths().to_vec(),
            Some(object.clone().unbind()).into(),
        );
        Ok(Self {
            inner: ProcessLocal::new(Some(Arc::new(inner)).into()),
            object,
            stream_sources,
            key,
            lengths,
            strides,
            is_pinned_on_request,
            handle: handle.clone(),
        })
    }

    pub(crate) fn live(&self) -> PyResult<Arc<Registered>> {
        let inner = self.inner.checked()?.read().clone();
        inner.ok_or_else(revoked)
    }

    pub(crate) fn is_strided(&self) -> bool {
        !self.strides.is_empty()
    }

    /// The copies that pair each element with the same one of the other region.
    pub(crate) fn element_copies(&self, other: &SecondSide<'_>) -> PyResult<Vec<ElementCopy>> {
        let (ours, (theirs, their_strides)) = (&self.lengths, other.parts());
        if ours.len() != theirs.len() {
            return Err(invalid(format!(
                "the local region has {} parts but the remote one {}",
                ours.len(),
                theirs.len()
            )));
        }
        let copy = |part: usize| {
            let strides_in = |strides: &PartStrides, lengths: &[u64]| {
                strides.get(&part).cloned().unwrap_or_else(|| Strides::contiguous(lengths[part]))
            };
            ElementCopy::new(part, &strides_in(&self.strides, ours), &strides_in(their_strides, theirs))
        };
        (0..ours.len()).map(copy).collect()
    }
}

impl Drop for Region {
    /// Waits for a pinned array to be unpinned, because the application may go on to pin it itself.
    fn drop(&mut self) {
        if self.is_pinned_on_request
            && self.inner.is_from_this_process()
            && let Some(inner) = self.inner.write().take().and_then(Arc::into_inner)
        {
            let revoke = || {
                let request = inner.revoke();
                if request.wait_timeout(UNPIN_TIMEOUT) {
                    drop(request.wait());
                }
            };
            Python::try_attach(|py| py.detach(revoke));
        }
    }
}

/// The second region of a pair in a batch: a peer's, or for `Worker.copy` one of our own.
pub(crate) enum SecondSide<'py> {
    Remote(Bound<'py, RemoteRegion>),
    Own(Bound<'py, Region>, Arc<Registered>),
}

impl<'py> SecondSide<'py> {
    pub(crate) fn new(region: &Bound<'py, PyAny>) -> PyResult<Self> {
        if let Ok(remote) = region.cast::<RemoteRegion>() {
            return Ok(Self::Remote(remote.clone()));
        }
        let own = region.cast::<Region>().map_err(|_| {
            PyTypeError::new_err(format!(
                "expected {EXPECTED_REMOTE}, or for Worker.copy a Region, not {}",
                region.get_type()
            ))
        })?;
        Ok(Self::Own(own.clone(), own.get().live()?))
    }

    /// Like `View::split`.
    pub(crate) fn split(object: &Bound<'py, PyAny>) -> PyResult<(Self, ViewLayout)> {
        let (region, layout) = View::unwrap(object);
        Ok((Self::new(region)?, layout))
    }

    pub(crate) fn view(&self, layout: ViewLayout) -> memferry::View<'_, memferry::RemoteRegion> {
        match self {
            Self::Remote(remote) => layout.of(&*remote.get().inner),
            Self::Own(_, registered) => layout.of(&**registered).into(),
        }
    }

    fn parts(&self) -> (&[u64], &PartStrides) {
        match self {
            Self::Remote(remote) => (remote.get().inner.lengths(), &remote.get().strides),
            Self::Own(own, _) => (&own.get().lengths, &own.get().strides),
        }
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
    #[pyo3(signature = (*, part = 0, offset = None, block_stride = None, row_size = None, row_stride = None))]
    fn view(
        this: Bound<'_, Self>,
        part: usize,
        offset: Option<u64>,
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
            key: key::encode(inner.key(), &this.get().strides),
            inner: ProcessLocal::new(Some(inner).into()),
            region: this.unbind(),
        })
    }

    /// Copies bytes out of a part, and waits for the copy. By default it reads from `offset` to the end. It
    /// waits for no CUDA stream.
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

    /// Copies bytes into a part, and waits for the copy. It waits for no CUDA stream.
    ///
    /// Like `read`, it takes the bytes as they lie in memory. It writes over the gaps of a strided array only if
    /// `offset` is given.
    #[pyo3(signature = (data, offset = None, *, part = 0))]
    fn write(
        &self,
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        offset: Option<u64>,
        part: usize,
    ) -> PyResult<()> {
        let (bytes, inner) = (bytes_of(data)?, self.live()?);
        if offset.is_none()
            && let Some(first_gap) = self.strides.get(&part).map(Strides::bytes_before_gap)
            && first_gap < self.lengths[part].min(bytes.len() as u64)
        {
            return Err(invalid(format!(
                "part {part} is a strided array, so these bytes would overwrite its gaps; assign to the array itself, \
                 or pass offset=0 to write the gaps too"
            )));
        }
        py.detach(move || inner.write(part, offset.unwrap_or(0), &bytes)).or_raise()
    }

    /// Withdraws the key and every lease. The request finishes when our own batches on the region have, and every
    /// peer has released it or died.
    fn revoke(&self, py: Python<'_>) -> PyResult<Request> {
        let inner = self.inner.checked()?.write().take();
        let mut shared = inner.ok_or_else(revoked)?;
        // Revoking needs sole ownership, and another thread may be in the middle of a call on the region.
        let request = py.detach(|| {
            loop {
                match Arc::try_unwrap(shared) {
                    Ok(inner) => break inner.revoke(),
                    Err(still_shared) => shared = still_shared,
                }
                std::thread::yield_now();
            }
        });
        Ok(Request::new(&self.handle, request, self.object.lock().take()))
    }
}

/// A second key to a region. It is revoked when it is garbage-collected, and with its region.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct Lease {
    inner: ProcessLocal<Mutex<Option<memferry::Lease>>>,
    key: Vec<u8>,
    region: Py<Region>,
}

#[pymethods]
impl Lease {
    /// The bytes with which a peer opens the region.
    fn key(&self) -> &[u8] {
        &self.key
    }

    /// Withdraws the key. The owner may overwrite the bytes at once: a get that could have seen the change
    /// fails. A put may go on writing until the request has finished.
    fn revoke(&self, py: Python<'_>) -> PyResult<Request> {
        let inner = self.inner.lock().take();
        let inner = inner.ok_or_else(|| raise("RevokedError", "the lease was revoked"))?;
        Ok(Request::new(&self.region.get().handle, py.detach(|| inner.revoke()), None))
    }
}

/// A peer's region, from `Endpoint.open`.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct RemoteRegion {
    pub(crate) inner: ProcessLocal<memferry::RemoteRegion>,
    strides: PartStrides,
}

impl RemoteRegion {
    pub(crate) fn is_strided(&self) -> bool {
        !self.strides.is_empty()
    }

    pub(crate) fn open(py: Python<'_>, peer: &memferry::Endpoint, key: &[u8]) -> PyResult<Self> {
        let (inner, strides) = key::open(py, peer, key)?;
        Ok(Self { inner: ProcessLocal::new(inner), strides })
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
        Ok(ViewLayout { rows, ..layout }.of(&*self.inner))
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
    #[pyo3(signature = (*, part = 0, offset = None, block_stride = None, row_size = None, row_stride = None))]
    fn view(
        this: Bound<'_, Self>,
        part: usize,
        offset: Option<u64>,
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
/// By default a block is one row, and blocks follow each other without a gap. Offsets count from the part's lowest
/// address. If a view names only a part, `get_into`, `put_from` and `atomic` mean the first elements of its array.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct View {
    region: Py<PyAny>,
    layout: ViewLayout,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ViewLayout {
    part: usize,
    offset: Option<u64>,
    block_stride: Option<u64>,
    rows: Option<(u64, u64)>,
}

impl ViewLayout {
    fn names_only_a_part(self) -> bool {
        self.offset.is_none() && self.block_stride.is_none() && self.rows.is_none()
    }

    pub(crate) fn of<'a, R>(self, region: &'a R) -> memferry::View<'a, R> {
        let view = memferry::View::from(region).part(self.part).offset(self.offset.unwrap_or(0));
        let view = self.block_stride.map_or(view, |stride| view.block_stride(stride));
        self.rows.map_or(view, |(size, stride)| view.rows(size, stride))
    }
}

impl View {
    fn new(
        region: Bound<'_, PyAny>,
        part: usize,
        offset: Option<u64>,
        block_stride: Option<u64>,
        (size, stride): (Option<u64>, Option<u64>),
    ) -> PyResult<Self> {
        if size.is_some() != stride.is_some() {
            return Err(invalid("row_size and row_stride go together"));
        }
        Ok(Self {
            region: region.unbind(),
            layout: ViewLayout { part, offset, block_stride, rows: size.zip(stride) },
        })
    }

    /// The region of a view and its layout. Any other object is returned as it is, with the default layout.
    fn unwrap<'a, 'py>(object: &'a Bound<'py, PyAny>) -> (&'a Bound<'py, PyAny>, ViewLayout) {
        match object.cast::<Self>() {
            Ok(view) => (view.get().region.bind(object.py()), view.get().layout),
            Err(_) => (object, ViewLayout::default()),
        }
    }

    /// Splits a region of the class `R`, or a view of one, into the region and the view's layout.
    pub(crate) fn split<'py, R: pyo3::PyTypeCheck>(
        object: &Bound<'py, PyAny>,
        expected: &str,
    ) -> PyResult<(Bound<'py, R>, ViewLayout)> {
        let (region, layout) = Self::unwrap(object);
        let wrong = |_| {
            PyTypeError::new_err(format!("expected {expected}, or a view of one, not {}", region.get_type()))
        };
        Ok((region.cast::<R>().map_err(wrong)?.clone(), layout))
    }
}

pub(crate) const EXPECTED_LOCAL: &str = "a Region from Worker.register";
pub(crate) const EXPECTED_REMOTE: &str = "a RemoteRegion from Endpoint.open";
