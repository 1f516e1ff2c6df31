//! The order that an endpoint keeps between puts, gets and atomics when the program gives no fence.
//!
//! UCP promises no such order, but UCX's transports keep one, and its clients rely on it:
//!
//! | Earlier | Later | Who relies on it |
//! |---|---|---|
//! | Put | Atomic | Open MPI unlocks an accumulate with an atomic. UCC's alltoallv signals with one |
//! | Get or atomic | Atomic | Open MPI unlocks a get-accumulate, fetch-and-op or compare-and-swap likewise |
//! | Get | Put of the same bytes | Open MPI's get-accumulate with `MPI_REPLACE` |
//!
//! So an atomic is ordered against every other operation, and a put against a get wherever the two may overlap. The core
//! orders nothing without a fence, and this module says when to insert one. A stream of puts, or of gets, never needs one.

use std::cell::Cell;

/// Addresses in the peer's memory, from `start` up to but excluding `end`.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    start: u64,
    end: u64,
}

impl Extent {
    /// Overlaps nothing, and leaves any extent that it is merged with unchanged.
    pub(crate) const EMPTY: Self = Self { start: u64::MAX, end: 0 };

    #[inline]
    pub(crate) fn new(start: u64, length: usize) -> Self {
        Self { start, end: start.saturating_add(length as u64) }
    }

    /// The smallest extent that covers both.
    #[inline]
    pub(crate) fn merge(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    #[inline]
    fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    #[inline]
    fn is_empty(self) -> bool {
        self.start >= self.end
    }
}

impl Default for Extent {
    fn default() -> Self {
        Self::EMPTY
    }
}

/// What a one-sided operation does to the peer's memory.
#[derive(Clone, Copy)]
pub(crate) enum RemoteAccess {
    Get(Extent),
    Put(Extent),
    /// An atomic through the remote key with this serial number.
    Atomic(u64),
}

/// A summary of the operations that an endpoint has issued since its last fence.
///
/// One extent covers all the gets and one all the puts. That keeps the cost of an operation constant, at the price of a
/// needless fence when a get falls in a gap between pending puts, or the reverse.
#[derive(Clone, Copy, Default)]
struct Unfenced {
    gets: Extent,
    puts: Extent,
    /// The key of the atomics, if there were any.
    atomic_key: Option<u64>,
}

impl Unfenced {
    #[inline]
    fn must_precede(&self, access: RemoteAccess) -> bool {
        match access {
            RemoteAccess::Get(extent) => self.atomic_key.is_some() || self.puts.overlaps(extent),
            RemoteAccess::Put(extent) => self.atomic_key.is_some() || self.gets.overlaps(extent),
            // Atomics through one key take one path, which runs them in order. So they stay pipelined.
            RemoteAccess::Atomic(key) => {
                !self.gets.is_empty()
                    || !self.puts.is_empty()
                    || self.atomic_key.is_some_and(|other| other != key)
            }
        }
    }

    #[inline]
    fn add(&mut self, access: RemoteAccess) {
        match access {
            RemoteAccess::Get(extent) => self.gets = self.gets.merge(extent),
            RemoteAccess::Put(extent) => self.puts = self.puts.merge(extent),
            RemoteAccess::Atomic(key) => self.atomic_key = Some(key),
        }
    }
}

/// What an operation must do to keep its place behind earlier ones.
#[derive(Clone, Copy, Default)]
pub(crate) struct Constraints {
    /// A fence must be issued before the operation.
    pub(crate) needs_fence: bool,
    /// The operation must complete from a progress call, even if the core finishes it at once. An earlier atomic's reply
    /// and an earlier get's unpacked bytes reach the program only there, and must not come after this result.
    pub(crate) completes_in_progress: bool,
}

/// One endpoint's record of the one-sided operations that later ones may have to wait for.
#[derive(Default)]
pub(crate) struct TransferOrder {
    unfenced: Cell<Unfenced>,
    /// An atomic was issued since the endpoint was last idle, before or after a fence.
    has_atomics: Cell<bool>,
}

impl TransferOrder {
    /// Records an operation that is about to be issued. `is_idle` says that every earlier one has completed.
    #[inline(always)]
    pub(crate) fn admit(&self, access: RemoteAccess, is_idle: bool) -> Constraints {
        let earlier = if is_idle { Unfenced::default() } else { self.unfenced.get() };
        let follows_atomics = !is_idle && self.has_atomics.get();
        let needs_fence = earlier.must_precede(access);

        let mut unfenced = if needs_fence { Unfenced::default() } else { earlier };
        unfenced.add(access);
        self.unfenced.set(unfenced);
        self.has_atomics.set(follows_atomics || matches!(access, RemoteAccess::Atomic(_)));

        let completes_in_progress = match access {
            RemoteAccess::Atomic(_) => !is_idle,
            RemoteAccess::Get(_) => follows_atomics,
            RemoteAccess::Put(_) => false,
        };
        Constraints { needs_fence, completes_in_progress }
    }
}

#[cfg(test)]
mod tests {
    use super::RemoteAccess::Atomic;
    use super::*;

    fn get(start: u64) -> RemoteAccess {
        RemoteAccess::Get(Extent::new(start, 8))
    }

    fn put(start: u64) -> RemoteAccess {
        RemoteAccess::Put(Extent::new(start, 8))
    }

    /// The indices of the operations that need a fence, if none of them completes.
    fn fenced(accesses: &[RemoteAccess]) -> Vec<usize> {
        let order = TransferOrder::default();
        (0..accesses.len()).filter(|&index| order.admit(accesses[index], index == 0).needs_fence).collect()
    }

    #[test]
    fn a_stream_of_one_kind_needs_no_fence() {
        assert!(fenced(&[put(0), put(0), put(8)]).is_empty());
        assert!(fenced(&[get(0), get(0), get(8)]).is_empty());
        assert!(fenced(&[Atomic(1), Atomic(1)]).is_empty());
    }

    #[test]
    fn puts_and_gets_wait_for_each_other_only_where_they_overlap() {
        assert!(fenced(&[put(0), get(16), put(8), get(24)]).is_empty());
        assert_eq!(fenced(&[put(0), get(7), get(0), put(14)]), [1, 3]);
    }

    #[test]
    fn an_atomic_is_fenced_from_everything_but_atomics_through_its_key() {
        assert_eq!(fenced(&[put(0), Atomic(1), Atomic(2), get(64), Atomic(2), put(0)]), [1, 2, 3, 4, 5]);
    }

    #[test]
    fn completed_operations_constrain_nothing() {
        let order = TransferOrder::default();
        for access in [put(0), Atomic(1), get(0), put(0)] {
            let constraints = order.admit(access, true);
            assert!(!constraints.needs_fence && !constraints.completes_in_progress);
        }
    }
}
