//! The `PreparedBatch` class.

use std::sync::Arc;
use std::time::Duration;

use memferry::{Done, GpuBatch};
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::{Any, InArgument, arg};
use crate::errors::{OrRaise, invalid, raise};
use crate::exit;
use crate::fork::ProcessLocal;
use crate::ids::GpuArray;
use crate::region::Region;
use crate::streams::StreamChoice;
use crate::view::{EXPECTED_LOCAL, SecondSide, View};
use crate::waiting::{wait_in_destructor, wait_without_gil};
use crate::worker_handle::WorkerHandle;

/// The arguments of `prepare_get`, `prepare_put` and `prepare_copy`.
pub(crate) struct Arguments<'a, 'py> {
    /// Each side is a region or view, and its ids, each with the name of its argument.
    pub(crate) sides: [[(&'static str, Any<'a, 'py>); 2]; 2],
    pub(crate) block_size: u64,
    pub(crate) count: Option<Any<'a, 'py>>,
    pub(crate) timeout: Option<f64>,
}

/// A get, put or copy that runs on your own CUDA stream, and that `torch.cuda.graph` can capture. Each launch and each
/// replay reads the ids and their count anew from the GPU.
///
/// It keeps its regions and arrays alive, so keep it for as long as a graph needs it. It stops for good when it is closed
/// or garbage-collected, when one of its regions is revoked, and when its connection ends. A replay after that touches
/// nothing, and `check` says why.
#[pyclass(frozen, weakref, module = "memferry")]
pub(crate) struct PreparedBatch {
    inner: ProcessLocal<memferry::PreparedBatch>,
    path: String,
    /// Our ids, the other side's, and perhaps their count.
    arrays: Vec<GpuArray>,
    regions: Vec<Py<Region>>,
    _handle: Arc<WorkerHandle>,
}

impl PreparedBatch {
    pub(crate) fn new(
        handle: &Arc<WorkerHandle>,
        Arguments { sides: [[first, first_ids], [second, second_ids]], block_size, count, timeout }: Arguments<'_, '_>,
        prepare: impl FnOnce(&GpuBatch) -> memferry::Request<Done<memferry::PreparedBatch>> + Send,
    ) -> PyResult<Self> {
        let py = first.1.py();
        let (ours, here) = View::split::<Region>(first.1, EXPECTED_LOCAL).in_argument(first.0)?;
        let (theirs, there) = SecondSide::split(second.1).in_argument(second.0)?;
        let arrays = [first_ids, second_ids].into_iter().chain(count.map(|count| ("count", count)));
        let arrays: Vec<_> = arrays
            .map(|(name, array)| GpuArray::in_place(array).in_argument(name))
            .collect::<PyResult<_>>()?;
        let batch = GpuBatch::new(
            here.of(&*ours.get().live()?),
            arrays[0].ids(),
            theirs.view(there),
            arrays[1].ids(),
            block_size,
        );
        let batch = arrays.get(2).map(GpuArray::ids).into_iter().fold(batch, GpuBatch::count);
        let regions = [ours.unbind()].into_iter().chain(theirs.into_own_region()).collect();

        let request = py.detach(|| prepare(&batch));
        let waited = wait_without_gil(py, timeout, |slice| request.wait_timeout(slice));
        if !matches!(waited, Ok(true)) {
            py.detach(move || request.cancel());
            waited?;
            return Err(raise("WaitTimeoutError", "the batch was not prepared in time"));
        }
        let done = py.detach(|| request.wait()).or_raise()?;
        let (inner, path) = (ProcessLocal::new(done.buffer), done.path.to_string());
        Ok(Self { inner, path, arrays, regions, _handle: handle.clone() })
    }
}

#[pymethods]
impl PreparedBatch {
    /// The path that the bytes take, such as `"cuda-ipc"`.
    #[getter]
    fn path(&self) -> &str {
        &self.path
    }

    /// Queues the copy on the current stream of the ids, or on `stream`, which may be capturing a graph. It neither
    /// blocks nor allocates. Two launches of one batch must not run at the same time.
    ///
    /// A launch with a bad id or count moves no byte, and `check` reports it.
    #[pyo3(signature = (stream = StreamChoice::Current))]
    fn launch(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arg::stream)] stream: StreamChoice,
    ) -> PyResult<()> {
        let stream = stream.resolve(py, &self.arrays[0].stream_source)?.pop();
        let (stream, inner) =
            (stream.ok_or_else(|| invalid("name the stream to launch on"))?, self.inner.checked()?);
        py.detach(|| inner.launch(stream)).or_raise()
    }

    /// Raises the error of the latest launch or replay that has failed since the last call, if any has. It waits for no
    /// stream, so it covers the launches that have finished.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        let inner = self.inner.checked()?;
        py.detach(|| inner.check()).or_raise()
    }

    /// Stops the batch, and returns once no launch touches its memory. Launches that are still queued copy nothing,
    /// and one that is running may be cut short, so synchronise their stream first if you need their bytes.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let inner = self.inner.checked()?;
        let request = py.detach(|| inner.close());
        wait_without_gil(py, None, |slice| request.wait_timeout(slice)).map(drop)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("PreparedBatch(path='{}')", self.path)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.regions.iter().try_for_each(|region| visit.call(region))
    }
}

impl Drop for PreparedBatch {
    /// The kernels read the arrays until the batch has stopped. If that wait is interrupted, the arrays are leaked.
    fn drop(&mut self) {
        exit::protect_thread();
        let stop = |py: Python<'_>| {
            let request = py.detach(|| self.inner.close());
            wait_in_destructor(py, Duration::MAX, |slice| request.wait_timeout(slice))
        };
        if self.inner.is_from_this_process() && Python::try_attach(stop) != Some(true) {
            self.arrays.drain(..).map(|array| array.owner).for_each(std::mem::forget);
        }
    }
}
