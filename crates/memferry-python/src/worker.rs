//! The `Worker` class.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use memferry::{Checksums, Event, Filter};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyMapping, PyTuple};

use crate::arguments::{Any, InArgument, arg};
use crate::batch::Batch;
use crate::buffers::{BorrowedBuffer, Use};
use crate::cycles::Owners;
use crate::endpoint::Endpoint;
use crate::errors::{OrRaise, from_error};
use crate::handlers::{self, Handlers};
use crate::ids::Ids;
use crate::inbox::Inbox;
use crate::key::bytes_or_text;
use crate::listener::Listener;
use crate::message::{Envelope, Message};
use crate::metrics::Metrics;
use crate::options::ChecksumChoice;
use crate::prepared::{Arguments, PreparedBatch};
use crate::region::{Buffers, Region};
use crate::request::Request;
use crate::streams::StreamChoice;
use crate::view::{EXPECTED_LOCAL, View};
use crate::waiting::{SLICE, call_interruptibly, wait_in_slices};
use crate::worker_handle::WorkerHandle;
use crate::{exit, python};

fn filter<'a>(tag: Option<u64>, mask: Option<u64>, peer: Option<&'a Bound<'_, Endpoint>>) -> Filter<'a> {
    let filter = tag.map_or(Filter::any(), |tag| Filter::tag(tag).mask(mask.unwrap_or(u64::MAX)));
    peer.map_or(filter, |peer| filter.peer(&peer.get().inner))
}

/// Connects to other workers, receives their messages and registers memory for them. Any thread may call it.
///
/// The keywords are settings, such as `strict=True` or `transports="tcp"`; `memferry info` lists them. It does not
/// initialise CUDA. It is closed by `close`, at the end of a `with` or `async with` block, or when the
/// interpreter exits.
#[pyclass(frozen, weakref, module = "memferry")]
pub(crate) struct Worker {
    handlers: Arc<Handlers>,
    listeners: Mutex<Vec<Py<Listener>>>,
    handle: Arc<WorkerHandle>,
}

impl Worker {
    pub(crate) fn handle(&self) -> &WorkerHandle {
        &self.handle
    }

    fn call<T: Send>(&self, py: Python<'_>, call: impl FnOnce(&memferry::Worker) -> T + Send) -> PyResult<T> {
        exit::protect_thread();
        let worker = self.handle.worker()?;
        Ok(py.detach(move || call(&worker)))
    }

    /// Makes a call that runs handlers, and raises the first exception of theirs. It starts none after the deadline.
    fn dispatch(
        &self,
        py: Python<'_>,
        deadline: Option<Instant>,
        call: impl FnOnce(&memferry::Worker) -> bool + Send,
    ) -> PyResult<bool> {
        let (result, dispatch) = self.call(py, |worker| handlers::dispatch(deadline, || call(worker)))?;
        dispatch.error.map_or(Ok(()), Err)?;
        if !dispatch.has_run_handler {
            // Closing the worker also ends a wait. This then raises `ClosedError`, instead of reporting news.
            self.handle.worker()?;
        }
        Ok(result)
    }

    /// Drops the handlers and closes the listeners of a closed worker.
    fn release(&self, py: Python<'_>) {
        self.handlers.clear(py);
        let listeners = std::mem::take(&mut *self.listeners.lock());
        listeners.iter().for_each(|listener| listener.get().close(py));
    }
}

#[pymethods]
impl Worker {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(py: Python<'_>, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        Ok(Self {
            handle: WorkerHandle::start(py, settings)?,
            handlers: Arc::default(),
            listeners: Mutex::default(),
        })
    }

    /// The bytes with which others connect, from any host. They hold a secret: whoever has them is trusted.
    fn address(&self) -> PyResult<Vec<u8>> {
        Ok(self.handle.worker()?.address().to_vec())
    }

    /// The address as text, for JSON or a command line. It is just as secret.
    fn address_text(&self) -> PyResult<String> {
        Ok(self.handle.worker()?.address_text())
    }

    /// The connections that are open or being made, by either side, oldest first.
    fn endpoints(&self, py: Python<'_>) -> PyResult<Vec<Endpoint>> {
        let endpoints = self.call(py, memferry::Worker::endpoints)?;
        Ok(endpoints.into_iter().map(|endpoint| Endpoint::new(&self.handle, endpoint)).collect())
    }

    /// A snapshot of what the worker has moved and what it holds. Its counts include the connections that have ended.
    fn metrics(&self, py: Python<'_>) -> PyResult<Metrics> {
        self.call(py, memferry::Worker::metrics).map(Metrics::from)
    }

    /// Connects to a worker by its address, as bytes or text, or by the `"host:port"` of its listener. This never
    /// blocks, and the endpoint can be used at once.
    fn connect(&self, address: Any) -> PyResult<Endpoint> {
        let bytes = bytes_or_text(address).in_argument("address")?;
        Ok(Endpoint::new(&self.handle, self.call(address.py(), |worker| worker.connect(bytes))?.or_raise()?))
    }

    /// Lets workers that have this one's `token` connect at `"host:port"`, until the listener or the worker is closed.
    /// Port 0 takes any free one. Without a token, only a loopback address is allowed.
    fn listen(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::address)] address: &str,
    ) -> PyResult<Py<Listener>> {
        // Looking a host name up can take many seconds.
        let (worker, address) = (self.handle.worker()?, address.to_owned());
        let inner = call_interruptibly(py, move || worker.listen(&address))?.or_raise()?;
        let listener = Py::new(py, Listener::new(inner))?;
        let mut listeners = self.listeners.lock();
        if listeners.len() == listeners.capacity() {
            listeners.retain(|listener| listener.get().is_open());
        }
        listeners.push(listener.clone_ref(py));
        Ok(listener)
    }

    /// Receives the oldest message with this tag, or the next one to come. `tag=None` takes any, `mask` compares only
    /// some bits of it, and `peer` accepts only that sender, and fails when it leaves.
    ///
    /// A GPU buffer is written only after the work that is queued on its framework's current stream, or on `stream`.
    #[pyo3(signature = (buffer, tag = Some(0), *, mask = None, peer = None, stream = StreamChoice::Current))]
    fn recv<'py>(
        &self,
        buffer: Any<'_, 'py>,
        #[pyo3(from_py_with = arg::tag)] tag: Option<u64>,
        #[pyo3(from_py_with = arg::mask)] mask: Option<u64>,
        #[pyo3(from_py_with = arg::peer)] peer: Option<Bound<'_, Endpoint>>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
    ) -> PyResult<Bound<'py, Request>> {
        let mut held = BorrowedBuffer::new(buffer, Use::Destination).in_argument("buffer")?;
        let owners = Owners::of_buffer(&held);
        let filter = stream
            .resolve(buffer.py(), &held.stream_source.take())?
            .into_iter()
            .fold(filter(tag, mask, peer.as_ref()), Filter::after);
        let request = self.call(buffer.py(), |worker| worker.recv(held, filter))?;
        Request::new(&self.handle, "recv", request)
            .holding(Some(buffer.clone().unbind()), owners)
            .into_receive(buffer.py())
    }

    /// Describes the message that a receive would take now, and leaves it in place.
    #[pyo3(signature = (tag = Some(0), *, mask = None, peer = None))]
    fn probe(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::tag)] tag: Option<u64>,
        #[pyo3(from_py_with = arg::mask)] mask: Option<u64>,
        #[pyo3(from_py_with = arg::peer)] peer: Option<Bound<'_, Endpoint>>,
    ) -> PyResult<Option<Envelope>> {
        let filter = filter(tag, mask, peer.as_ref());
        let envelope = self.call(py, |worker| worker.probe(filter))?;
        envelope.map(|envelope| Envelope::new(py, &self.handle, &envelope)).transpose()
    }

    /// Takes the message that a receive would take now, to receive it once its length is known.
    #[pyo3(signature = (tag = Some(0), *, mask = None, peer = None))]
    fn claim(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::tag)] tag: Option<u64>,
        #[pyo3(from_py_with = arg::mask)] mask: Option<u64>,
        #[pyo3(from_py_with = arg::peer)] peer: Option<Bound<'_, Endpoint>>,
    ) -> PyResult<Option<Py<Message>>> {
        let filter = filter(tag, mask, peer.as_ref());
        let message = self.call(py, |worker| worker.claim(filter))?;
        message.map(|message| Message::wrap(py, &self.handle, message)).transpose()
    }

    /// Sets the function that is given each active message for `id`. Handlers run only inside `progress`, `wait` and
    /// `news`, one at a time, and an exception of theirs is raised from there. After Ctrl-C or `SystemExit`, the
    /// remaining messages wait for the next call.
    fn set_handler(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::id)] id: u64,
        handler: Py<PyAny>,
    ) -> PyResult<()> {
        if !handler.bind(py).is_callable() {
            let class = handler.bind(py).get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "argument 'handler': it must be callable, and {class} is not"
            )));
        }
        self.handle.worker()?;
        let on_message = self.handlers.insert(&self.handle, id, handler);
        self.call(py, |worker| worker.set_handler(id, on_message))
    }

    /// Registers a buffer, so that batches can name it. By default, peers that are given its key can read it and,
    /// unless it is read-only, write it. `access` is what they may do: `"read"`, `"write"` or `"read_write"`.
    ///
    /// Keep the region for as long as peers use its key. Of a strided array it registers the whole span beneath, and
    /// offsets count from the lowest address.
    ///
    /// `pin=True` page-locks a host array until the region is revoked, so that GPUs reach it at the speed of the bus. If
    /// there is no GPU, or the process would exceed its `pin_limit`, a warning says so and the region works unpinned.
    #[pyo3(signature = (buffer, access = None, *, pin = false))]
    fn register<'py>(
        &self,
        buffer: Any<'_, 'py>,
        #[pyo3(from_py_with = arg::access)] access: Option<&str>,
        #[pyo3(from_py_with = arg::pin)] pin: bool,
    ) -> PyResult<Bound<'py, Region>> {
        Region::register(&self.handle, Buffers::One(buffer), access, pin)
    }

    /// Registers many buffers under one key, as the parts of one region. As with `register`, peers can write them by
    /// default.
    #[pyo3(signature = (buffers, access = None, *, pin = false))]
    fn register_all<'py>(
        &self,
        buffers: Any<'_, 'py>,
        #[pyo3(from_py_with = arg::access)] access: Option<&str>,
        #[pyo3(from_py_with = arg::pin)] pin: bool,
    ) -> PyResult<Bound<'py, Region>> {
        exit::protect_thread();
        if buffers.cast::<PyMapping>().is_ok() {
            let message = "argument 'buffers': this is a mapping; pass its values(), or use a StateDict";
            return Err(PyTypeError::new_err(message));
        }
        let items = buffers.try_iter().in_argument("buffers")?.collect::<PyResult<Vec<_>>>()?;
        Region::register(&self.handle, Buffers::Many(&PyList::new(buffers.py(), items)?), access, pin)
    }

    /// Copies between this worker's own regions, from the first of each pair in the batch to the second. Copies are
    /// unordered among themselves. Revoking a destination fails the copy, so the request keeps the regions alive.
    ///
    /// It starts after the work that is queued on the regions' current stream, or on `stream`. If the regions have
    /// several current streams, as on two GPUs, the call blocks until all but one have done that work.
    /// `checksums` is as for a put.
    #[pyo3(signature = (batch, *, stream = StreamChoice::Current, checksums = ChecksumChoice(None)))]
    fn copy(
        &self,
        #[pyo3(from_py_with = arg::batch)] batch: Bound<'_, Batch>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::checksums)] checksums: ChecksumChoice,
    ) -> PyResult<Request> {
        let (inner, sources) = batch.get().snapshot(batch.py());
        let mut streams = stream.resolve(batch.py(), &sources)?;
        let last = streams.pop();
        // The core orders a copy after one stream only, so an empty copy waits for each of the others.
        for other in streams {
            let empty = self.call(batch.py(), |worker| worker.copy(&memferry::Batch::new(), Some(other)))?;
            Request::new(&self.handle, "copy", empty).wait(batch.py(), None)?;
        }
        let request = self.call(batch.py(), |worker| match &checksums.0 {
            Some(checksums) => worker.copy_with_checksums(&inner, checksums, last),
            None => worker.copy(&inner, last),
        })?;
        let request = Request::new(&self.handle, "copy", request).with_checksums(checksums);
        Ok(request.keeping(batch.get().regions(batch.py())))
    }

    /// Makes the checksums of blocks where they lie, as a transfer of those blocks would. They are the result's
    /// `checksums`. It starts after the work that is queued on the region's current stream, or on `stream`.
    #[pyo3(signature = (region, ids, block_size, *, stream = StreamChoice::Current))]
    fn sum_blocks(
        &self,
        region: &Bound<'_, PyAny>,
        ids: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arg::block_size)] block_size: u64,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
    ) -> PyResult<Request> {
        let (region, layout) = View::split::<Region>(region, EXPECTED_LOCAL).in_argument("region")?;
        let (py, ids, checksums) =
            (region.py(), Ids::new(ids).in_argument("ids")?.into_list(), Checksums::new());
        let (stream, inner) = (stream.resolve_one(py, &region.get().stream_sources)?, region.get().live()?);
        let request = self
            .call(py, |worker| worker.sum_blocks(layout.of(&*inner), &ids, block_size, &checksums, stream))?;
        Ok(Request::new(&self.handle, "sum_blocks", request).with_checksums(ChecksumChoice(Some(checksums))))
    }

    /// Like `Endpoint.prepare_get`, for a copy between this worker's own GPU memory and pinned memory.
    #[pyo3(signature = (source, source_ids, destination, destination_ids, block_size, *, count = None, timeout = None))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn prepare_copy<'py>(
        &self,
        source: &Bound<'py, PyAny>,
        source_ids: &Bound<'py, PyAny>,
        destination: &Bound<'py, PyAny>,
        destination_ids: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = arg::block_size)] block_size: u64,
        count: Option<&Bound<'py, PyAny>>,
        #[pyo3(from_py_with = arg::timeout)] timeout: Option<f64>,
    ) -> PyResult<PreparedBatch> {
        let sides = [
            [("source", source), ("source_ids", source_ids)],
            [("destination", destination), ("destination_ids", destination_ids)],
        ];
        let (worker, arguments) = (self.handle.worker()?, Arguments { sides, block_size, count, timeout });
        PreparedBatch::new(&self.handle, arguments, move |batch| worker.prepare_copy(batch))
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
    fn watch(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::request)] request: Bound<'_, Request>,
        #[pyo3(from_py_with = arg::token)] token: u64,
    ) -> PyResult<()> {
        let worker = self.handle.worker()?;
        request.get().call(py, |request| request.watch(&worker, token))?.or_raise()
    }

    /// Takes the tokens of the watched requests that have finished, in the order in which they finished.
    fn finished(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.call(py, memferry::Worker::finished)
    }

    /// Does a bounded amount of work without blocking, and runs handlers. Returns whether there was any work.
    fn progress(&self, py: Python<'_>) -> PyResult<bool> {
        self.dispatch(py, None, memferry::Worker::progress)
    }

    /// Waits for news, then runs handlers. It returns `False` if `timeout` seconds passed first.
    ///
    /// News is a message, notification or event that arrived, or a request that finished. It is reported once, so
    /// one thread or task should own this loop.
    #[pyo3(signature = (timeout = None))]
    fn wait(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::timeout)] timeout: Option<f64>,
    ) -> PyResult<bool> {
        wait_in_slices(py, timeout, |slice| self.dispatch(py, None, |worker| worker.wait(Some(slice))))
    }

    /// `wait(0)` for an event loop, which must not be held up for long. The messages that it leaves count as news.
    fn _handle_news(&self, py: Python<'_>) -> PyResult<bool> {
        self.dispatch(py, Some(Instant::now() + SLICE), |worker| worker.wait(Some(Duration::ZERO)))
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

    /// Closes the connections and listeners, fails the pending requests, and returns when that is done. It waits up to
    /// a second for peers to release our memory. Any thread or handler may call it, and several at once. A peer that was
    /// stopped in the middle of a copy keeps its requests pending, and can hold the call up until it resumes or dies.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let closed = self.handle.close(py);
        self.release(py);
        closed
    }

    /// Begins to close the worker, and returns whether it is closed. If not, `inbox` receives `token` when it is.
    fn _close_and_notify(&self, py: Python<'_>, inbox: &Inbox, token: u64) -> bool {
        self.handle.close_and_notify(py, inbox, token)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        python!(this.py(), "_asyncio", "ready")?.call1((this,))
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        _exception: &Bound<'_, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        python!(this.py(), "_asyncio", "await_close")?.call1((this,))
    }

    fn __repr__(&self) -> String {
        let state = if self.handle.is_open() { "open" } else { "closed" };
        format!("{}, {state})", self.handle.name.trim_end_matches(')'))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.handlers.traverse(visit)
    }

    fn __clear__(&self, py: Python<'_>) {
        self.handlers.clear(py);
    }
}
