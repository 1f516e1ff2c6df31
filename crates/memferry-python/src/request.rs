//! The `Request` class.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use memferry::{Checksums, Error, ErrorKind};
use parking_lot::Mutex;
use pyo3::exceptions::asyncio::InvalidStateError;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType, PyWeakrefReference};

use crate::arguments::{Any, InArgument, arg};
use crate::cycles::{self, Owners, STOP_TIMEOUT};
use crate::endpoint::Endpoint;
use crate::errors::{OrRaise, class_of, from_error, raise};
use crate::fork::ProcessLocal;
use crate::inbox::Inbox;
use crate::options::{ChecksumChoice, checksum_array};
use crate::outcomes::{Summarise, Summary};
use crate::pending::{AnyRequest, SharedRequest};
use crate::region::Region;
use crate::waiting::{duration, wait_in_destructor, wait_without_gil};
use crate::worker_handle::WorkerHandle;
use crate::{exit, python, streams};

/// What a request shares with the callback that runs before it is garbage-collected.
struct State {
    request: ProcessLocal<SharedRequest>,
    /// It is locked only under the GIL.
    owners: Mutex<Owners>,
    /// The callback is still to come, and will cancel the request.
    stops_when_collected: AtomicBool,
}

impl State {
    fn stop(&self, py: Python<'_>) {
        self.stops_when_collected.store(false, Relaxed);
        if self.request.is_from_this_process() {
            py.detach(|| self.request.with(|request| request.cancel()));
            wait_in_destructor(py, STOP_TIMEOUT, |slice| self.request.wait(slice));
        }
    }

    fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let has_finished =
            || self.request.is_from_this_process() && self.request.with(|request| request.peek());
        let owners = self.owners.lock();
        match !owners.is_empty() && (self.stops_when_collected.load(Relaxed) || has_finished()) {
            true => owners.traverse(visit),
            false => Ok(()),
        }
    }
}

/// An operation in flight. Wait for it, poll it or `await` it, from any thread and as often as you like.
///
/// It keeps its buffer alive. Once it has finished, also by failing or being cancelled, nothing touches the
/// buffer any more. A receive or read that is garbage-collected is cancelled; any other operation runs to its
/// end. It has the methods of a future that `asyncio.wait` needs.
#[pyclass(frozen, weakref, module = "memferry")]
pub(crate) struct Request {
    state: Arc<State>,
    /// The name of the method that made it.
    operation: &'static str,
    buffer: Option<Py<PyAny>>,
    checksums: Option<Checksums>,
    /// The regions of a copy, until its result has been taken. Garbage-collecting a destination would fail it.
    regions: Mutex<Vec<Py<Region>>>,
    collection_hook: OnceLock<Py<PyWeakrefReference>>,
    handle: Arc<WorkerHandle>,
}

impl Request {
    pub(crate) fn new<T: Summarise<Buffer: Sync>>(
        handle: &Arc<WorkerHandle>,
        operation: &'static str,
        request: memferry::Request<T>,
    ) -> Self {
        exit::protect_thread();
        let state = Arc::new(State {
            request: ProcessLocal::new(SharedRequest::new(request)),
            owners: Mutex::default(),
            stops_when_collected: AtomicBool::new(false),
        });
        let (buffer, checksums, regions, collection_hook) = Default::default();
        Self { state, operation, buffer, checksums, regions, collection_hook, handle: handle.clone() }
    }

    /// `buffer` is the object that the result gives back, and `owners` are those of the memory that the core holds.
    pub(crate) fn holding(mut self, buffer: Option<Py<PyAny>>, owners: Owners) -> Self {
        *self.state.owners.lock() = owners;
        self.buffer = buffer;
        self
    }

    pub(crate) fn with_checksums(mut self, ChecksumChoice(checksums): ChecksumChoice) -> Self {
        self.checksums = checksums;
        self
    }

    /// Keeps the regions of a copy alive until its result has been taken.
    pub(crate) fn keeping(mut self, regions: Vec<Py<Region>>) -> Self {
        self.regions = regions.into();
        self
    }

    /// Makes the Python object of a receive or a read. Dropping such a request cancels it, so the garbage collector
    /// cancels one that it finds in an unreachable cycle too.
    pub(crate) fn into_receive(self, py: Python<'_>) -> PyResult<Bound<'_, Self>> {
        let object = Bound::new(py, self)?;
        let Self { state, collection_hook, .. } = object.get();
        if !state.owners.lock().is_empty() {
            let hook = cycles::before_collection(&object, state, State::stop)?;
            collection_hook.get_or_init(|| hook);
            state.stops_when_collected.store(true, Relaxed);
        }
        Ok(object)
    }

    pub(crate) fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&dyn AnyRequest) -> T + Send,
    ) -> PyResult<T> {
        exit::protect_thread();
        let request = self.state.request.checked()?;
        Ok(py.detach(|| request.with(call)))
    }

    /// The result, if a wait has taken it. Then this releases what only a pending request needs.
    fn taken_result(&self, _: Python<'_>) -> Option<&Result<Summary, Error>> {
        let result = self.state.request.result()?;
        let owners = std::mem::take(&mut *self.state.owners.lock());
        let regions = std::mem::take(&mut *self.regions.lock());
        drop((owners, regions));
        Some(result)
    }

    /// Makes progress without blocking, and gives the result if there is one.
    fn result_now(&self, py: Python<'_>) -> PyResult<Option<&Result<Summary, Error>>> {
        exit::protect_thread();
        let request = self.state.request.checked()?;
        if request.result().is_none() {
            py.detach(|| request.wait(Duration::ZERO));
        }
        Ok(self.taken_result(py))
    }

    fn finished_result(&self, py: Python<'_>) -> PyResult<&Result<Summary, Error>> {
        self.result_now(py)?.ok_or_else(|| InvalidStateError::new_err("the request is still pending"))
    }

    fn outcome(&self, py: Python<'_>, result: &Result<Summary, Error>) -> PyResult<Py<PyAny>> {
        let buffer = self.buffer.as_ref().map_or_else(|| py.None(), |buffer| buffer.clone_ref(py));
        let summary = result.as_ref().map_err(from_error)?;
        let checksums = self.checksums.as_ref().map(|checksums| checksum_array(py, checksums)).transpose()?;
        summary.to_python(py, &self.handle, buffer, checksums.map(Bound::unbind))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // Releasing the buffer may run a `__del__`.
        exit::protect_thread();
    }
}

#[pymethods]
impl Request {
    /// Waits for the end, and gives the result or raises the error. Other threads run meanwhile, and Ctrl-C works.
    ///
    /// After `timeout` seconds it raises `WaitTimeoutError`, and the request stays pending.
    #[pyo3(signature = (timeout = None))]
    pub(crate) fn wait(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::timeout)] timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let request = self.state.request.checked()?;
        wait_without_gil(py, timeout, |slice| request.wait(slice))?;
        let result = self.taken_result(py).ok_or_else(|| {
            raise(
                "WaitTimeoutError",
                format!("the request has not finished in {} s, and is still pending", timeout.unwrap_or(0.0)),
            )
        })?;
        self.outcome(py, result)
    }

    /// Makes progress without blocking, and says whether `wait` would return at once.
    fn is_finished(&self, py: Python<'_>) -> bool {
        self.call(py, |request| request.wait(Duration::ZERO)).unwrap_or(true)
    }

    /// Asks for the operation to stop. It has stopped only once the request has finished: with
    /// `CancelledError`, or as usual if it was too late.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |request| request.cancel())
    }

    /// The peers that a revocation still waits for.
    fn held_up_by<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let peers = self.call(py, |request| request.held_up_by())?;
        PyList::new(py, peers.into_iter().map(|peer| Endpoint::new(&self.handle, peer)))
    }

    /// Makes the work that is queued on a CUDA stream from now on wait until the request has finished, whether or
    /// not it succeeded. The host does not wait.
    ///
    /// After `timeout` seconds the stream goes on regardless, and the request ends in `StreamTimeoutError`. Meanwhile
    /// a call that waits for the whole device, such as `cudaFree`, blocks the transfer.
    fn hold_stream(
        &self,
        py: Python<'_>,
        stream: Any,
        #[pyo3(from_py_with = arg::timeout)] timeout: f64,
    ) -> PyResult<()> {
        let (stream, timeout) = (streams::named(stream).in_argument("stream")?, duration(timeout)?);
        self.call(py, |request| request.hold(stream, timeout))?.or_raise()
    }

    /// `is_finished`, by the name that a future has for it.
    fn done(&self, py: Python<'_>) -> bool {
        self.is_finished(py)
    }

    /// What `wait` gives or raises. It raises `asyncio.InvalidStateError` if the request is pending.
    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.outcome(py, self.finished_result(py)?)
    }

    /// What `wait` raises, or `None`. It raises `asyncio.InvalidStateError` if the request is pending.
    fn exception(&self, py: Python<'_>) -> PyResult<Option<PyErr>> {
        Ok(self.finished_result(py)?.as_ref().err().map(from_error))
    }

    /// Whether the request has finished with `CancelledError`.
    fn cancelled(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(matches!(self.result_now(py)?, Some(Err(error)) if error.kind() == ErrorKind::Cancelled))
    }

    /// Has the running event loop call `callback(request)` once the request has finished. Until then the loop keeps both.
    #[pyo3(signature = (callback, /, *, context = None))]
    fn add_done_callback(this: &Bound<'_, Self>, callback: Any, context: Option<Any>) -> PyResult<()> {
        python!(this.py(), "_asyncio", "add_done_callback")?.call1((this, callback, context)).map(drop)
    }

    /// Withdraws a callback from the running event loop, and returns how often it had been added.
    #[pyo3(signature = (callback, /))]
    fn remove_done_callback(this: &Bound<'_, Self>, callback: Any) -> PyResult<usize> {
        python!(this.py(), "_asyncio", "remove_done_callback")?.call1((this, callback))?.extract()
    }

    /// Returns whether the request has finished. If not, `inbox` receives `token` when it does.
    fn _notify(&self, py: Python<'_>, inbox: &Inbox, token: u64) -> bool {
        let request = &self.state.request;
        !request.is_from_this_process() || py.detach(|| request.notify(inbox, token))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        python!(this.py(), "_asyncio", "await_request")?.call1((this,))?.call_method0("__await__")
    }

    #[classmethod]
    fn __class_getitem__<'py>(class: &Bound<'py, PyType>, item: Any<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        class.py().import("types")?.getattr("GenericAlias")?.call1((class, item))
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let state = match self.result_now(py) {
            Ok(None) => "pending".to_owned(),
            Ok(Some(Ok(Summary { length, path, .. }))) => format!("done, length={length}, path='{path}'"),
            Ok(Some(Err(error))) => format!("failed with {}", class_of(error.kind())),
            Err(_) => "inherited through fork".to_owned(),
        };
        format!("Request({}, {state})", self.operation)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.buffer)?;
        self.regions.lock().iter().try_for_each(|region| visit.call(region))?;
        self.state.traverse(visit)
    }
}
