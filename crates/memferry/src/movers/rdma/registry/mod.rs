//! A worker's registered memory, which all its connections share.
//!
//! | A buffer that is | Uses the registrations of | Which last until |
//! |---|---|---|
//! | A part of a region | That part | The region's revocation |
//! | Within a part of a live region | That part, without remote writes | The region's revocation, or the buffer's request if that ends later |
//! | Otherwise on a GPU | Its allocation | The allocation is freed, or has been idle for long |
//! | Anything else | Itself | Its request finishes |
//!
//! The host thread both makes and undoes registrations, in order, so none is undone before it has been made.

mod exports;
mod gpu_cache;
mod part;
mod range;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use self::exports::{Export, KeptExports};
use self::gpu_cache::GpuCache;
use self::part::Part;
pub(super) use self::range::{Keys, RegisteredRange};
use super::nics::OpenNic;
use crate::cx::Cx;
use crate::events::Wakeup;
use crate::memory::Local;
use crate::nic::Access;
use crate::protocol::frame::{JobError, Rights};
use crate::sys::blocking::HOST_THREAD;

/// Regions may overlap, so the part that holds a buffer need not be the last that starts before it. This many are tried.
const PARTS_TO_TRY: usize = 8;

/// The state that the worker shares with the host thread. Neither lock is held across a call that can block.
#[derive(Default)]
struct Shared {
    gpu_cache: Mutex<GpuCache>,
    exports: Mutex<KeptExports>,
}

/// Distinguishes a buffer from any other that exists, even at the same address.
pub(super) type BufferKey = (u64, usize);

pub(super) fn key_of(buffer: &Arc<Local>) -> BufferKey {
    (buffer.address, Arc::as_ptr(buffer).addr())
}

/// The access that gives a peer these rights.
pub(super) fn access_for(rights: Rights) -> Access {
    Access { local_write: rights.write, remote_read: rights.read, remote_write: rights.write }
}

#[derive(Default)]
pub(super) struct Registry {
    parts: BTreeMap<BufferKey, Part>,
    shared: Arc<Shared>,
}

impl Registry {
    /// Nothing is registered until a transfer needs it.
    pub(super) fn add_region(&mut self, parts: &[Arc<Local>], rights: Rights, is_writable: bool) {
        let access = Access { local_write: is_writable, ..access_for(rights) };
        self.parts.extend(parts.iter().map(|buffer| (key_of(buffer), Part::new(buffer, access))));
    }

    /// Keeps other buffers from using the registrations of a region that is being revoked.
    pub(super) fn begin_revocation(&mut self, parts: &[Arc<Local>]) {
        for buffer in parts {
            self.parts.entry(key_of(buffer)).and_modify(Part::begin_revocation);
        }
    }

    /// Returns the part's ranges, which must be [released](release).
    pub(super) fn remove_part(&mut self, buffer: &Arc<Local>) -> impl Iterator<Item = Arc<RegisteredRange>> {
        self.parts.remove(&key_of(buffer)).into_iter().flat_map(Part::into_ranges)
    }

    /// The range through which NICs get this access to the addresses `used` of a buffer. It must be [released](release)
    /// before the buffer goes back to the application.
    pub(super) fn range_for(
        &mut self,
        buffer: &Arc<Local>,
        used: Range<u64>,
        access: Access,
        cx: &mut Cx,
    ) -> Arc<RegisteredRange> {
        if let Some(part) = self.parts.get_mut(&key_of(buffer)) {
            return part.own_range();
        }
        if !access.remote_write {
            let mut before = self.parts.range_mut(..=(used.start, usize::MAX)).rev().take(PARTS_TO_TRY);
            if let Some(range) = before.find_map(|(_, part)| part.range_for_other(buffer, &used, access)) {
                return range;
            }
            if buffer.is_on_gpu()
                && let Some(range) = self.shared.gpu_cache.lock().range_for(buffer, cx.now())
            {
                cx.events.request(Wakeup::Sweep);
                return range;
            }
        }
        Arc::new(RegisteredRange::new(buffer, used, Access::default(), Export::default()))
    }

    /// The keys of a range on one NIC. `None` while the host thread is registering it.
    ///
    /// # Safety
    ///
    /// The buffer for which `range_for` gave the range must still be held, and be open to this access.
    pub(super) unsafe fn keys(
        &self,
        range: &RegisteredRange,
        nic: &Arc<OpenNic>,
        access: Access,
    ) -> Result<Option<Keys>, JobError> {
        // SAFETY: the caller holds the buffer, and the rest of the range is of the same region or allocation.
        unsafe { range.keys(nic, access, &self.shared) }
    }

    /// Deregisters GPU memory that has been freed or idle, and returns whether any is left.
    pub(super) fn sweep(&mut self, now: Instant) -> bool {
        let mut cache = self.shared.gpu_cache.lock();
        let (stale, is_any_left) = (cache.take_stale(now), !cache.is_empty());
        drop(cache);
        if !stale.is_empty() {
            HOST_THREAD.run(|_| drop(stale));
        }
        is_any_left
    }
}

/// Lets go of ranges. It returns those that nobody else holds, which the host thread must drop.
pub(super) fn release(ranges: impl IntoIterator<Item = Arc<RegisteredRange>>) -> Vec<RegisteredRange> {
    ranges.into_iter().filter_map(Arc::into_inner).filter(RegisteredRange::has_registrations).collect()
}
