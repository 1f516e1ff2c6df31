//! A batch that can be posted, polled, cancelled and posted again.

use std::sync::Arc;
use std::time::Duration;

use memferry::Endpoint;
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::builder::Plan;
use super::fault::Fault;
use super::peer::Peer;
use crate::errors::from_error;
use crate::fork::ProcessLocal;
use crate::pending::SharedRequest;
use crate::waiting::wait_without_gil;
use crate::worker_handle::WorkerHandle;

/// Whether the request is known to have succeeded. It raises if it is known to have failed.
fn has_succeeded(request: &SharedRequest) -> PyResult<bool> {
    request.result().map_or(Ok(false), |result| result.as_ref().map(|_| true).map_err(from_error))
}

/// Copies between our ranges and one peer's. If it is garbage-collected while it is pending, it runs to its end.
#[pyclass(frozen, module = "memferry._native")]
pub(crate) struct Transfer {
    /// The request of the latest post. No thread holds the lock while it waits.
    latest: ProcessLocal<Mutex<Option<Arc<SharedRequest>>>>,
    plan: Plan,
    endpoint: Endpoint,
    _handle: Arc<WorkerHandle>,
}

impl Transfer {
    pub(super) fn new(peer: &Peer, plan: Plan) -> Self {
        Self {
            latest: ProcessLocal::default(),
            plan,
            endpoint: peer.endpoint.clone(),
            _handle: peer.handle.clone(),
        }
    }

    fn latest(&self) -> PyResult<Option<Arc<SharedRequest>>> {
        Ok(self.latest.checked()?.lock().clone())
    }
}

#[pymethods]
impl Transfer {
    /// How many bytes it moves.
    #[getter]
    fn length(&self) -> u64 {
        self.plan.bytes
    }

    /// How many descriptors NIXL's telemetry would count.
    #[getter]
    fn descriptor_count(&self) -> u64 {
        self.plan.descriptor_count
    }

    /// Starts a put or a get, and says whether it has already succeeded. It raises if it has already failed.
    fn post(&self, py: Python<'_>, writes: bool, notification: Option<&[u8]>) -> PyResult<bool> {
        let latest = self.latest.checked()?;
        let request = py.detach(|| {
            let mut latest = latest.lock();
            if latest.as_ref().is_some_and(|request| request.result().is_none()) {
                return Err(Fault::Invalid("the transfer is still in progress".to_owned()));
            }
            let request = latest.insert(Arc::new(SharedRequest::new(match writes {
                true => self.endpoint.put(&self.plan.batch, notification),
                false => self.endpoint.get(&self.plan.batch, notification),
            })));
            if request.with(|request| request.peek()) {
                request.wait(Duration::ZERO);
            }
            Ok(request.clone())
        })?;
        has_succeeded(&request)
    }

    /// Waits at most `timeout` seconds, and says whether it has succeeded. It raises if it has failed.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let Some(request) = self.latest()? else { return Ok(true) };
        wait_without_gil(py, timeout, |slice| request.wait(slice))?;
        has_succeeded(&request)
    }

    /// Asks a pending transfer to stop. It may touch memory until `wait` reports its end.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(request) = self.latest()? {
            py.detach(|| request.with(|request| request.cancel()));
        }
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!("Transfer(length={}, peer={:?})", self.plan.bytes, self.endpoint)
    }
}
