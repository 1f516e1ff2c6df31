//! A batch that can be posted, polled, cancelled and posted again.

use std::sync::Arc;
use std::time::Duration;

use memferry::{Endpoint, Error, Request};
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::builder::Plan;
use super::fault::Fault;
use super::peer::Peer;
use crate::errors::OrRaise;
use crate::fork::ProcessLocal;
use crate::worker_handle::{WorkerHandle, wait_in_slices};

enum State {
    Unposted,
    Pending(Request),
    Finished(Result<(), Error>),
}

impl State {
    /// Moves on to `Finished` if `has_finished` says so. Gives the result, or `None` while the request is pending.
    fn settle(&mut self, has_finished: impl FnOnce(&Request) -> bool) -> Option<Result<(), Error>> {
        *self = match std::mem::replace(self, Self::Unposted) {
            Self::Pending(request) if has_finished(&request) => {
                Self::Finished(request.wait().map(drop).map_err(Error::from))
            }
            other => other,
        };
        match self {
            Self::Unposted => Some(Ok(())),
            Self::Pending(_) => None,
            Self::Finished(result) => Some(result.clone()),
        }
    }
}

/// Copies between our ranges and one peer's. If it is garbage-collected while it is pending, it runs to its end.
#[pyclass(frozen, module = "memferry._native")]
pub(crate) struct Transfer {
    state: ProcessLocal<Mutex<State>>,
    plan: Plan,
    endpoint: Endpoint,
    _handle: Arc<WorkerHandle>,
}

impl Transfer {
    pub(super) fn new(peer: &Peer, plan: Plan) -> Self {
        let state = ProcessLocal::new(Mutex::new(State::Unposted));
        Self { state, plan, endpoint: peer.endpoint.clone(), _handle: peer.handle.clone() }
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
        let state = self.state.checked()?;
        let posted = py.detach(|| {
            let mut state = state.lock();
            if let State::Pending(_) = *state {
                return Err(Fault::Invalid("the transfer is still in progress".to_owned()));
            }
            *state = State::Pending(match writes {
                true => self.endpoint.put(&self.plan.batch, notification),
                false => self.endpoint.get(&self.plan.batch, notification),
            });
            Ok(state.settle(Request::peek).transpose()?.is_some())
        });
        Ok(posted?)
    }

    /// Waits at most `timeout` seconds, and says whether it has succeeded. It raises if it has failed.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let (state, mut result) = (self.state.checked()?, None);
        wait_in_slices(py, timeout, |slice| {
            result = py.detach(|| state.lock().settle(|request| has_finished(request, slice)));
            Ok(result.is_some())
        })?;
        Ok(result.transpose().or_raise()?.is_some())
    }

    /// Asks a pending transfer to stop. It may touch memory until `wait` reports its end.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        let state = self.state.checked()?;
        py.detach(|| {
            if let State::Pending(request) = &*state.lock() {
                request.cancel();
            }
        });
        Ok(())
    }
}

fn has_finished(request: &Request, timeout: Duration) -> bool {
    if timeout.is_zero() { request.is_finished() } else { request.wait_timeout(timeout) }
}
