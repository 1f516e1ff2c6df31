//! Requests, and what they end with.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use memferry::{CudaStream, Error, Outcome, Path};
use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use crate::buffers::Held;
use crate::endpoint::Endpoint;
use crate::errors::{OrRaise, from_error, raise};
use crate::fork::Uninherited;
use crate::home::{Home, duration, wait_in_slices};
use crate::inbox::{Inbox, Mailbox};
use crate::{python, streams};

/// A request that succeeded.
#[pyclass(frozen, subclass, get_all, module = "memferry")]
pub(crate) struct Done {
    /// The object that the request was given, the region's after a revocation, and otherwise `None`.
    buffer: Py<PyAny>,
    /// How many bytes moved.
    length: u64,
    /// How they travelled, such as `"cuda-ipc"`.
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
    /// The tag that it was sent with, or the id of an active message.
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
    /// What the word was before, as an unsigned number.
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

/// An outcome that has let go of its buffer's memory.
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

impl Summarise for memferry::Received<Held> {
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

/// A `memferry::Request` of any outcome.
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
    /// It stays after it has finished, and then says so.
    request: Box<dyn Pending>,
    result: Option<Arc<Result<Summary, Error>>>,
}

/// The event loops that await a request, each with its token.
#[derive(Default)]
struct Awaiters(Mutex<Vec<(Arc<Mailbox<u64>>, u64)>>);

impl Wake for Awaiters {
    fn wake(self: Arc<Self>) {
        self.0.lock().drain(..).for_each(|(inbox, token)| inbox.post(token));
    }
}

/// An operation in flight. Wait for it, poll it or `await` it, from any thread and as often as you like.
///
/// It keeps its buffer alive. Once it has finished, also by failing or being cancelled, nothing touches that any more.
/// A receive or read that is garbage-collected is cancelled; anything else runs to its end.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct Request {
    state: Uninherited<RwLock<State>>,
    awaiters: Arc<Awaiters>,
    buffer: Option<Py<PyAny>>,
    home: Arc<Home>,
}

impl Request {
    pub(crate) fn new<T: Summarise<Buffer: Sync>>(
        home: &Arc<Home>,
        request: memferry::Request<T>,
        buffer: Option<Py<PyAny>>,
    ) -> Self {
        let state = Uninherited::new(RwLock::new(State { request: Box::new(request), result: None }));
        Self { state, awaiters: Arc::default(), buffer, home: home.clone() }
    }

    pub(crate) fn watch(&self, worker: &memferry::Worker, token: u64) -> Result<(), Error> {
        self.state.read().request.watch(worker, token)
    }

    /// Unless it has finished, its awaiters are woken when it does.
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
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let (state, mut result) = (self.state.ours()?, None);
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
        let Summary { length, path, detail } = (*result).as_ref().map_err(from_error)?;
        let buffer = self.buffer.as_ref().map_or_else(|| py.None(), |buffer| buffer.clone_ref(py));
        let done = Done { buffer, length: *length, path: path.to_string() };
        let done = PyClassInitializer::from(done);
        Ok(match *detail {
            Detail::None => Py::new(py, done)?.into_any(),
            Detail::Previous(previous) => Py::new(py, done.add_subclass(Fetched { previous }))?.into_any(),
            Detail::Origin(ref peer, tag) => {
                let peer = Py::new(py, Endpoint::new(&self.home, peer.clone()))?;
                Py::new(py, done.add_subclass(Received { peer, tag }))?.into_any()
            }
        })
    }

    /// Makes progress without blocking, and says whether `wait` would return at once.
    fn is_finished(&self, py: Python<'_>) -> bool {
        !self.state.is_ours() || py.detach(|| self.state.read().request.wait(Duration::ZERO))
    }

    /// Asks for the operation to stop. It has only once the request has finished: with `CancelledError`, or as usual
    /// if it was too late.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        self.state.ours().map(|state| py.detach(|| state.read().request.cancel()))
    }

    /// The peers that a revocation still waits for.
    fn held_up_by<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let peers = self.state.ours().map(|state| py.detach(|| state.read().request.held_up_by()))?;
        PyList::new(py, peers.into_iter().map(|peer| Endpoint::new(&self.home, peer)))
    }

    /// Makes the work that is queued on a CUDA stream from now on wait until the request has finished, whether or
    /// not it succeeded. The host does not wait.
    ///
    /// After `timeout` seconds the stream goes on regardless, and the request ends in `StreamTimeoutError`. Meanwhile
    /// a call that waits for the whole device, such as `cudaFree`, blocks the transfer.
    fn hold_stream(&self, py: Python<'_>, stream: &Bound<'_, PyAny>, timeout: f64) -> PyResult<()> {
        let (stream, timeout) = (streams::named(stream)?, duration(timeout)?);
        let state = self.state.ours()?;
        py.detach(|| state.read().request.hold(stream, timeout)).or_raise()
    }

    /// Says whether it has finished. If not, the inbox gets the token when it has.
    fn _notify(&self, py: Python<'_>, inbox: &Inbox, token: u64) -> bool {
        if !self.state.is_ours() {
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
