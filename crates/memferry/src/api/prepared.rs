//! Batches that the GPU drives: they read their ids when they run, and can be part of a CUDA graph.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::batch::check_id_counts;
use crate::device::Device;
use crate::device::cuda::Fault;
use crate::error::Result;
use crate::protocol::shape::Direction;
use crate::rma::{Action, LiveIds, Options, PreparedCell};
use crate::runtime::Runtime;
use crate::{
    Batch, CudaStream, Done, Endpoint, Error, ErrorKind, GpuIds, Region, RemoteRegion, Request, View,
};

/// Blocks whose ids stay in the application's arrays on a GPU, from which to make a [`PreparedBatch`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GpuBatch {
    /// Block 0 of each part, which says where all other blocks are.
    pub(super) layout: Batch,
    ids: [GpuIds; 2],
    count: Option<GpuIds>,
}

impl GpuBatch {
    /// Like [`Batch::blocks`], but nothing is read from the arrays of ids yet.
    pub fn new<'a, B: Send + 'static>(
        local: impl Into<View<'a, Region<B>>>,
        local_ids: GpuIds,
        remote: impl Into<View<'a, RemoteRegion>>,
        remote_ids: GpuIds,
        block_size: u64,
    ) -> Self {
        let layout = Batch::first_blocks(local.into(), remote.into(), block_size);
        Self { layout, ids: [local_ids, remote_ids], count: None }
    }

    /// Limits each launch to the first `n` ids. Each launch reads `n` from this array, which holds one integer.
    pub fn count(self, count: GpuIds) -> Self {
        Self { count: Some(count), ..self }
    }

    fn live_ids(&self) -> Result<LiveIds> {
        let [(local, gpu), (remote, remote_gpu)] = [self.ids[0].locate()?, self.ids[1].locate()?];
        let (count, count_gpu) = self.count.map(GpuIds::locate).transpose()?.unzip();
        check_id_counts(local.length as usize, remote.length as usize)?;
        if let Some(length) = count.map(|count| count.length).filter(|&length| length != 1) {
            return Err(Error::invalid(format!("the count must be one integer, not {length}")));
        }
        if count_gpu.into_iter().chain([remote_gpu]).any(|other| other.id() != gpu.id()) {
            return Err(Error::invalid("the ids and the count of a prepared batch must be on one GPU"));
        }
        Ok(LiveIds { gpu, ids: [local, remote], count })
    }
}

/// A get, put or copy that runs on the application's own CUDA stream, with no work on the host but the launch. It can be
/// captured in a graph, and each replay reads the ids and their count anew.
///
/// It is *stopped*, for good, when it is closed or dropped, when one of its regions is revoked, and when its connection
/// ends. A launch or replay after that touches nothing, and [`check`](Self::check) says why.
pub struct PreparedBatch {
    runtime: Arc<Runtime>,
    direction: Direction,
    /// The error is why it could not be prepared.
    cell: Result<Arc<PreparedCell>>,
    /// How many launches had failed at the latest `check`.
    failures_seen: Mutex<u32>,
    /// Keeps the batch's remote regions open.
    _layout: Batch,
}

impl PreparedBatch {
    pub(super) fn prepare(
        runtime: &Arc<Runtime>,
        endpoint: Result<Endpoint>,
        direction: Direction,
        batch: &GpuBatch,
    ) -> Request<Done<Self>> {
        let cell = batch.live_ids().map(|ids| Arc::new(PreparedCell::new(ids)));
        let started = endpoint.and_then(|endpoint| {
            let action = Action::Prepare(cell.clone()?);
            endpoint.submit(direction, batch.layout.plan()?, None, action, Options::default())
        });
        let _layout = batch.layout.clone();
        let prepared =
            Self { runtime: runtime.clone(), direction, cell, failures_seen: Mutex::new(0), _layout };
        Request::new(runtime, started, prepared)
    }

    /// Queues the copy on a stream of the ids' context, which may be capturing a graph. It never blocks or allocates.
    /// Two launches of one batch must not run at the same time.
    ///
    /// A launch with a bad id or count moves no byte. That does not fail this call, or the stream: ask
    /// [`check`](Self::check).
    pub fn launch(&self, stream: CudaStream) -> Result<()> {
        let cell = self.cell()?;
        let (Some((copy, _)), None) = (cell.copy.get(), cell.stopped.get()) else {
            return Err(cell.stopped.get().cloned().unwrap_or_else(not_prepared));
        };
        // SAFETY: the caller of `from_raw` keeps the stream. The worker holds the regions until it has stopped the copy,
        // and whoever wrapped the ids keeps those as long.
        unsafe { copy.launch(stream.handle()) }.map_err(Error::cuda)
    }

    /// Fails if a launch or replay has failed since the last call, and says why the latest of those did.
    ///
    /// It copies a few bytes from the GPU and waits for no stream, so it covers the launches that have finished.
    pub fn check(&self) -> Result<()> {
        let cell = self.cell()?;
        let (copy, limits) = cell.copy.get().ok_or_else(not_prepared)?;
        let mut seen = self.failures_seen.lock();
        let (failures, fault) = copy.failures().map_err(Error::cuda)?;
        let Some(fault) = fault.filter(|_| std::mem::replace(&mut *seen, failures) != failures) else {
            return Ok(());
        };
        let message = match fault {
            Fault::Stopped => return Err(cell.stopped.get().cloned().unwrap_or_else(not_prepared)),
            Fault::BadCount => {
                format!("the count is negative or exceeds the number of ids ({})", cell.ids.ids[0].length)
            }
            Fault::BadId { is_source, index } => {
                let side = if is_source { self.direction.source() } else { self.direction.source().other() };
                let (name, limit) = (side.of(&["local", "remote"]), side.of(limits));
                format!(
                    "the {name} block id at index {index} is outside its region, which has {limit} blocks"
                )
            }
        };
        Err(Error::new(
            ErrorKind::OutOfBounds,
            format!("a launch of the prepared batch moved nothing: {message}"),
        ))
    }

    /// Stops the batch. The request finishes when no launch touches its regions or its ids any more, so that those may be
    /// freed. Launches that are still queued copy nothing, and one that is running may be cut short, so synchronise their
    /// stream first if you need their bytes.
    pub fn close(&self) -> Request {
        let operation = self.cell.as_ref().ok().and_then(|cell| cell.operation.get().copied());
        let started = self.runtime.lock().map(|mut engine| engine.close_prepared(operation.unwrap_or(0)));
        Request::new(&self.runtime, started, ())
    }

    fn cell(&self) -> Result<&PreparedCell> {
        self.runtime.generation.check()?;
        self.cell.as_deref().map_err(Clone::clone)
    }
}

fn not_prepared() -> Error {
    Error::invalid("the request that was to prepare this batch has failed")
}

impl Drop for PreparedBatch {
    fn drop(&mut self) {
        if self.runtime.generation.is_current() {
            drop(self.close());
        } else {
            // A child of `fork` cannot call the driver.
            std::mem::forget(self.cell.clone());
        }
    }
}

impl fmt::Debug for PreparedBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stopped = self.cell.as_ref().map_or_else(Some, |cell| cell.stopped.get());
        f.debug_struct("PreparedBatch")
            .field("direction", &self.direction)
            .field("stopped", &stopped)
            .finish()
    }
}
