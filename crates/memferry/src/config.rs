//! A worker's settings.

use crate::error::Result;
use crate::memory::imports;
use crate::{Error, Worker, sys};

/// Settings for a new [`Worker`]. Start from [`Worker::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    pub(crate) gpu_share: u8,
    pub(crate) gpu_staging: u64,
    pub(crate) process_vm: bool,
    allow_ptrace: bool,
    idle_imports: Option<(usize, u64)>,
}

impl WorkerBuilder {
    pub(crate) fn new() -> Self {
        Self {
            gpu_share: 100,
            gpu_staging: 512 << 20,
            process_vm: true,
            allow_ptrace: false,
            idle_imports: None,
        }
    }

    /// The most of a GPU's multiprocessors that this worker's copy kernel takes, from 1 to 100 percent.
    /// The default is 100. A single contiguous copy is made by the driver and is not capped.
    pub fn gpu_share(mut self, percent: u8) -> Self {
        self.gpu_share = percent;
        self
    }

    /// The most GPU memory, for each CUDA context, in which this worker stages what it sends when neither buffer
    /// can be exported. It is allocated as needed and freed after a second unused. The default is 512 MiB. Under
    /// 64 KiB, such transfers go through the host.
    pub fn gpu_staging(mut self, bytes: u64) -> Self {
        self.gpu_staging = bytes;
        self
    }

    /// Whether this worker may call `process_vm_readv` and `process_vm_writev`. It does by default, and
    /// falls back where they fail. Turn it off in a sandbox that kills a process for trying.
    pub fn process_vm(mut self, enabled: bool) -> Self {
        self.process_vm = enabled;
        self
    }

    /// Lets every process of the same user trace this one, and so read all its memory, for the rest of its
    /// life. Where Yama restricts tracing, as on Ubuntu, that turns two copies of heap memory into one.
    /// Off by default.
    pub fn allow_ptrace(mut self, allowed: bool) -> Self {
        self.allow_ptrace = allowed;
        self
    }

    /// How many idle mappings of peers' GPU memory stay open, and how many bytes they may cover. The
    /// defaults are 4096 and 16 GiB. All workers of a process share one cache, so this sets it for all.
    ///
    /// With 0, a mapping is closed before its owner's request finishes. CUDA calls it undefined to free memory that
    /// another process has mapped, and set so in every process, that never happens. No stream can then
    /// [wait for](crate::CudaStream::wait_for) a request.
    pub fn idle_gpu_mappings(mut self, count: usize, bytes: u64) -> Self {
        self.idle_imports = Some((count, bytes));
        self
    }

    /// Starts the worker.
    pub fn build(self) -> Result<Worker> {
        if !(1..=100).contains(&self.gpu_share) {
            return Err(Error::invalid(format!(
                "gpu_share is {}, but must be from 1 to 100 percent",
                self.gpu_share
            )));
        }
        if self.allow_ptrace {
            sys::process::allow_tracing()?;
        }
        if let Some((count, bytes)) = self.idle_imports {
            imports::limit_idle(count, bytes);
        }
        Worker::start(self)
    }
}
