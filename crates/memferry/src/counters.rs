//! What an endpoint has moved.

use crate::Path;

/// A number of transfers, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// The number of messages, gets, puts and atomics. A batch that took several paths counts under each.
    pub transfers: u64,
    /// The total payload in bytes.
    pub bytes: u64,
}

/// What has moved by one path. See [`Endpoint::counters`](crate::Endpoint::counters).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The path.
    pub path: Path,
    /// Our messages, puts and atomics. In [`Metrics::served`](crate::Metrics::served), the peer's gets.
    pub sent: Tally,
    /// The peer's messages, and our gets. In `Metrics::served`, the peer's puts and atomics.
    pub received: Tally,
}

/// Tallies, indexed by path and then by direction: received, sent. Additions wrap, because a peer supplies some of the
/// numbers and must not be able to cause a panic.
#[derive(Clone, Default)]
pub(crate) struct Traffic([[Tally; 2]; Path::ALL.len()]);

impl Traffic {
    #[inline]
    pub(crate) fn count(&mut self, path: Path, was_sent: bool, bytes: u64) {
        self.add(path, was_sent, 1, bytes);
    }

    #[inline]
    pub(crate) fn add(&mut self, path: Path, was_sent: bool, transfers: u64, bytes: u64) {
        let tally = &mut self.0[path as usize][usize::from(was_sent)];
        tally.transfers = tally.transfers.wrapping_add(transfers);
        tally.bytes = tally.bytes.wrapping_add(bytes);
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for (path, tallies) in Path::ALL.into_iter().zip(other.0) {
            for (was_sent, Tally { transfers, bytes }) in [false, true].into_iter().zip(tallies) {
                self.add(path, was_sent, transfers, bytes);
            }
        }
    }

    pub(crate) fn counters(&self) -> Vec<Counters> {
        let all = Path::ALL.into_iter().zip(self.0).map(|(path, [received, sent])| Counters {
            path,
            sent,
            received,
        });
        all.filter(|counters| counters.sent.transfers > 0 || counters.received.transfers > 0).collect()
    }
}

/// All that is counted of the transfers on one connection, or on several together.
#[derive(Clone, Default)]
pub(crate) struct TransferCounts {
    /// Messages, and our own gets, puts and atomics.
    pub(crate) own: Traffic,
    /// The peer's gets, puts and atomics.
    pub(crate) served: Traffic,
    /// Our transfers that took a slow path.
    pub(crate) slow: u64,
}

impl TransferCounts {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.own.merge(&other.own);
        self.served.merge(&other.served);
        self.slow += other.slow;
    }
}
