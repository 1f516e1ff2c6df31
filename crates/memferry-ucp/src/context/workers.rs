//! The core workers of a context.
//!
//! In UCP, mapped memory belongs to a context, while in the core a region belongs to one worker. So once a key has been
//! packed, its memory is registered under that key with every worker, also with those that are created later.

use std::sync::Arc;

use memferry::WorkerBuilder;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::ffi::status::Result;

/// The core worker under one UCP worker.
pub(crate) struct CoreWorker(memferry::Worker);

impl CoreWorker {
    #[inline]
    pub(crate) fn get(&self) -> &memferry::Worker {
        &self.0
    }
}

/// Memory that peers may reach through any worker of the context.
pub(crate) trait Exposed: Send + Sync {
    /// Registers the memory with a worker unless it is already, and returns the core's key.
    fn register(&self, worker: &Arc<CoreWorker>) -> Result<Vec<u8>>;
}

#[derive(Default)]
struct List {
    in_use: Vec<Arc<CoreWorker>>,
    /// A worker that was started for a key packed before the program created any. The next UCP worker takes it.
    spare: Option<Arc<CoreWorker>>,
    /// By the serial numbers of their memory handles.
    exposed: FxHashMap<u64, Arc<dyn Exposed>>,
}

pub(crate) struct CoreWorkers {
    builder: WorkerBuilder,
    /// It stays locked while memory is registered, so that no reference to a worker outlives a concurrent `stop`.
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
        if let Some(spare) = list.spare.take() {
            return Ok(spare);
        }
        let worker = Arc::new(CoreWorker(self.builder.clone().build()?));
        for memory in list.exposed.values() {
            // The program may have freed memory without unmapping it. The cause is logged, and only that key is lost.
            let _ = memory.register(&worker);
        }
        Ok(worker)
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
        if let Some(CoreWorker(worker)) = Arc::into_inner(worker) {
            worker.shut_down();
        }
    }

    /// Registers memory with every worker, until [`withdraw`](Self::withdraw), and returns the core's key.
    pub(crate) fn expose(&self, serial: u64, memory: Arc<dyn Exposed>) -> Result<Vec<u8>> {
        let mut list = self.list.lock();
        if list.in_use.is_empty() {
            list.spare = Some(self.spare_or_new(&mut list)?);
        }
        let mut key = Vec::new();
        for worker in list.in_use.iter().chain(&list.spare) {
            key = memory.register(worker)?;
        }
        list.exposed.insert(serial, memory);
        Ok(key)
    }

    /// Stops registering the memory with workers that are created from now on.
    pub(crate) fn withdraw(&self, serial: u64) {
        self.list.lock().exposed.remove(&serial);
    }
}
