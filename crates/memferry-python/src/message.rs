//! Messages that have not been received yet.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::{InArgument, arg};
use crate::buffers::{BorrowedBuffer, Use};
use crate::cycles::Owners;
use crate::endpoint::Endpoint;
use crate::errors::invalid;
use crate::fork::ProcessLocal;
use crate::request::Request;
use crate::streams::StreamChoice;
use crate::worker_handle::WorkerHandle;

/// What is known of a message before it is received.
#[pyclass(frozen, subclass, get_all, module = "memferry")]
pub(crate) struct Envelope {
    /// The sender.
    peer: Py<Endpoint>,
    /// The message's tag, or the id of an active message.
    tag: u64,
    /// The length of its payload in bytes.
    length: u64,
}

impl Envelope {
    pub(crate) fn new(
        py: Python<'_>,
        handle: &Arc<WorkerHandle>,
        envelope: &memferry::Envelope,
    ) -> PyResult<Self> {
        Ok(Self {
            peer: Py::new(py, Endpoint::new(handle, envelope.peer.clone()))?,
            tag: envelope.tag,
            length: envelope.length,
        })
    }
}

#[pymethods]
impl Envelope {
    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let Self { peer, tag, length } = this.get();
        Ok(format!("{}(peer={:?}, tag={tag}, length={length})", this.get_type().name()?, peer.get().inner))
    }
}

/// A claimed or active message, which no other receive can take. If it is garbage-collected, its payload is discarded.
#[pyclass(frozen, weakref, extends = Envelope, module = "memferry")]
pub(crate) struct Message {
    inner: ProcessLocal<Mutex<Option<memferry::Message>>>,
    /// The header of an active message. It is empty for a tagged one.
    #[pyo3(get)]
    header: Py<PyBytes>,
    /// The payload if it came inline, as small ones from host memory do, and otherwise `None`.
    #[pyo3(get)]
    payload: Option<Py<PyBytes>>,
    handle: Arc<WorkerHandle>,
}

impl Message {
    pub(crate) fn wrap(
        py: Python<'_>,
        handle: &Arc<WorkerHandle>,
        inner: memferry::Message,
    ) -> PyResult<Py<Self>> {
        let (envelope, bytes) =
            (Envelope::new(py, handle, inner.envelope())?, |bytes| PyBytes::new(py, bytes).unbind());
        let (header, payload) = (bytes(inner.header()), inner.payload().map(bytes));
        Py::new(
            py,
            PyClassInitializer::from(envelope).add_subclass(Self {
                inner: ProcessLocal::new(Some(inner).into()),
                header,
                payload,
                handle: handle.clone(),
            }),
        )
    }
}

#[pymethods]
impl Message {
    /// Receives the payload, once.
    #[pyo3(signature = (buffer, *, stream = StreamChoice::Current))]
    fn recv(
        &self,
        buffer: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
    ) -> PyResult<Request> {
        let mut held = BorrowedBuffer::new(buffer, Use::Destination).in_argument("buffer")?;
        let owners = Owners::of_buffer(&held);
        let streams = stream.resolve(buffer.py(), &held.stream_source.take())?;
        let inner = self.inner.lock().take();
        let message = streams.into_iter().fold(
            inner.ok_or_else(|| invalid("the message was already received"))?,
            memferry::Message::after,
        );
        let request = Request::new(&self.handle, "recv", buffer.py().detach(|| message.recv(held)));
        Ok(request.holding(Some(buffer.clone().unbind()), owners))
    }
}
