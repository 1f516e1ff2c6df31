//! Naming connections, and keeping state for each.

use std::ops::{Index, IndexMut};
use std::sync::atomic::{AtomicU64, Ordering};

/// A connection's index. It is reused, but only after every request, transfer and job on it has finished.
pub(crate) type PeerIndex = usize;

/// A connection's id, which is unique in the process and never reused. The low bits are its index, and the others a
/// serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeerId(pub(crate) u64);

impl PeerId {
    pub(crate) const NOBODY: Self = Self(0);
    /// A connection takes at least two descriptors, so Linux runs out long before these bits do.
    const INDEX_BITS: u32 = 24;

    pub(crate) fn new(peer: PeerIndex) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        Self(SERIALS.fetch_add(1, Ordering::Relaxed) << Self::INDEX_BITS | peer as u64)
    }

    /// The number by which messages and logs name the endpoint.
    pub(crate) fn serial(self) -> u64 {
        self.0 >> Self::INDEX_BITS
    }

    #[inline]
    pub(crate) fn index(self) -> PeerIndex {
        self.0 as usize % (1 << Self::INDEX_BITS)
    }
}

/// One of the byte streams from a peer. The public API has only number 0, and libucp one for each of its endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ByteStreamId {
    pub(crate) sender: PeerId,
    pub(crate) number: u32,
}

/// One module's state for each connection. An entry starts as the default when it is first changed.
#[derive(Default)]
pub(crate) struct PeerTable<T> {
    entries: Vec<T>,
    /// What reading an entry that was never changed gives.
    untouched: T,
}

impl<T: Default> PeerTable<T> {
    /// For the path of a small message, which cannot afford to grow the table.
    #[inline]
    pub(crate) fn get_mut(&mut self, peer: PeerIndex) -> Option<&mut T> {
        self.entries.get_mut(peer)
    }

    /// Resets an entry, so that its index can be reused.
    pub(crate) fn remove(&mut self, peer: PeerIndex) -> T {
        self.entries.get_mut(peer).map(std::mem::take).unwrap_or_default()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (PeerIndex, &mut T)> {
        self.entries.iter_mut().enumerate()
    }

    #[cold]
    fn grow_to(&mut self, peer: PeerIndex) {
        self.entries.resize_with(peer + 1, T::default);
    }
}

impl<T> Index<PeerIndex> for PeerTable<T> {
    type Output = T;

    #[inline]
    fn index(&self, peer: PeerIndex) -> &T {
        self.entries.get(peer).unwrap_or(&self.untouched)
    }
}

impl<T: Default> IndexMut<PeerIndex> for PeerTable<T> {
    #[inline]
    fn index_mut(&mut self, peer: PeerIndex) -> &mut T {
        if peer >= self.entries.len() {
            self.grow_to(peer);
        }
        &mut self.entries[peer]
    }
}
