//! Workers and listeners.

use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use memferry::{Event, Filter, WorkerBuilder};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyMapping, PyString, PyTuple};

use crate::batch::Batch;
use crate::buffers::{BorrowedBuffer, Use, bytes_of};
use crate::endpoint::Endpoint;
use crate::errors::{OrRaise, from_error};
use crate::fork::ProcessLocal;
use crate::message::{Envelope, Message};
use crate::region::Region;
use crate::request::Request;
use crate::streams::StreamChoice;
use crate::worker_handle::{WorkerHandle, wait_in_slices};
use crate::{logs, python};

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

thread_local! {
    /// The first exception of the handlers that this thread's `progress` or `wait` is running.
    static HANDLER_ERROR: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Makes a worker builder from keyword settings. A setting whose value is `None` is left to the environment.
pub(crate) fn builder_with(settings: Option<&Bound<'_, PyDict>>) -> PyResult<WorkerBuilder> {
    let mut given = settings.into_iter().flatten().filter(|(_, value)| !value.is_none());
    given.try_fold(memferry::Worker::builder(), |builder, (name, value)| {
        Ok(builder.set(name.extract()?, value.str()?))
    })
}

fn filter<'a>(tag: Option<u64>, mask: Option<u64>, peer: Option<&'a Endpoint>) -> Filter<'a> {
    let filter = tag.map_or(Filter::any(), |tag| Filter::tag(tag).mask(mask.unwrap_or(u64::MAX)));
    peer.map_or(filter, |peer| filter.peer(&peer.inner))
}

/// A port at which workers that have the token can connect. It is open until it or its worker is closed.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct Listener {
    inner: ProcessLocal<Mutex<Option<memferry::Listener>>>,
    /// Where it listens, as `"host:port"`, with the port that the system chose if 0 was asked for.
    #[pyo3(get)]
    address: String,
    /// The port at which it listens.
    #[pyo3(get)]
    port: u16,
}

#[pymethods]
impl Listener {
    /// Closes the port. Connections that were made through it stay open.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.inner.lock().take()));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}

/// Connects to other workers, receives their messages and registers memory for them. Any thread may call it.
///
/// The keywords are settings, such as `strict=True` or `transports="tcp"`; `memferry info` lists them. It does not
/// initialise CUDA. It is closed by `close`, at the end of a `with` block, or when the interpreter exits.
#[pyclass(frozen, module = "memferry")]
pub(crate) struct Worker {
    handle: Arc<WorkerHandle>,
    listeners: Mutex<Vec<Py<Listener>>>,
}

impl Worker {
    fn call<T: Send>(&self, py: Python<'_>, call: impl FnOnce(&memferry::Worker) -> T + Send) -> PyResult<T> {
        let worker = self.handle.worker()?;
        let result = py.detach(move || call(&worker));
        HANDLER_ERROR.take().map_or(Ok(result), Err)
    }
}

#[pymethods]
impl Worker {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let builder = builder_with(settings)?;
        python!(py, "_logging", "start")?.call1((settings,))?;
        let worker = py.detach(|| builder.build()).or_raise()?;
        logs::deliver(py)?;
        Ok(Self { handle: WorkerHandle::new(worker), listeners: Mutex::default() })
    }

    /// The bytes with which others connect, from any host. They hold a secret: whoever has them is trusted.
    fn address(&self) -> PyResult<Vec<u8>> {
        Ok(self.handle.worker()?.address().to_vec())
    }

    /// Connects to a worker by its address, or by the `"host:port"` of its listener. This never blocks, and the
    /// endpoint can be used at once.
    fn connect(&self, address: Any) -> PyResult<Endpoint> {
        let bytes = match address.cast::<PyString>() {
            Ok(name) => name.to_str()?.into(),
            Err(_) => bytes_of(address)?,
        };
        Ok(Endpoint::new(&self.handle, self.call(address.py(), |worker| worker.connect(bytes))?.or_raise()?))
    }

    /// Lets workers that have this one's `token` connect at `"host:port"`, until the listener or the worker is closed.
    /// Port 0 takes any free one. Without a token, only a loopback address is allowed.
    fn listen(&self, py: Python<'_>, address: &str) -> PyResult<Py<Listener>> {
        let inner = self.call(py, |worker| worker.listen(address))?.or_raise()?;
        let local = inner.local_address();
        let listener = Py::new(
            py,
            Listener {
                inner: ProcessLocal::new(Some(inner).into()),
                address: local.to_string(),
                port: local.port(),
            },
        )?;
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| listener.get().inner.lock().is_some());
        listeners.push(listener.clone_ref(py));
        Ok(listener)
    }

    /// Receives the oldest message with this tag, or the next one to come. `tag=None` takes any, `mask` compares only
    /// some bits of it, and `peer` accepts only that sender, and fails when it leaves.
    ///
    /// A GPU buffer is written only after the work that is queued on its framework's current stream, or on `stream`.
    #[pyo3(signature = (buffer, tag = Some(0), *, mask = None, peer = None, stream = StreamChoice::Current))]
    fn recv(
        &self,
        buffer: Any,
        tag: Option<u64>,
        mask: Option<u64>,
        peer: Option<&Endpoint>,
        stream: StreamChoice,
    ) -> PyResult<Request> {
        let held = BorrowedBuffer::new(buffer, Use::Destination)?;
        let filter = stream
            .resolve(buffer.py(), &held.stream_source)?
            .into_iter()
            .fold(filter(tag, mask, peer), Filter::after);
        let request = self.call(buffer.py(), |worker| worker.recv(held, filter))?;
        Ok(Request::new(&self.handle, request, Some(buffer.clone().unbind())))
    }

    /// Describes the message that a receive would take now, and leaves it in place.
    #[pyo3(signature = (tag = Some(0), *, mask = None, peer = None))]
    fn probe(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        mask: Option<u64>,
        peer: Option<&Endpoint>,
    ) -> PyResult<Option<Envelope>> {
        let envelope = self.call(py, |worker| worker.probe(filter(tag, mask, peer)))?;
        envelope.map(|envelope| Envelope::new(py, &self.handle, &envelope)).transpose()
    }

    /// Takes the message that a receive would take now, to receive it once its length is known.
    #[pyo3(signature = (tag = Some(0), *, mask = None, peer = None))]
    fn claim(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        mask: Option<u64>,
        peer: Option<&Endpoint>,
    ) -> PyResult<Option<Py<Message>>> {
        let message = self.call(py, |worker| worker.claim(filter(tag, mask, peer)))?;
        message.map(|message| Message::wrap(py, &self.handle, message)).transpose()
    }

    /// Sets the function that is given each active message for `id`. Handlers run only inside `progress`, `wait` and
    /// `news`, one at a time, and an exception of theirs is raised from there. A worker that its own handler refers to
    /// is never garbage-collected, so close it.
    fn set_handler(&self, py: Python<'_>, id: u64, handler: Py<PyAny>) -> PyResult<()> {
        if !handler.bind(py).is_callable() {
            return Err(PyTypeError::new_err(format!("the handler must be callable, and {handler} is not")));
        }
        let handle = Arc::downgrade(&self.handle);
        let on_message = move |message| {
            Python::attach(|py| {
                let Some(handle) = handle.upgrade() else { return };
                // Take an earlier handler's exception out first, or a call that this handler makes would raise
                // it.
                let earlier = HANDLER_ERROR.take();
                let error = Message::wrap(py, &handle, message)
                    .and_then(|message| handler.call1(py, (message,)))
                    .err();
                if let (Some(_), Some(later)) = (&earlier, &error) {
                    later.clone_ref(py).write_unraisable(py, Some(handler.bind(py)));
                }
                HANDLER_ERROR.set(earlier.or(error));
            })
        };
        self.call(py, |worker| worker.set_handler(id, on_message))
    }

    /// Registers a buffer, so that batches can name it and peers that are given its key can reach it. Of a strided
    /// array it registers the whole span beneath, and offsets count from the lowest address.
    ///
    /// `access` is what peers may do: `"read"`, `"write"` or `"read_write"`. By default it is all that the buffer allows.
    ///
    /// `pin=True` page-locks a host array until the region is revoked, so that GPUs reach it at the speed of the bus. If
    /// there is no GPU, or the process would exceed its `pin_limit`, a warning says so and the region works unpinned.
    #[pyo3(signature = (buffer, access = None, *, pin = false))]
    fn register(&self, buffer: Any, access: Option<&str>, pin: bool) -> PyResult<Region> {
        Region::register(&self.handle, buffer, std::iter::once(buffer.clone()), access, pin)
    }

    /// Registers many buffers under one key, as the parts of one region.
    #[pyo3(signature = (buffers, access = None, *, pin = false))]
    fn register_all(&self, buffers: Any, access: Option<&str>, pin: bool) -> PyResult<Region> {
        if buffers.cast::<PyMapping>().is_ok() {
            return Err(PyTypeError::new_err("this is a mapping: pass its values(), or use a StateDict"));
        }
        let list = PyList::new(buffers.py(), buffers.try_iter()?.collect::<PyResult<Vec<_>>>()?)?;
        Region::register(&self.handle, &list, list.iter(), access, pin)
    }

    /// Copies between this worker's own regions, from the first of each pair in the batch to the second. Copies are
    /// unordered among themselves. Revoking a destination fails the copy, so the request keeps the regions alive.
    ///
    /// It starts after the work that is queued on the regions' current stream, or on `stream`. If the regions have
    /// several current streams, as on two GPUs, the call blocks until all but one have done that work.
    #[pyo3(signature = (batch, *, stream = StreamChoice::Current))]
    fn copy(&self, batch: &Bound<'_, Batch>, stream: StreamChoice) -> PyResult<Request> {
        let (inner, sources) = batch.get().snapshot(batch.py());
        let mut streams = stream.resolve(batch.py(), &sources)?;
        let last = streams.pop();
        // The core orders a copy after one stream only, so an empty copy waits for each of the others.
        for other in streams {
            let empty = self.call(batch.py(), |worker| worker.copy(&memferry::Batch::new(), Some(other)))?;
            Request::new(&self.handle, empty, None).wait(batch.py(), None)?;
        }
        let request = self.call(batch.py(), |worker| worker.copy(&inner, last))?;
        Ok(Request::new(&self.handle, request, None).keeping(batch.get().regions(batch.py())))
    }

    /// Takes the notifications that have arrived, each as `(peer, bytes)`.
    fn notifications<'py>(&self, py: Python<'py>) -> PyResult<Vec<(Endpoint, Bound<'py, PyBytes>)>> {
        let arrived = self.call(py, memferry::Worker::notifications)?;
        Ok(arrived
            .into_iter()
            .map(|one| (Endpoint::new(&self.handle, one.peer), PyBytes::new(py, &one.bytes)))
            .collect())
    }

    /// Takes the events that have happened: `Joined` and `Left`.
    fn events<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let convert = |event| match event {
            Event::Joined(peer) => Some(
                python!(py, "_events", "Joined")
                    .and_then(|class| class.call1((Endpoint::new(&self.handle, peer),))),
            ),
            Event::Left(peer, why) => Some(python!(py, "_events", "Left").and_then(|class| {
                class.call1((Endpoint::new(&self.handle, peer), from_error(&why).into_value(py)))
            })),
            _ => None,
        };
        self.call(py, memferry::Worker::events)?.into_iter().filter_map(convert).collect()
    }

    /// Makes `finished` report `token` when the request has finished, so that thousands need not be polled one by one.
    fn watch(&self, py: Python<'_>, request: &Request, token: u64) -> PyResult<()> {
        self.call(py, |worker| request.watch(worker, token))?.or_raise()
    }

    /// Takes the tokens of the watched requests that have finished, in the order in which they finished.
    fn finished(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.call(py, memferry::Worker::finished)
    }

    /// Does a bounded amount of work without blocking, and runs handlers. Returns whether there was any work.
    fn progress(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, memferry::Worker::progress)
    }

    /// Waits for news, then runs handlers. It returns `False` if `timeout` seconds passed first.
    ///
    /// News is a message, notification or event that arrived, or a request that finished. It is reported once, so
    /// one thread or task should own this loop.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        wait_in_slices(py, timeout, |slice| self.call(py, |worker| worker.wait(Some(slice))))
    }

    /// `wait` for asyncio: `await worker.news()`.
    fn news<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        python!(this.py(), "_asyncio", "await_news")?.call1((this,))
    }

    /// For an event loop of your own. If it returns `True`, `fileno` becomes readable at the next news. If `False`,
    /// there already is news: handle it, and arm again.
    fn arm(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, memferry::Worker::arm)
    }

    /// The descriptor to poll after `arm`. Do not read from it.
    fn fileno(&self) -> PyResult<i32> {
        Ok(self.handle.worker()?.as_fd().as_raw_fd())
    }

    /// Closes the connections and listeners, and fails the pending requests. It waits up to a second for peers
    /// to release our memory.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.handle.close());
        logs::deliver(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }
}
