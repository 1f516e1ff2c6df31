//! The core workers of a context.
//!
//! In UCP, mapped memory belongs to a context, while in the core a region belongs to one worker. So a context lists its
//! workers, and packing a key registers the memory with each worker that a peer might use it through.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memferry::WorkerBuilder;
use parking_lot::Mutex;

use crate::ffi::status::Result;

/// A packed key covers every reachable worker, and is filled up to this many with workers that may become reachable
/// later. The limit keeps keys short, because Open MPI has little room for one.
const WORKERS_PER_KEY: usize = 8;

/// The core worker under one UCP worker.
pub(crate) struct CoreWorker {
    worker: memferry::Worker,
    is_reachable: AtomicBool,
}

impl CoreWorker {
    #[inline]
    pub(crate) fn get(&self) -> &memferry::Worker {
        &self.worker
    }

    /// Records that peers can reach the worker: its address was given out, or it listens, accepts or calls a listener.
    pub(crate) fn mark_reachable(&self) {
        self.is_reachable.store(true, Relaxed);
    }
}

#[derive(Default)]
struct List {
    in_use: Vec<Arc<CoreWorker>>,
    /// A worker that was started for a key packed before the program created any. The next UCP worker takes it.
    spare: Option<Arc<CoreWorker>>,
}

pub(crate) struct CoreWorkers {
    builder: WorkerBuilder,
    list: Mutex<List>,
}

impl CoreWorkers {
    pub(super) fn new(builder: WorkerBuilder) -> Self {
        Self { builder, list: Mutex::default() }
    }

    pub(super) fn builder(&self) -> &WorkerBuilder {
        &self.builder
    }

    fn spare_or_new(&self, list: &mut List) -> Result<Arc<CoreWorker>> {
        match list.spare.take() {
            Some(spare) => Ok(spare),
            None => {
                Ok(Arc::new(CoreWorker { worker: self.builder.clone().build()?, is_reachable: false.into() }))
            }
        }
    }

    /// Provides the core worker for a new UCP worker.
    pub(crate) fn start(&self) -> Result<Arc<CoreWorker>> {
        let mut list = self.list.lock();
        let worker = self.spare_or_new(&mut list)?;
        list.in_use.push(worker.clone());
        Ok(worker)
    }

    /// Shuts a worker down, and returns once no peer can touch its memory. The caller must pass the only reference that
    /// exists outside the list.
    pub(crate) fn stop(&self, worker: Arc<CoreWorker>) {
        self.list.lock().in_use.retain(|other| !Arc::ptr_eq(other, &worker));
        if let Some(CoreWorker { worker, .. }) = Arc::into_inner(worker) {
            worker.shut_down();
        }
    }

    /// Calls `visit` on each worker that a key packed now must cover, and collects the results.
    ///
    /// The list stays locked meanwhile, so that no reference escapes to outlive a concurrent [`stop`](Self::stop).
    pub(crate) fn map_for_key<T>(&self, visit: impl Fn(&Arc<CoreWorker>) -> Result<T>) -> Result<Vec<T>> {
        let mut list = self.list.lock();
        if list.in_use.is_empty() {
            let spare = self.spare_or_new(&mut list)?;
            return Ok(vec![visit(list.spare.insert(spare))?]);
        }
        let (reachable, others): (Vec<_>, Vec<_>) =
            list.in_use.iter().partition(|worker| worker.is_reachable.load(Relaxed));
        let room = WORKERS_PER_KEY.saturating_sub(reachable.len());
        reachable.into_iter().chain(others.into_iter().take(room)).map(visit).collect()
    }
}
