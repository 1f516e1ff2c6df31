//! The `Request` class, and the results that it gives.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use memferry::{CudaStream, Error, Outcome, Path};
use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use crate::buffers::BorrowedBuffer;
use crate::endpoint::Endpoint;
use crate::errors::{OrRaise, from_error, raise};
use crate::fork::ProcessLocal;
use crate::inbox::{EventQueue, Inbox};
use crate::region::Region;
use crate::worker_handle::{WorkerHandle, duration, wait_in_slices};
use crate::{python, streams};

/// A request that succeeded.
#[pyclass(frozen, subclass, get_all, module = "memferry")]
pub(crate) struct Done {
    /// The request's buffer, or the registered object after a revocation, and otherwise `None`.
    buffer: Py<PyAny>,
    /// How many bytes moved.
    length: u64,
    /// The path that the bytes took, such as `"cuda-ipc"`.
    path: String,
}

#[pymethods]
impl Done {
    fn __repr__(&self) -> String {
        format!("Done(length={}, path='{}')", self.length, self.path)
    }
}

/// A receive that succeeded. The message is in the first `length` bytes of `buffer`.
#[pyclass(frozen, extends = Done, get_all, module = "memferry")]
pub(crate) struct Received {
    /// The sender.
    peer: Py<Endpoint>,
    /// The message's tag, or the id of an active message.
    tag: u64,
}

#[pymethods]
impl Received {
    fn __repr__(this: &Bound<'_, Self>) -> String {
        let (Self { peer, tag }, Done { length, path, .. }) = (this.get(), this.as_super().get());
        format!("Received(peer={:?}, tag={tag}, length={length}, path='{path}')", peer.get().inner)
    }
}

/// An atomic that succeeded.
#[pyclass(frozen, extends = Done, get_all, module = "memferry")]
pub(crate) struct Fetched {
    /// The word's previous value, as an unsigned number.
    previous: u64,
}

#[pymethods]
impl Fetched {
    fn __repr__(this: &Bound<'_, Self>) -> String {
        format!("Fetched(previous={}, path='{}')", this.get().previous, this.as_super().get().path)
    }
}

enum Detail {
    None,
    Origin(memferry::Endpoint, u64),
    Previous(u64),
}

/// A request's outcome without its buffer, so that keeping the result does not pin the memory.
pub(crate) struct Summary {
    length: u64,
    path: Path,
    detail: Detail,
}

pub(crate) trait Summarise: Outcome + Send + Sync + 'static {
    fn summary(&self) -> Summary;
}

impl<B: Send + Sync + 'static> Summarise for memferry::Done<B> {
    fn summary(&self) -> Summary {
        Summary { length: self.length, path: self.path, detail: Detail::None }
    }
}

impl Summarise for memferry::Received<BorrowedBuffer> {
    fn summary(&self) -> Summary {
        Summary { length: self.length, path: self.path, detail: Detail::Origin(self.peer.clone(), self.tag) }
    }
}

impl<W: memferry::Word + Sync> Summarise for memferry::Fetched<W> {
    fn summary(&self) -> Summary {
        Summary {
            length: size_of::<W>() as u64,
            path: self.path,
            detail: Detail::Previous(self.previous.into()),
        }
    }
}

/// A `memferry::Request` with its outcome type erased.
trait Pending: Send + Sync {
    fn wait(&self, timeout: Duration) -> bool;
    fn poll(&mut self, waker: &Waker) -> Poll<Result<Summary, Error>>;
    fn cancel(&self);
    fn held_up_by(&self) -> Vec<memferry::Endpoint>;
    fn watch(&self, worker: &memferry::Worker, token: u64) -> Result<(), Error>;
    fn hold(&self, stream: CudaStream, timeout: Duration) -> Result<(), Error>;
}

impl<T: Summarise<Buffer: Sync>> Pending for memferry::Request<T> {
    fn wait(&self, timeout: Duration) -> bool {
        if timeout.is_zero() { self.is_finished() } else { self.wait_timeout(timeout) }
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<Summary, Error>> {
        Future::poll(Pin::new(self), &mut Context::from_waker(waker)).map(|ending| Ok(ending?.summary()))
    }

    fn cancel(&self) {
        memferry::Request::cancel(self);
    }

    fn held_up_by(&self) -> Vec<memferry::Endpoint> {
        memferry::Request::held_up_by(self)
    }

    fn watch(&self, worker: &memferry::Worker, token: u64) -> Result<(), Error> {
        worker.watch(self, token)
    }

    fn hold(&self, stream: CudaStream, timeout: Duration) -> Result<(), Error> {
        stream.wait_for(self, timeout)
    }
}

struct State {
    /// Kept after it has finished, so that later calls still have a request to ask.
    request: Box<dyn Pending>,
    result: Option<Arc<Result<Summary, Error>>>,
}

/// The event loops that await a request, each with its token.
#[derive(Default)]
struct Awaiters(Mutex<Vec<(Arc<EventQueue<u64>>, u64)>>);

impl Wake for Awaiters {
    fn wake(self: Arc<Self>) {
        self.0.lock().drain(..).for_each(|(inbox, token)| inbox.post(token));
    }
}

/// An operation in flight. Wait for it, poll it or `await` it, from any thread and as often as you like.
///
/// It keeps its buffer alive. Once it has finished, also by failing or being cancelled, nothing touches the
/// buffer any more. A receive or read that is garbage-collected is cancelled; any other operation runs to its
/// end.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct Request {
    state: ProcessLocal<RwLock<State>>,
    awaiters: Arc<Awaiters>,
    buffer: Option<Py<PyAny>>,
    /// The regions of a copy, until its result has been taken. Garbage-collecting a destination would fail it.
    regions: Mutex<Vec<Py<Region>>>,
    handle: Arc<WorkerHandle>,
}

impl Request {
    pub(crate) fn new<T: Summarise<Buffer: Sync>>(
        handle: &Arc<WorkerHandle>,
        request: memferry::Request<T>,
        buffer: Option<Py<PyAny>>,
    ) -> Self {
        let state = ProcessLocal::new(RwLock::new(State { request: Box::new(request), result: None }));
        Self { state, awaiters: Arc::default(), buffer, regions: Mutex::default(), handle: handle.clone() }
    }

    pub(crate) fn keeping(self, regions: Vec<Py<Region>>) -> Self {
        Self { regions: regions.into(), ..self }
    }

    pub(crate) fn watch(&self, worker: &memferry::Worker, token: u64) -> Result<(), Error> {
        self.state.read().request.watch(worker, token)
    }

    /// The result, if the request has finished. Otherwise this arranges for the awaiters to be woken when it
    /// does.
    fn result(&self) -> Option<Arc<Result<Summary, Error>>> {
        let mut state = self.state.write();
        if state.result.is_none()
            && let Poll::Ready(result) = state.request.poll(&self.awaiters.clone().into())
        {
            state.result = Some(Arc::new(result));
        }
        state.result.clone()
    }
}

#[pymethods]
impl Request {
    /// Waits for the end, and gives the result or raises the error. Other threads run meanwhile, and Ctrl-C works.
    ///
    /// After `timeout` seconds it raises `WaitTimeoutError`, and the request stays pending.
    #[pyo3(signature = (timeout = None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let (state, mut result) = (self.state.checked()?, None);
        wait_in_slices(py, timeout, |slice| {
            result = py.detach(|| {
                let is_finished = state.read().request.wait(slice);
                is_finished.then(|| self.result())?
            });
            Ok(result.is_some())
        })?;
        let result = result.ok_or_else(|| {
            raise(
                "WaitTimeoutError",
                format!("the request has not finished in {} s, and is still pending", timeout.unwrap_or(0.0)),
            )
        })?;
        let regions = std::mem::take(&mut *self.regions.lock());
        drop(regions);
        let Summary { length, path, detail } = (*result).as_ref().map_err(from_error)?;
        let buffer = self.buffer.as_ref().map_or_else(|| py.None(), |buffer| buffer.clone_ref(py));
        let done = Done { buffer, length: *length, path: path.to_string() };
        let done = PyClassInitializer::from(done);
        Ok(match *detail {
            Detail::None => Py::new(py, done)?.into_any(),
            Detail::Previous(previous) => Py::new(py, done.add_subclass(Fetched { previous }))?.into_any(),
            Detail::Origin(ref peer, tag) => {
                let peer = Py::new(py, Endpoint::new(&self.handle, peer.clone()))?;
                Py::new(py, done.add_subclass(Received { peer, tag }))?.into_any()
            }
        })
    }

    /// Makes progress without blocking, and says whether `wait` would return at once.
    fn is_finished(&self, py: Python<'_>) -> bool {
        !self.state.is_from_this_process() || py.detach(|| self.state.read().request.wait(Duration::ZERO))
    }

    /// Asks for the operation to stop. It has stopped only once the request has finished: with
    /// `CancelledError`, or as usual if it was too late.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        self.state.checked().map(|state| py.detach(|| state.read().request.cancel()))
    }

    /// The peers that a revocation still waits for.
    fn held_up_by<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let peers = self.state.checked().map(|state| py.detach(|| state.read().request.held_up_by()))?;
        PyList::new(py, peers.into_iter().map(|peer| Endpoint::new(&self.handle, peer)))
    }

    /// Makes the work that is queued on a CUDA stream from now on wait until the request has finished, whether or
    /// not it succeeded. The host does not wait.
    ///
    /// After `timeout` seconds the stream goes on regardless, and the request ends in `StreamTimeoutError`. Meanwhile
    /// a call that waits for the whole device, such as `cudaFree`, blocks the transfer.
    fn hold_stream(&self, py: Python<'_>, stream: &Bound<'_, PyAny>, timeout: f64) -> PyResult<()> {
        let (stream, timeout) = (streams::named(stream)?, duration(timeout)?);
        let state = self.state.checked()?;
        py.detach(|| state.read().request.hold(stream, timeout)).or_raise()
    }

    /// Returns whether the request has finished. If not, `inbox` receives `token` when it does.
    fn _notify(&self, py: Python<'_>, inbox: &Inbox, token: u64) -> bool {
        if !self.state.is_from_this_process() {
            return true;
        }
        self.awaiters.0.lock().push((inbox.0.clone(), token));
        py.detach(|| self.result().is_some())
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        python!(this.py(), "_asyncio", "await_request")?.call1((this,))?.call_method0("__await__")
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        class.py().import("types")?.getattr("GenericAlias")?.call1((class, item))
    }
}
