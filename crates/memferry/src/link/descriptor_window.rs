//! Flow control for the descriptors that pass over the socket beside a ring.
//!
//! Linux lets all of a user's processes have only `RLIMIT_NOFILE` descriptors in flight between them. Without a limit for
//! each link, a few stopped peers would hold them all. Each side counts what it has sent and taken in the link's memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::memory::Mapped;

/// The most descriptors in flight each way. A connection keeps this many open itself, so a process cannot have enough
/// connections to reach the kernel's limit.
pub(crate) const DESCRIPTORS_IN_FLIGHT: u64 = 2;

/// The counts for one direction.
#[repr(C, align(128))]
struct Counts {
    sent: AtomicU64,
    taken: AtomicU64,
}

pub(super) struct DescriptorWindow {
    mapping: Arc<Mapped>,
    /// The offsets of the counts for what we send, and for what the peer sends.
    outgoing: u64,
    incoming: u64,
}

impl DescriptorWindow {
    /// `halves` are the indices of the outgoing counts and of the incoming ones.
    pub(super) fn new(mapping: Arc<Mapped>, offset: u64, halves: [u64; 2]) -> Self {
        let size = size_of::<Counts>() as u64;
        let offsets @ [outgoing, incoming] = halves.map(|half| offset + half * size);
        assert!(offsets.iter().all(|offset| offset % size == 0 && offset + size <= mapping.length()));
        Self { mapping, outgoing, incoming }
    }

    fn at(&self, offset: u64) -> &Counts {
        // SAFETY: `new` checked that the counts are aligned and within the mapping, and any bytes are valid atomics.
        unsafe { &*((self.mapping.address() + offset) as *const Counts) }
    }

    /// Counts a descriptor that is about to be sent, unless the window is full.
    pub(super) fn try_reserve(&self) -> bool {
        let counts = self.at(self.outgoing);
        let has_room =
            counts.sent.load(SeqCst).wrapping_sub(counts.taken.load(SeqCst)) < DESCRIPTORS_IN_FLIGHT;
        if has_room {
            counts.sent.fetch_add(1, SeqCst);
        }
        has_room
    }

    /// The descriptor that was reserved could not be sent.
    pub(super) fn unreserve(&self) {
        self.at(self.outgoing).sent.fetch_sub(1, SeqCst);
    }

    /// Counts a descriptor that we have read. Returns true if the window was full, so that the sender must be woken.
    pub(super) fn count_taken(&self) -> bool {
        let counts = self.at(self.incoming);
        let taken_before = counts.taken.fetch_add(1, SeqCst);
        counts.sent.load(SeqCst).wrapping_sub(taken_before) >= DESCRIPTORS_IN_FLIGHT
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::fixture::zeroed_page;

    #[test]
    fn a_sender_waits_at_a_full_window_and_is_woken_only_then() {
        let memory = zeroed_page();
        let [sender, receiver] =
            [[0, 1], [1, 0]].map(|halves| DescriptorWindow::new(memory.clone(), 0, halves));
        assert!(sender.try_reserve() && !receiver.count_taken());
        assert_eq!((0..10).filter(|_| sender.try_reserve()).count() as u64, DESCRIPTORS_IN_FLIGHT);
        assert!(receiver.try_reserve(), "each direction has its own window");
        assert!(receiver.count_taken() && sender.try_reserve() && !sender.try_reserve());
    }
}
