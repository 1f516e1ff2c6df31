//! Registering our buffers with network cards.
//!
//! A registration lasts no longer than the region, offer or job that holds its memory, so none outlives a free.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use memferry_cuda::Context;
use memferry_verbs::{Access, Domain, Registration};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::mm::{MsyncFlags, msync};

use super::Local;
use crate::error::Result;
use crate::protocol::frame::Setback;
use crate::sys::memfd::{self, Mapping};
use crate::topology::rdma::has_peer_memory;
use crate::{Error, ErrorKind};

/// Some addresses of a buffer.
///
/// # Safety
///
/// The buffer must be held, and be open to that access, until the registration is dropped.
pub(crate) unsafe fn pin(
    domain: &Arc<Domain>,
    buffer: &Local,
    range: Range<u64>,
    access: Access,
) -> Result<Registration, Setback> {
    let page = rustix::param::page_size() as u64;
    let pages = range.start / page * page..range.end.next_multiple_of(page);
    let Some(context) = buffer.context() else {
        // SAFETY: the caller vouches for the range, and the second call only asks whether it is mapped.
        return unsafe {
            domain.register(&range, access).map_err(|error| {
                match msync(pages.start as _, (pages.end - pages.start) as usize, MsyncFlags::ASYNC) {
                    Err(Errno::NOMEM) => {
                        Setback::Failed(Error::new(ErrorKind::BadPointer, "part of the buffer is unmapped"))
                    }
                    _ => Setback::Refused(Some(error.to_string())),
                }
            })
        };
    };
    let by_dma_buf = || -> Result<_, Box<dyn std::error::Error>> {
        let descriptor = context.dma_buf(&pages)?;
        // SAFETY: the caller vouches for the range.
        Ok(unsafe {
            domain.register_dma_buf(&range, (descriptor.as_fd(), range.start - pages.start), access)?
        })
    };
    let registered = prepare(context, buffer).map_err(|error| error.to_string()).and_then(|()| {
        by_dma_buf().or_else(|first| match has_peer_memory() {
            true => {
                // SAFETY: the caller vouches for the range.
                unsafe { domain.register(&range, access) }.map_err(|second| format!("{first}, and {second}"))
            }
            false => Err(format!("{first}, and the peer-memory module is not loaded")),
        })
    });
    registered.map_err(|cause| Setback::Refused(Some(cause)))
}

/// A GPU that cannot order a card's writes is not given any.
fn prepare(context: &Context, buffer: &Local) -> memferry_cuda::Result<()> {
    if buffer.is_plain() {
        context.keep_copies_synchronous(buffer.address)?;
    }
    context.flush_remote_writes()
}

/// The registrations of one connection that outlast a job: those of regions, and of offers.
#[derive(Default)]
pub(crate) struct Pins(FxHashMap<usize, Vec<Pin>>);

struct Pin {
    rail: usize,
    access: Access,
    /// A refusal is kept too, since finding it out can take as long as pinning gigabytes.
    registration: Result<Arc<Registration>, Option<String>>,
    /// So that no other buffer takes its place in the map.
    _buffer: Arc<Local>,
}

impl Pins {
    /// All of a buffer. A key for the peer has no more rights than are asked for.
    ///
    /// # Safety
    ///
    /// As for `pin`, until `unpin` has been called or this is dropped.
    pub(crate) unsafe fn pin(
        &mut self,
        (rail, domain): (usize, &Arc<Domain>),
        buffer: &Arc<Local>,
        access: Access,
    ) -> Result<Arc<Registration>, Setback> {
        let pins = self.0.entry(Arc::as_ptr(buffer).addr()).or_default();
        let is_local = !access.remote_read && !access.remote_write;
        let serves = |pin: &&Pin| {
            let is_enough =
                is_local && (pin.access.local_write || !access.local_write) && pin.registration.is_ok();
            pin.rail == rail && (pin.access == access || is_enough)
        };
        if let Some(pin) = pins.iter().find(serves) {
            return pin.registration.clone().map_err(Setback::Refused);
        }
        // SAFETY: the caller vouches for the buffer.
        let registration =
            match unsafe { pin(domain, buffer, buffer.address..buffer.address + buffer.length, access) } {
                Ok(registration) => Ok(Arc::new(registration)),
                Err(Setback::Refused(cause)) => Err(cause),
                Err(failure) => return Err(failure),
            };
        pins.push(Pin { rail, access, registration: registration.clone(), _buffer: buffer.clone() });
        registration.map_err(Setback::Refused)
    }

    pub(crate) fn unpin(&mut self, buffer: &Arc<Local>) {
        self.0.remove(&Arc::as_ptr(buffer).addr());
    }
}

/// Registered memory of our own, which no peer can name. Being shared, it is not copied on write after a `fork`.
pub(crate) struct Scratch {
    registration: Registration,
    mapping: Mapping,
}

impl Scratch {
    pub(crate) fn new(domain: &Arc<Domain>, size: u64) -> Result<Self> {
        let mapping = Mapping::new(&memfd::create("memferry-rdma", size)?, 0, size)?;
        let access = Access { local_write: true, ..Access::default() };
        // SAFETY: the mapping is dropped after the registration.
        let registration = unsafe { domain.register(&(mapping.address()..mapping.address() + size), access) }
            .map_err(Error::verbs)?;
        Ok(Self { registration, mapping })
    }

    pub(crate) fn address(&self) -> u64 {
        self.mapping.address()
    }

    pub(crate) fn key(&self) -> u32 {
        self.registration.local_key()
    }
}
