//! The `Region` class.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use memferry::Access;
use parking_lot::{Mutex, RwLock};
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyWeakrefReference};

use crate::arguments::{InArgument, arg, prefixed};
use crate::batch::ObjectSet;
use crate::buffers::{BorrowedBuffer, Use};
use crate::copies::{bytes_of, check_range, read_in_chunks, write_in_chunks};
use crate::cycles::{self, Owners, STOP_TIMEOUT};
use crate::errors::{OrRaise, invalid, raise};
use crate::fork::ProcessLocal;
use crate::lease::Lease;
use crate::request::Request;
use crate::streams::StreamChoice;
use crate::strides::{ElementCopy, PartStrides, Strides};
use crate::view::{PartChoice, SecondSide, View};
use crate::waiting::wait_in_destructor;
use crate::worker_handle::WorkerHandle;
use crate::{abbreviated, exit, key, pins};

/// How long dropping a pinned region waits for peers to release it. After that, it is unpinned when they have.
const UNPIN_TIMEOUT: Duration = Duration::from_secs(1);

/// A running peer answers a revocation within this time. Waiting that long lets one collection free the region's cycle.
const REVOCATION_ROUND_TRIP: Duration = Duration::from_millis(2);

pub(crate) type Registered = memferry::Region<Vec<BorrowedBuffer>>;

pub(crate) const ACCESS: [(&str, Access); 3] =
    [("read", Access::Read), ("write", Access::Write), ("read_write", Access::ReadWrite)];

fn access_named(name: &str) -> PyResult<Access> {
    crate::named("access", name, &ACCESS)
}

/// The argument of `register`, or of `register_all`.
#[derive(Clone, Copy)]
pub(crate) enum Buffers<'a, 'py> {
    One(&'a Bound<'py, PyAny>),
    Many(&'a Bound<'py, PyList>),
}

impl<'a, 'py> Buffers<'a, 'py> {
    fn object(self) -> &'a Bound<'py, PyAny> {
        match self {
            Self::One(buffer) => buffer,
            Self::Many(list) => list,
        }
    }

    fn borrow(self, worker: &memferry::Worker, pin: bool) -> PyResult<Vec<BorrowedBuffer>> {
        let borrow = |buffer: &Bound<'_, PyAny>| match pin {
            true => pins::borrow_pinned(worker, buffer),
            false => BorrowedBuffer::new(buffer, Use::Region),
        };
        let borrow_part = |(part, buffer)| {
            borrow(&buffer).map_err(|error| prefixed(error, &format!("argument 'buffers', part {part}")))
        };
        match self {
            Self::One(buffer) => Ok(vec![borrow(buffer).in_argument("buffer")?]),
            Self::Many(list) => list.iter().enumerate().map(borrow_part).collect(),
        }
    }
}

/// Waits for the other threads that are in the middle of a call on a region or lease. Revoking needs sole ownership.
pub(crate) fn sole_owner<T>(py: Python<'_>, mut shared: Arc<T>) -> T {
    loop {
        match Arc::try_unwrap(shared) {
            Ok(inner) => return inner,
            Err(still_shared) => shared = still_shared,
        }
        py.detach(std::thread::yield_now);
    }
}

/// What a region shares with the callback that runs before it is garbage-collected.
struct State {
    /// `None` once it is being revoked.
    inner: ProcessLocal<RwLock<Option<Arc<Registered>>>>,
    /// It is locked only under the GIL.
    owners: Mutex<Owners>,
    /// The callback has revoked the region, and nothing touches its memory.
    is_collected: AtomicBool,
}

impl State {
    /// Takes the region in order to revoke it, with the owners of its memory, which it no longer shows to the collector.
    fn take(&self, py: Python<'_>) -> Option<(Registered, Owners)> {
        let shared = self.inner.is_from_this_process().then(|| self.inner.write().take())??;
        let owners = std::mem::take(&mut *self.owners.lock());
        Some((sole_owner(py, shared), owners.without_pins()))
    }

    /// Revokes the region. The core keeps the owners until that has finished, and so keeps the cycle from being cleared.
    fn stop(&self, py: Python<'_>) {
        let Some((inner, _owners)) = self.take(py) else { return };
        let request = py.detach(|| inner.revoke());
        let is_quiesced = wait_in_destructor(py, STOP_TIMEOUT, |slice| request.wait_quiesced(slice));
        self.is_collected.store(is_quiesced, Relaxed);
        py.detach(|| {
            let _ = request.wait_timeout(REVOCATION_ROUND_TRIP);
            drop(request);
        });
    }
}

/// One or many registered buffers, its *parts*, under one key. It keeps them alive, and is revoked when it is
/// garbage-collected.
#[pyclass(frozen, weakref, module = "memferry")]
pub(crate) struct Region {
    state: Arc<State>,
    /// The object that was passed to `register` or `register_all`, which `revoke` returns.
    object: Mutex<Option<Py<PyAny>>>,
    pub(crate) stream_sources: Vec<Py<PyAny>>,
    key: Vec<u8>,
    pub(crate) lengths: Vec<u64>,
    pub(crate) strides: PartStrides,
    access: Access,
    is_pinned_on_request: bool,
    collection_hook: OnceLock<Py<PyWeakrefReference>>,
    pub(crate) handle: Arc<WorkerHandle>,
}

impl Region {
    pub(crate) fn register<'py>(
        handle: &Arc<WorkerHandle>,
        buffers: Buffers<'_, 'py>,
        access: Option<&str>,
        pin: bool,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, worker) = (buffers.object().py(), handle.worker()?);
        let mut parts = buffers.borrow(&worker, pin)?;
        let is_pinned_on_request = parts.iter().any(BorrowedBuffer::is_pinned_on_request);
        let default_access =
            if parts.iter().all(|part| part.writable) { Access::ReadWrite } else { Access::Read };
        let access = access.map_or(Ok(default_access), access_named)?;
        if access != Access::Read && default_access == Access::Read {
            return Err(raise(
                "AccessDeniedError",
                "the buffer is read-only, so peers cannot put into it; register a copy, or pass access='read'",
            ));
        }
        let mut stream_sources = ObjectSet::default();
        for source in parts.iter_mut().filter_map(|part| part.stream_source.take()) {
            stream_sources.insert(source.bind(py));
        }
        let strides: PartStrides = parts
            .iter_mut()
            .enumerate()
            .filter_map(|(index, part)| Some((index, part.strides.take()?)))
            .collect();
        let owners = Owners::of_region(&parts);
        let inner = py.detach(|| worker.register_all(parts, access)).or_raise()?;
        let region = Self {
            object: Some(buffers.object().clone().unbind()).into(),
            stream_sources: stream_sources.into_objects(),
            key: key::encode(inner.key(), &strides),
            lengths: inner.lengths().to_vec(),
            strides,
            access,
            is_pinned_on_request,
            collection_hook: OnceLock::new(),
            handle: handle.clone(),
            state: Arc::new(State {
                inner: ProcessLocal::new(Some(Arc::new(inner)).into()),
                owners: Mutex::default(),
                is_collected: AtomicBool::new(false),
            }),
        };
        let object = Bound::new(py, region)?;
        if !owners.is_empty() {
            let Self { state, collection_hook, .. } = object.get();
            let hook = cycles::before_collection(&object, state, State::stop)?;
            collection_hook.get_or_init(|| hook);
            *state.owners.lock() = owners;
        }
        Ok(object)
    }

    pub(crate) fn live(&self) -> PyResult<Arc<Registered>> {
        let inner = self.state.inner.checked()?.read().clone();
        inner.ok_or_else(|| self.revoked())
    }

    pub(crate) fn is_live(&self) -> bool {
        self.state.inner.is_from_this_process() && self.state.inner.read().is_some()
    }

    fn revoked(&self) -> PyErr {
        let how =
            if self.state.is_collected.load(Relaxed) { " because it was garbage-collected" } else { "" };
        raise("RevokedError", format!("the region was revoked{how}"))
    }

    /// The length of a part of a region that has not been revoked.
    fn length_of(&self, part: usize) -> PyResult<u64> {
        self.live()?;
        self.lengths.get(part).copied().ok_or_else(|| {
            let count = self.lengths.len();
            raise("OutOfBoundsError", format!("the local region has no part {part}: it has {count}"))
        })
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
        exit::protect_thread();
        if !self.is_pinned_on_request {
            return;
        }
        Python::try_attach(|py| {
            let Some((inner, _owners)) = self.state.take(py) else { return };
            let request = py.detach(|| inner.revoke());
            wait_in_destructor(py, UNPIN_TIMEOUT, |slice| request.wait_timeout(slice));
            py.detach(|| drop(request));
        });
    }
}

#[pymethods]
impl Region {
    /// The bytes with which a peer opens the region. They cannot be guessed.
    fn key(&self) -> &[u8] {
        &self.key
    }

    /// The key as text, for JSON. It is just as secret.
    fn key_text(&self) -> String {
        hex::encode(&self.key)
    }

    /// The length of each part in bytes.
    #[getter]
    fn lengths(&self) -> Vec<u64> {
        self.lengths.clone()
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

    /// Makes another key to the region, with rights of its own, that can be revoked alone.
    #[pyo3(signature = (access = "read"))]
    fn lease(this: Bound<'_, Self>, #[pyo3(from_py_with = arg::access)] access: &str) -> PyResult<Lease> {
        let access = access_named(access)?;
        let inner = this.get().live()?.lease(access).or_raise()?;
        Ok(Lease::new(this, inner, access))
    }

    /// Copies bytes out of a part, and waits for the copy. By default it reads from `offset` to the end. It
    /// waits for no CUDA stream.
    #[pyo3(signature = (offset = 0, length = None, *, part = 0))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = arg::offset)] offset: u64,
        #[pyo3(from_py_with = arg::length)] length: Option<usize>,
        #[pyo3(from_py_with = arg::part)] part: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let size = self.length_of(part)?;
        let length = length.unwrap_or(size.saturating_sub(offset) as usize);
        check_range(offset, length, &format!("part {part}"), size)?;
        read_in_chunks(py, length, |start, out| {
            let inner = self.live()?;
            py.detach(move || inner.read(part, offset + start, out)).or_raise()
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
        #[pyo3(from_py_with = arg::offset)] offset: Option<u64>,
        #[pyo3(from_py_with = arg::part)] part: usize,
    ) -> PyResult<()> {
        let (bytes, size) = (bytes_of(data).in_argument("data")?, self.length_of(part)?);
        if offset.is_none()
            && let Some(first_gap) = self.strides.get(&part).map(Strides::bytes_before_gap)
            && first_gap < size.min(bytes.len() as u64)
        {
            return Err(invalid(format!(
                "part {part} is a strided array, so these bytes would overwrite its gaps; assign to the array itself, \
                 or pass offset=0 to write the gaps too"
            )));
        }
        let offset = offset.unwrap_or(0);
        check_range(offset, bytes.len(), &format!("part {part}"), size)?;
        write_in_chunks(py, &bytes, |start, chunk| {
            let inner = self.live()?;
            py.detach(move || inner.write(part, offset + start, chunk)).or_raise()
        })
    }

    /// Sets one of the key's signals once the work that is queued on the region's current stream, or on `stream`, has
    /// finished. That lets the peers' gets and puts with this `after_signal` start, and needs no further call.
    #[pyo3(signature = (signal, *, stream = StreamChoice::Current))]
    fn signal(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::signal)] signal: u64,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
    ) -> PyResult<Request> {
        let (stream, inner) = (stream.resolve_one(py, &self.stream_sources)?, self.live()?);
        Ok(Request::new(&self.handle, "signal", py.detach(move || inner.signal(signal, stream))))
    }

    /// Finishes when one of the key's signals is set, as by a peer's put with this `then_signal`. `hold_stream` makes a
    /// stream wait for that. It belongs to no connection, so it stays pending if that peer dies.
    fn signalled(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::signal)] signal: u64,
    ) -> PyResult<Request> {
        let inner = self.live()?;
        Ok(Request::new(&self.handle, "signalled", py.detach(move || inner.signalled(signal))))
    }

    /// Withdraws the key and every lease. The request finishes when our own batches on the region have, and every
    /// peer has released it or died.
    fn revoke(&self, py: Python<'_>) -> PyResult<Request> {
        self.state.inner.checked()?;
        let (request, owners) = match self.state.take(py) {
            Some((inner, owners)) => {
                (Request::new(&self.handle, "revoke", py.detach(|| inner.revoke())), owners)
            }
            // A `__del__` in the region's cycle may revoke it before it frees the memory. An empty copy stands for the
            // revocation that the collection has made already.
            None if self.state.is_collected.load(Relaxed) => {
                let worker = self.handle.worker()?;
                let empty = py.detach(|| worker.copy(&memferry::Batch::new(), None));
                (Request::new(&self.handle, "revoke", empty), Owners::default())
            }
            None => return Err(self.revoked()),
        };
        let object = self.object.lock().take();
        Ok(request.holding(object, owners))
    }

    fn __repr__(&self) -> String {
        let (lengths, access) = (abbreviated(&self.lengths), crate::name_of(self.access, &ACCESS));
        format!(
            "Region(lengths={lengths}, access='{access}'{})",
            if self.is_live() { "" } else { ", revoked" }
        )
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&*self.object.lock())?;
        self.stream_sources.iter().try_for_each(|source| visit.call(source))?;
        self.state.owners.lock().traverse(visit)
    }
}
