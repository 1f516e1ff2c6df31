//! Creating a worker, giving out its address, and destroying it. None of these needs the worker's lock.

use std::sync::Arc;

use super::{close, connection};
use crate::abi::*;
use crate::context::Context;
use crate::ffi::args::Handle;
use crate::ffi::blob;
use crate::ffi::status::Result;
use crate::state::worker::Worker;

pub(crate) fn create(context: Arc<Context>, params: &Fields<ucp_worker_params_t>) -> Result<Handle<Worker>> {
    let worker = Worker::create(context, params)?;
    worker.core().enable_long_connects();
    worker.active.subscribe(worker.core());
    Ok(worker)
}

/// Packs the worker's address for the program, and returns the blob and its length.
pub(crate) fn pack_address(worker: &Worker) -> Result<(Pointer, usize)> {
    blob::ADDRESS.pack(&worker.core().address())
}

pub(crate) fn destroy(worker: Worker) {
    close::await_lingering_sends(&worker);
    worker.eps.connections().iter().for_each(connection::log_traffic);
    worker.destroy();
}
