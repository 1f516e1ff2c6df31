//! Words in a link's shared memory that let a memory owner prove, without a reply, that its peer has stopped accessing
//! that memory.
//!
//! A peer on this host reads and writes our memory directly. Before it begins, it marks itself busy and then reads how
//! many revocations we have posted; it proceeds only once it has handled that many. We count a revocation, and then
//! read its mark. Both pairs of operations are sequentially consistent, so if we find the peer idle, it will see the
//! revocation before it begins anything, even if its process is stopped now.
//!
//! The peer's fence costs more than a short put. So in a long run of short accesses it leaves the fence out, and says so
//! in its mark. We then make up for it with a [heavy fence](membarrier) before we trust that mark.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::memory::Mapped;
use crate::sys::membarrier;

/// The values of `Words::mark`. An older release that does not use the words leaves 0, and so is never taken for idle.
const IDLE: u64 = 1;
const BUSY: u64 = 2;
/// Idle, but the next access may begin with only a light fence.
const IDLE_UNFENCED: u64 = 3;
/// This many short accesses without a revocation save more than the heavy fence of the next revocation costs.
const STREAK: u32 = 4096;
/// A revocation count that the peer can never reach, which blocks all access on a closing connection.
const ALL_REVOKED: u64 = u64::MAX;

/// The words for one side's access to the other's memory. Processors fetch cache lines in pairs, so this has a pair to
/// itself.
#[repr(C, align(128))]
struct Words {
    /// `IDLE`, `BUSY` or `IDLE_UNFENCED`, written by the side that accesses the memory.
    mark: AtomicU64,
    /// The number of revocations posted, written by the side that owns the memory.
    revocations: AtomicU64,
}

pub(crate) struct AccessWords {
    mapping: Arc<Mapped>,
    /// The offsets of the words for our access to the peer's memory, and for its access to ours.
    ours: u64,
    theirs: u64,
    /// Our accesses that have begun and not ended.
    running: u32,
    /// How many revocations the peer had posted when we last turned busy, and how many we have handled.
    revocations_due: u64,
    revocations_handled: u64,
    revocations_posted: u64,
    /// How many revocations we had posted at our last heavy fence.
    revocations_fenced: u64,
    /// Our short accesses since the peer's last revocation, modulo `STREAK`.
    streak: u32,
    /// Our mark is `IDLE_UNFENCED` between short accesses.
    is_unfenced: bool,
}

impl AccessWords {
    /// `halves` are the indices of our words and of the peer's.
    pub(super) fn new(mapping: Arc<Mapped>, offset: u64, halves: [u64; 2]) -> Self {
        let size = size_of::<Words>() as u64;
        let offsets @ [ours, theirs] = halves.map(|half| offset + half * size);
        assert!(offsets.iter().all(|offset| offset % size == 0 && offset + size <= mapping.length()));
        let words = Self {
            mapping,
            ours,
            theirs,
            running: 0,
            revocations_due: 0,
            revocations_handled: 0,
            revocations_posted: 0,
            revocations_fenced: 0,
            streak: 0,
            is_unfenced: false,
        };
        words.at(ours).mark.store(IDLE, Release);
        words
    }

    #[inline(always)]
    fn at(&self, offset: u64) -> &Words {
        // SAFETY: `new` checked that the words are aligned and within the mapping, and any bytes are valid atomics.
        unsafe { &*((self.mapping.address() + offset) as *const Words) }
    }

    /// Announces an access to the peer's memory. The access may start only once `may_access` is true, and `end` must
    /// follow.
    pub(crate) fn begin(&mut self) {
        if self.running == 0 {
            self.is_unfenced = false;
            self.at(self.ours).mark.store(BUSY, SeqCst);
            self.revocations_due = self.at(self.ours).revocations.load(SeqCst);
        }
        self.running += 1;
    }

    /// False while a revocation that the peer may already rely on has yet to be handled here.
    pub(crate) fn may_access(&self) -> bool {
        self.revocations_handled >= self.revocations_due
    }

    /// Ends an access, and waits until other processors can see what it wrote.
    pub(crate) fn end(&mut self) {
        self.running -= 1;
        fence(SeqCst);
        if self.running == 0 {
            self.at(self.ours).mark.store(IDLE, Release);
        }
    }

    /// Makes a short access, unless a revocation has yet to be handled. Other processors see its writes after those of
    /// earlier accesses, but perhaps only after this has returned.
    #[inline(always)]
    pub(crate) fn access_briefly<T>(&mut self, access: impl FnOnce() -> T) -> Option<T> {
        let is_unfenced = self.is_unfenced;
        let may_access = if is_unfenced {
            fence(Release);
            self.at(self.ours).mark.store(BUSY, Relaxed);
            membarrier::light();
            self.revocations_handled >= self.at(self.ours).revocations.load(Acquire)
        } else {
            self.begin();
            self.may_access()
        };
        let result = if may_access { Some(access()) } else { None };
        if is_unfenced {
            self.at(self.ours).mark.store(IDLE_UNFENCED, Release);
        } else {
            self.end_fenced_short_access();
        }
        result
    }

    fn end_fenced_short_access(&mut self) {
        self.running -= 1;
        self.streak = (self.streak + 1) % STREAK;
        if self.running == 0 {
            self.is_unfenced = self.streak == 0 && membarrier::is_registered();
            self.at(self.ours).mark.store(if self.is_unfenced { IDLE_UNFENCED } else { IDLE }, Release);
        }
    }

    /// Call after handling each of the peer's `Revoke` frames, once the accesses that it forbids have stopped.
    pub(crate) fn count_handled_revocation(&mut self) {
        self.revocations_handled += 1;
        self.streak = 0;
        if std::mem::take(&mut self.is_unfenced) {
            self.at(self.ours).mark.store(IDLE, Release);
        }
    }

    /// Call for each `Revoke` frame that we post.
    pub(crate) fn count_posted_revocation(&mut self) {
        self.revocations_posted = self.revocations_posted.saturating_add(1);
        self.at(self.theirs).revocations.store(self.revocations_posted, SeqCst);
    }

    /// Keeps the peer from ever beginning another access.
    pub(super) fn revoke_all(&mut self) {
        self.revocations_posted = ALL_REVOKED;
        self.count_posted_revocation();
    }

    /// If true, the peer will never touch what we have revoked so far.
    pub(crate) fn is_peer_idle(&mut self) -> bool {
        match self.at(self.theirs).mark.load(SeqCst) {
            IDLE_UNFENCED if self.revocations_fenced < self.revocations_posted => {
                if !membarrier::heavy_on_host() {
                    return false;
                }
                self.revocations_fenced = self.revocations_posted;
                self.is_peer_idle()
            }
            mark => mark == IDLE || mark == IDLE_UNFENCED,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::fixture::zeroed_page;

    fn memory() -> Arc<Mapped> {
        zeroed_page()
    }

    fn owner_and_peer() -> [AccessWords; 2] {
        let memory = memory();
        [[0, 1], [1, 0]].map(|halves| AccessWords::new(memory.clone(), 0, halves))
    }

    #[test]
    fn a_peer_that_was_found_idle_handles_the_revocation_before_it_begins() {
        let [mut owner, mut peer] = owner_and_peer();
        owner.count_posted_revocation();
        assert!(owner.is_peer_idle());
        peer.begin();
        assert!(!peer.may_access());
        peer.count_handled_revocation();
        assert!(peer.may_access());
    }

    #[test]
    fn a_peer_is_busy_until_its_last_access_has_ended() {
        let [mut owner, mut peer] = owner_and_peer();
        peer.begin();
        owner.count_posted_revocation();
        peer.begin();
        peer.end();
        assert!(peer.may_access() && !owner.is_peer_idle());
        peer.end();
        assert!(owner.is_peer_idle());
    }

    #[test]
    fn a_peer_that_leaves_out_its_fence_costs_the_owner_a_heavy_one() {
        if !membarrier::heavy_on_host() {
            return eprintln!("skipped: the kernel refuses membarrier");
        }
        let [mut owner, mut peer] = owner_and_peer();
        while !peer.is_unfenced {
            peer.access_briefly(|| ()).unwrap();
        }
        assert_eq!(peer.access_briefly(|| owner.is_peer_idle()), Some(false));
        owner.count_posted_revocation();
        assert!(owner.is_peer_idle() && owner.revocations_fenced == 1);
        assert!(peer.access_briefly(|| ()).is_none());
        peer.count_handled_revocation();
        owner.count_posted_revocation();
        assert!(owner.is_peer_idle() && owner.revocations_fenced == 1, "a revocation brings the fence back");
    }

    #[test]
    fn nothing_begins_after_a_close() {
        let [mut owner, mut peer] = owner_and_peer();
        owner.revoke_all();
        owner.count_posted_revocation();
        peer.count_handled_revocation();
        peer.begin();
        assert!(!peer.may_access());
    }

    #[test]
    fn a_peer_that_ignores_the_words_is_never_idle() {
        assert!(!AccessWords::new(memory(), 0, [0, 1]).is_peer_idle());
    }
}
