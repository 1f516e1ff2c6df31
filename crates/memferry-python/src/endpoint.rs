//! The `Endpoint` class, which is a connection to one peer.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use memferry::Buffer;
use pyo3::prelude::*;

use crate::arguments::{Any, InArgument, arg};
use crate::atomics::atomic;
use crate::batch::Batch;
use crate::buffers::{BorrowedBuffer, Use};
use crate::copies::bytes_of;
use crate::cycles::Owners;
use crate::errors::{OrRaise, invalid};
use crate::key::bytes_or_text;
use crate::metrics::{Counters, Metrics, PeerInfo};
use crate::options::{ChecksumChoice, Options};
use crate::prepared::{Arguments, PreparedBatch};
use crate::remote_region::RemoteRegion;
use crate::request::Request;
use crate::streams::StreamChoice;
use crate::view::{EXPECTED_REMOTE, View};
use crate::worker_handle::WorkerHandle;

/// A connection to a worker. It lasts until either side closes it or dies; then every request on it fails.
///
/// By default, an operation on GPU memory starts after the work that is queued on its framework's current stream.
/// `stream=` names another stream, and `stream=None` follows none. Signals order it with the peer's streams.
///
/// Gets, puts, sends and writes take a `priority` from -128 to 127. Where transfers compete, the bytes of a higher one
/// move first. It changes neither the order in which messages match nor the effect of a fence.
///
/// A get or put with `after_signal` moves nothing before that signal of the remote region is set, and one with
/// `then_signal` sets that signal if it succeeds. See `Region.signal`. With `checksums=True` its result has a checksum of
/// each block. Given the checksums to expect, it raises `ChecksumMismatchError` if one differs, and then notifies nobody.
#[pyclass(frozen, weakref, module = "memferry")]
pub(crate) struct Endpoint {
    pub(crate) inner: memferry::Endpoint,
    handle: Arc<WorkerHandle>,
}

impl Endpoint {
    pub(crate) fn new(handle: &Arc<WorkerHandle>, inner: memferry::Endpoint) -> Self {
        Self { inner, handle: handle.clone() }
    }

    /// Starts an operation, ordered after the work that is queued on the chosen streams.
    fn start<'a, T: Send>(
        &self,
        py: Python<'_>,
        (stream, sources): (StreamChoice, impl IntoIterator<Item = &'a Py<PyAny>>),
        operation: impl FnOnce(&memferry::Endpoint) -> T + Send,
    ) -> PyResult<T> {
        let streams = stream.resolve(py, sources)?;
        py.detach(|| {
            let Some((&last, others)) = streams.split_last() else {
                return Ok::<_, memferry::Error>(operation(&self.inner));
            };
            // The core orders an operation after one stream only. A batch on several GPUs has more, so each of
            // the others gets a fence.
            others.iter().try_for_each(|&other| self.inner.after(other).fence())?;
            Ok(operation(&self.inner.after(last)))
        })
        .or_raise()
    }

    /// Starts the operation of the method `name` on one buffer.
    fn with_buffer(
        &self,
        name: &'static str,
        (buffer, mut held): (Any, BorrowedBuffer),
        stream: StreamChoice,
        operation: impl FnOnce(
            &memferry::Endpoint,
            BorrowedBuffer,
        ) -> memferry::Request<memferry::Done<BorrowedBuffer>>
        + Send,
    ) -> PyResult<Request> {
        let (source, owners) = (held.stream_source.take(), Owners::of_buffer(&held));
        let request = self.start(buffer.py(), (stream, &source), |peer| operation(peer, held))?;
        Ok(Request::new(&self.handle, name, request).holding(Some(buffer.clone().unbind()), owners))
    }

    fn with_batch(
        &self,
        name: &'static str,
        batch: &Bound<'_, Batch>,
        notify: Option<Any>,
        stream: StreamChoice,
        operation: impl FnOnce(&memferry::Endpoint, &memferry::Batch, Option<&[u8]>) -> memferry::Request + Send,
    ) -> PyResult<Request> {
        let (notify, (inner, sources)) = (notification(notify)?, batch.get().snapshot(batch.py()));
        let request =
            self.start(batch.py(), (stream, &sources), |peer| operation(peer, &inner, notify.as_deref()))?;
        Ok(Request::new(&self.handle, name, request))
    }
}

/// The argument `buffer`, and its memory.
fn borrow<'a, 'py>(buffer: Any<'a, 'py>, purpose: Use) -> PyResult<(Any<'a, 'py>, BorrowedBuffer)> {
    Ok((buffer, BorrowedBuffer::new(buffer, purpose).in_argument("buffer")?))
}

fn prioritised(peer: &memferry::Endpoint, priority: i8) -> Cow<'_, memferry::Endpoint> {
    if priority == 0 { Cow::Borrowed(peer) } else { Cow::Owned(peer.with_priority(priority)) }
}

fn notification<'a>(notify: Option<Any<'a, '_>>) -> PyResult<Option<Cow<'a, [u8]>>> {
    notify.map(bytes_of).transpose().in_argument("notify")
}

#[pymethods]
#[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
impl Endpoint {
    /// Sends a tagged message. Messages from one sender match receives in the order they were sent.
    ///
    /// A small message from host memory finishes once it is on its way, unless the peer's `receive_budget` is
    /// full. Any other finishes once it has been received. Leave the buffer unchanged until then.
    #[pyo3(signature = (buffer, tag = 0, *, stream = StreamChoice::Current, priority = 0))]
    fn send(
        &self,
        buffer: Any,
        #[pyo3(from_py_with = arg::tag)] tag: u64,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::priority)] priority: i8,
    ) -> PyResult<Request> {
        self.with_buffer("send", borrow(buffer, Use::Source)?, stream, |peer, held| {
            prioritised(peer, priority).send(held, tag)
        })
    }

    /// Like `send`, but finishes only after a receive has matched the message.
    #[pyo3(signature = (buffer, tag = 0, *, stream = StreamChoice::Current, priority = 0))]
    fn send_sync(
        &self,
        buffer: Any,
        #[pyo3(from_py_with = arg::tag)] tag: u64,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::priority)] priority: i8,
    ) -> PyResult<Request> {
        self.with_buffer("send_sync", borrow(buffer, Use::Source)?, stream, |peer, held| {
            prioritised(peer, priority).send_sync(held, tag)
        })
    }

    /// Sends a message to the peer's handler for `id`. The header, of at most 1 MiB, is copied.
    #[pyo3(signature = (buffer, id, header = None, *, stream = StreamChoice::Current, priority = 0))]
    fn send_active(
        &self,
        buffer: Any,
        #[pyo3(from_py_with = arg::id)] id: u64,
        header: Option<Any>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::priority)] priority: i8,
    ) -> PyResult<Request> {
        let header = header.map(bytes_of).transpose().in_argument("header")?.unwrap_or_default();
        self.with_buffer("send_active", borrow(buffer, Use::Source)?, stream, |peer, held| {
            prioritised(peer, priority).send_active(held, id, &header)
        })
    }

    /// Appends to the connection's byte stream, which keeps the order of bytes and no boundaries between writes.
    ///
    /// A write from host memory finishes without waiting for a read, while the peer holds less than 256 MiB unread.
    #[pyo3(signature = (buffer, *, stream = StreamChoice::Current, priority = 0))]
    fn write(
        &self,
        buffer: Any,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::priority)] priority: i8,
    ) -> PyResult<Request> {
        self.with_buffer("write", borrow(buffer, Use::Source)?, stream, |peer, held| {
            prioritised(peer, priority).write(held)
        })
    }

    /// Takes the next bytes of the peer's writes: as many whole items as have arrived and fit, and at least one.
    #[pyo3(signature = (buffer, *, item_size = 1, stream = StreamChoice::Current))]
    fn read<'py>(
        &self,
        buffer: Any<'_, 'py>,
        #[pyo3(from_py_with = arg::item_size)] item_size: u64,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
    ) -> PyResult<Bound<'py, Request>> {
        self.with_buffer("read", borrow(buffer, Use::Destination)?, stream, |peer, held| {
            peer.read_items(held, item_size)
        })?
        .into_receive(buffer.py())
    }

    /// A read that fills the whole buffer.
    #[pyo3(signature = (buffer, *, stream = StreamChoice::Current))]
    fn read_exact<'py>(
        &self,
        buffer: Any<'_, 'py>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
    ) -> PyResult<Bound<'py, Request>> {
        self.with_buffer("read_exact", borrow(buffer, Use::Destination)?, stream, |peer, held| {
            peer.read_exact(held)
        })?
        .into_receive(buffer.py())
    }

    /// How many bytes are left of the peer's oldest unread write, or 0 if there is none or a read is pending. It makes
    /// no progress.
    fn readable(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.inner.readable())
    }

    /// Updates the aligned word of `size` bytes, 4 or 8, at the start of a remote view, and gives its previous
    /// value.
    ///
    /// The operation is `"add"`, `"and"`, `"or"`, `"xor"`, `"swap"`, or `"compare_swap"`, which writes `value` only if
    /// the word is `expected`. It is ordered like a put.
    #[pyo3(signature = (remote, operation, value, *, expected = None, size = 8, stream = None))]
    fn atomic(
        &self,
        remote: Any,
        #[pyo3(from_py_with = arg::operation)] operation: &str,
        #[pyo3(from_py_with = arg::value)] value: i128,
        #[pyo3(from_py_with = arg::expected)] expected: Option<i128>,
        #[pyo3(from_py_with = arg::size)] size: u64,
        stream: Option<Any>,
    ) -> PyResult<Request> {
        let (theirs, layout) = View::split::<RemoteRegion>(remote, EXPECTED_REMOTE).in_argument("remote")?;
        let (py, view, streams) =
            (remote.py(), theirs.get().view_for_word(layout, size)?, (StreamChoice::exactly(stream)?, None));
        Ok(match size {
            4 => {
                let atomic = atomic::<u32>(operation, value, expected)?;
                let request = self.start(py, streams, |peer| peer.atomic(view, atomic))?;
                Request::new(&self.handle, "atomic", request)
            }
            8 => {
                let atomic = atomic::<u64>(operation, value, expected)?;
                let request = self.start(py, streams, |peer| peer.atomic(view, atomic))?;
                Request::new(&self.handle, "atomic", request)
            }
            _ => return Err(invalid(format!("an atomic's size is 4 or 8 bytes, not {size}"))),
        })
    }

    /// Opens one of the peer's regions by its key, as bytes or text. This never blocks: a stale key fails the
    /// requests that use it.
    fn open(&self, key: Any) -> PyResult<RemoteRegion> {
        RemoteRegion::open(key.py(), &self.inner, &bytes_or_text(key).in_argument("key")?)
    }

    /// Copies the batch from the peer's regions into ours and then, only if all of it has landed, gives the peer the
    /// notification. The peer's application takes no part.
    #[pyo3(signature = (
        batch, notify = None, *, stream = StreamChoice::Current, priority = 0,
        after_signal = None, then_signal = None, checksums = ChecksumChoice(None),
    ))]
    fn get(
        &self,
        #[pyo3(from_py_with = arg::batch)] batch: Bound<'_, Batch>,
        notify: Option<Any>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::priority)] priority: i8,
        #[pyo3(from_py_with = arg::after_signal)] after_signal: Option<u64>,
        #[pyo3(from_py_with = arg::then_signal)] then_signal: Option<u64>,
        #[pyo3(from_py_with = arg::checksums)] checksums: ChecksumChoice,
    ) -> PyResult<Request> {
        let options = Options { after_signal, then_signal, checksums };
        let request = self.with_batch("get", &batch, notify, stream, |peer, batch, notify| {
            options.on(&prioritised(peer, priority)).get(batch, notify)
        })?;
        Ok(request.with_checksums(options.checksums))
    }

    /// Copies the batch from our regions into the peer's, and is otherwise like `get`. It finishes when the data has landed.
    #[pyo3(signature = (
        batch, notify = None, *, stream = StreamChoice::Current, priority = 0,
        after_signal = None, then_signal = None, checksums = ChecksumChoice(None),
    ))]
    fn put(
        &self,
        #[pyo3(from_py_with = arg::batch)] batch: Bound<'_, Batch>,
        notify: Option<Any>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::priority)] priority: i8,
        #[pyo3(from_py_with = arg::after_signal)] after_signal: Option<u64>,
        #[pyo3(from_py_with = arg::then_signal)] then_signal: Option<u64>,
        #[pyo3(from_py_with = arg::checksums)] checksums: ChecksumChoice,
    ) -> PyResult<Request> {
        let options = Options { after_signal, then_signal, checksums };
        let request = self.with_batch("put", &batch, notify, stream, |peer, batch, notify| {
            options.on(&prioritised(peer, priority)).put(batch, notify)
        })?;
        Ok(request.with_checksums(options.checksums))
    }

    /// A get that fills one buffer, which need not be registered. See `View` for a strided remote array.
    #[pyo3(signature = (
        buffer, remote, notify = None, *, stream = StreamChoice::Current, priority = 0,
        after_signal = None, then_signal = None, checksums = ChecksumChoice(None),
    ))]
    fn get_into(
        &self,
        buffer: Any,
        remote: Any,
        notify: Option<Any>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::priority)] priority: i8,
        #[pyo3(from_py_with = arg::after_signal)] after_signal: Option<u64>,
        #[pyo3(from_py_with = arg::then_signal)] then_signal: Option<u64>,
        #[pyo3(from_py_with = arg::checksums)] checksums: ChecksumChoice,
    ) -> PyResult<Request> {
        let options = Options { after_signal, then_signal, checksums };
        let ((theirs, layout), notify) = (
            View::split::<RemoteRegion>(remote, EXPECTED_REMOTE).in_argument("remote")?,
            notification(notify)?,
        );
        let (_, held) = borrow(buffer, Use::Destination)?;
        let view = theirs.get().view_for(layout, held.memory().len() as u64)?;
        let request = self.with_buffer("get_into", (buffer, held), stream, |peer, held| {
            options.on(&prioritised(peer, priority)).get_into(held, view, notify.as_deref())
        })?;
        Ok(request.with_checksums(options.checksums))
    }

    /// A put of one buffer, which need not be registered. See `View` for a strided remote array.
    #[pyo3(signature = (
        buffer, remote, notify = None, *, stream = StreamChoice::Current, priority = 0,
        after_signal = None, then_signal = None, checksums = ChecksumChoice(None),
    ))]
    fn put_from(
        &self,
        buffer: Any,
        remote: Any,
        notify: Option<Any>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
        #[pyo3(from_py_with = arg::priority)] priority: i8,
        #[pyo3(from_py_with = arg::after_signal)] after_signal: Option<u64>,
        #[pyo3(from_py_with = arg::then_signal)] then_signal: Option<u64>,
        #[pyo3(from_py_with = arg::checksums)] checksums: ChecksumChoice,
    ) -> PyResult<Request> {
        let options = Options { after_signal, then_signal, checksums };
        let ((theirs, layout), notify) = (
            View::split::<RemoteRegion>(remote, EXPECTED_REMOTE).in_argument("remote")?,
            notification(notify)?,
        );
        let (_, held) = borrow(buffer, Use::Source)?;
        let view = theirs.get().view_for(layout, held.memory().len() as u64)?;
        let request = self.with_buffer("put_from", (buffer, held), stream, |peer, held| {
            options.on(&prioritised(peer, priority)).put_from(held, view, notify.as_deref())
        })?;
        Ok(request.with_checksums(options.checksums))
    }

    /// Maps the peer's memory for a get of blocks that runs on your own stream, and that a CUDA graph can capture. The ids,
    /// and the `count` of them to take, are int32 or int64 arrays on the GPU, which each launch reads anew.
    ///
    /// The peer's side must be GPU memory that we can map. For any other path it raises an error that says why.
    #[pyo3(signature = (local, local_ids, remote, remote_ids, block_size, *, count = None, timeout = None))]
    fn prepare_get<'py>(
        &self,
        local: Any<'_, 'py>,
        local_ids: Any<'_, 'py>,
        remote: Any<'_, 'py>,
        remote_ids: Any<'_, 'py>,
        #[pyo3(from_py_with = arg::block_size)] block_size: u64,
        count: Option<Any<'_, 'py>>,
        #[pyo3(from_py_with = arg::timeout)] timeout: Option<f64>,
    ) -> PyResult<PreparedBatch> {
        let sides =
            [[("local", local), ("local_ids", local_ids)], [("remote", remote), ("remote_ids", remote_ids)]];
        PreparedBatch::new(&self.handle, Arguments { sides, block_size, count, timeout }, |batch| {
            self.inner.prepare_get(batch)
        })
    }

    /// Like `prepare_get`, for a put.
    #[pyo3(signature = (local, local_ids, remote, remote_ids, block_size, *, count = None, timeout = None))]
    fn prepare_put<'py>(
        &self,
        local: Any<'_, 'py>,
        local_ids: Any<'_, 'py>,
        remote: Any<'_, 'py>,
        remote_ids: Any<'_, 'py>,
        #[pyo3(from_py_with = arg::block_size)] block_size: u64,
        count: Option<Any<'_, 'py>>,
        #[pyo3(from_py_with = arg::timeout)] timeout: Option<f64>,
    ) -> PyResult<PreparedBatch> {
        let sides =
            [[("local", local), ("local_ids", local_ids)], [("remote", remote), ("remote_ids", remote_ids)]];
        PreparedBatch::new(&self.handle, Arguments { sides, block_size, count, timeout }, |batch| {
            self.inner.prepare_put(batch)
        })
    }

    /// Gives the peer a notification of at most 1 MiB, after the work that is queued on `stream` if one is named.
    #[pyo3(signature = (data, *, stream = None))]
    fn notify(&self, data: Any, stream: Option<Any>) -> PyResult<Request> {
        let bytes = bytes_of(data).in_argument("data")?;
        let request =
            self.start(data.py(), (StreamChoice::exactly(stream)?, None), |peer| peer.notify(&bytes))?;
        Ok(Request::new(&self.handle, "notify", request))
    }

    /// Makes later gets, puts, atomics and notifications start only after the earlier ones, and the work on `stream`, have finished.
    #[pyo3(signature = (*, stream = None))]
    fn fence(&self, py: Python<'_>, stream: Option<Any>) -> PyResult<()> {
        self.start(py, (StreamChoice::exactly(stream)?, None), memferry::Endpoint::fence)?.or_raise()
    }

    /// Finishes when the connection is made, earlier gets, puts, atomics and notifications have finished, and earlier messages
    /// have reached the peer's worker.
    #[pyo3(signature = (*, stream = None))]
    fn flush(&self, py: Python<'_>, stream: Option<Any>) -> PyResult<Request> {
        let request = self.start(py, (StreamChoice::exactly(stream)?, None), memferry::Endpoint::flush)?;
        Ok(Request::new(&self.handle, "flush", request))
    }

    /// Ends the connection for both sides. The request finishes when the peer has released all our memory, or
    /// died.
    fn close(&self, py: Python<'_>) -> Request {
        Request::new(&self.handle, "close", py.detach(|| self.inner.close()))
    }

    /// What this connection has moved so far, for each path that it has used. The peer's own gets and puts are not among
    /// them, but in `metrics().served`.
    fn counters(&self, py: Python<'_>) -> Vec<Counters> {
        py.detach(|| self.inner.counters()).into_iter().map(Counters::from).collect()
    }

    /// This connection's share of the worker's metrics. Once the connection has ended, only `counters` and `served` remain.
    fn metrics(&self, py: Python<'_>) -> Metrics {
        py.detach(|| self.inner.metrics()).into()
    }

    /// The peer's host, pid and name. It is `None` until the connection has been made, which `flush` waits for.
    fn peer_info(&self, py: Python<'_>) -> Option<PeerInfo> {
        py.detach(|| self.inner.peer_info()).map(PeerInfo)
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.inner == other.inner
    }

    fn __hash__(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.inner.hash(&mut hasher);
        hasher.finish()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.inner)
    }
}
