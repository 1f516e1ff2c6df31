//! Some addresses of this process, and their registrations with each NIC.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mm::{MsyncFlags, msync};

use super::exports::Export;
use super::{Shared, release};
use crate::device::{Device, Gpu};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Local;
use crate::movers::rdma::nics::OpenNic;
use crate::nic::{Access, Domain, Registration};
use crate::protocol::frame::JobError;
use crate::sys::blocking::{HOST_THREAD, MayBlock};
use crate::topology::rdma::has_peer_memory;

/// A refusal is remembered this long, since finding it out can take as long as pinning gigabytes.
const REFUSAL_LASTS: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(in crate::movers::rdma) struct Keys {
    pub(in crate::movers::rdma) local: u32,
    pub(in crate::movers::rdma) remote: u32,
}

enum Outcome {
    /// With the access that it got.
    Registered(Registration, Access),
    Refused(JobError, Instant),
}

/// A registration that the host thread has been asked for.
struct Attempt {
    nic: usize,
    /// The access that the transfer needs.
    needed: Access,
    /// The access that is tried first. It may be wider, so that later transfers need no registration of their own.
    preferred: Access,
    outcome: Arc<OnceLock<Outcome>>,
}

/// Whether a registration serves a need. A key for a peer has exactly the peer's rights.
fn serves(has: Access, needed: Access) -> bool {
    let remote = |access: Access| (access.remote_read, access.remote_write);
    (has.local_write || !needed.local_write) && (!needed.is_remote() || remote(has) == remote(needed))
}

impl Attempt {
    /// Whether a transfer with this need should take this attempt's outcome, instead of making another attempt.
    fn answers(&self, needed: Access) -> bool {
        match self.outcome.get() {
            None => serves(self.preferred, needed),
            Some(Outcome::Registered(_, access)) => serves(*access, needed),
            Some(Outcome::Refused(..)) => self.needed == needed,
        }
    }

    fn has_expired(&self) -> bool {
        matches!(self.outcome.get(), Some(Outcome::Refused(_, when)) if when.elapsed() > REFUSAL_LASTS)
    }
}

#[derive(Clone)]
struct Memory {
    /// A buffer in the range, which tells its kind of memory.
    sample: Arc<Local>,
    range: Range<u64>,
    export: Export,
}

/// A range of addresses, and its registrations. Dropping it deregisters the memory, which the host thread should do.
pub(in crate::movers::rdma) struct RegisteredRange {
    memory: Memory,
    /// The access that its users are likely to need.
    usual: Access,
    attempts: Mutex<Vec<Attempt>>,
}

impl RegisteredRange {
    pub(super) fn new(sample: &Arc<Local>, range: Range<u64>, usual: Access, export: Export) -> Self {
        Self { memory: Memory { sample: sample.clone(), range, export }, usual, attempts: Mutex::default() }
    }

    pub(super) fn has_registrations(&self) -> bool {
        !self.attempts.lock().is_empty()
    }

    /// # Safety
    ///
    /// The range must be allocated, and no key may be used once it is not.
    pub(super) unsafe fn keys(
        &self,
        nic: &Arc<OpenNic>,
        needed: Access,
        shared: &Arc<Shared>,
    ) -> Result<Option<Keys>, JobError> {
        let mut attempts = self.attempts.lock();
        attempts.retain(|attempt| !attempt.has_expired());
        if let Some(attempt) = attempts.iter().find(|it| it.nic == nic.index && it.answers(needed)) {
            return match attempt.outcome.get() {
                Some(Outcome::Registered(registration, access)) if serves(*access, needed) => {
                    Ok(Some(Keys { local: registration.local_key, remote: registration.remote_key }))
                }
                Some(Outcome::Refused(error, _)) => Err(error.clone()),
                _ => Ok(None),
            };
        }
        let local_write = needed.local_write || self.usual.local_write;
        let preferred = Access { local_write, ..if needed.is_remote() { needed } else { self.usual } };
        let outcome = Arc::<OnceLock<_>>::default();
        attempts.push(Attempt { nic: nic.index, needed, preferred, outcome: outcome.clone() });
        drop(attempts);
        let (memory, domain, shared) = (self.memory.clone(), nic.nic.domain(), shared.clone());
        HOST_THREAD.run(move |may_block| {
            // SAFETY: the caller vouches for the range.
            let registered = unsafe { memory.register(&*domain, [preferred, needed], &shared, may_block) };
            outcome
                .get_or_init(|| registered.unwrap_or_else(|error| Outcome::Refused(error, Instant::now())));
        });
        Ok(None)
    }
}

impl Memory {
    fn pages(&self) -> Range<u64> {
        let page = rustix::param::page_size() as u64;
        self.range.start / page * page..self.range.end.next_multiple_of(page)
    }

    /// # Safety
    ///
    /// As for `Domain::register`, here and in the functions below.
    unsafe fn register(
        &self,
        domain: &dyn Domain,
        [preferred, needed]: [Access; 2],
        shared: &Shared,
        may_block: &MayBlock,
    ) -> Result<Outcome, JobError> {
        let attempt = |access| {
            // SAFETY: the caller vouches for the range.
            let registration = unsafe {
                match self.sample.gpu() {
                    Some(gpu) => self.register_on_gpu(domain, gpu, access, shared, may_block),
                    None => self.register_on_host(domain, access, may_block),
                }
            };
            registration.map(|registration| Outcome::Registered(registration, access))
        };
        // A raw buffer counts as writable though its pages may not be, and some GPUs cannot order a NIC's writes.
        let may_do_with_less = preferred.local_write && !needed.local_write;
        let attempt_both = || {
            attempt(preferred).or_else(|error| if may_do_with_less { attempt(needed) } else { Err(error) })
        };
        attempt_both().or_else(|error| {
            // A GPU's BAR1 may be full, so drop the idle registrations and try again.
            let idle = if self.sample.is_on_gpu() { shared.gpu_cache.lock().take_idle() } else { Vec::new() };
            let has_made_room = !release(idle).is_empty();
            if has_made_room { attempt_both() } else { Err(error) }
        })
    }

    unsafe fn register_on_host(
        &self,
        domain: &dyn Domain,
        access: Access,
        may_block: &MayBlock,
    ) -> Result<Registration, JobError> {
        // SAFETY: the caller vouches for the range.
        unsafe { domain.register(&self.range, None, access, may_block) }.map_err(|error| {
            let pages = self.pages();
            // SAFETY: an asynchronous `msync` changes nothing, and only tells whether the pages are mapped.
            match unsafe { msync(pages.start as _, (pages.end - pages.start) as usize, MsyncFlags::ASYNC) } {
                Err(Errno::NOMEM) => {
                    JobError::Failed(Error::new(ErrorKind::BadPointer, "part of the buffer is unmapped"))
                }
                _ => JobError::refused(error),
            }
        })
    }

    /// Tries a dma-buf, and then the peer-memory module.
    unsafe fn register_on_gpu(
        &self,
        domain: &dyn Domain,
        gpu: Gpu,
        access: Access,
        shared: &Shared,
        may_block: &MayBlock,
    ) -> Result<Registration, JobError> {
        gpu.prepare_for_nic(&self.sample.allocations()[0], access.local_write, may_block)
            .map_err(JobError::refused)?;
        let by_dma_buf = || -> Result<Registration> {
            let pages = self.pages();
            let descriptor = match self.export.descriptor() {
                Some(descriptor) => descriptor,
                None => Arc::new(gpu.dma_buf(&pages, may_block)?),
            };
            let dma_buf = (descriptor.as_fd(), self.range.start - pages.start);
            // SAFETY: the caller vouches for the range.
            let registration = unsafe { domain.register(&self.range, Some(dma_buf), access, may_block) }?;
            let _closed_after_the_unlock = shared.exports.lock().keep(&self.export, descriptor);
            Ok(registration)
        };
        by_dma_buf().or_else(|first| {
            if !has_peer_memory() {
                return Err(JobError::refused(format_args!(
                    "{first}, and the peer-memory module is not loaded"
                )));
            }
            // SAFETY: the caller vouches for the range.
            let by_peer_memory = unsafe { domain.register(&self.range, None, access, may_block) };
            by_peer_memory.map_err(|second| JobError::refused(format_args!("{first}, and {second}")))
        })
    }
}
