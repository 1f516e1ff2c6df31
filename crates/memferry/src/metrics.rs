//! Snapshots of what a worker, or one of its connections, has done and holds.

use std::time::Duration;

use crate::{Counters, ErrorKind};

/// A snapshot from [`Worker::metrics`](crate::Worker::metrics) or [`Endpoint::metrics`](crate::Endpoint::metrics).
///
/// A worker's counts include the connections that have ended, so they never fall.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Metrics {
    /// Messages in both directions, and our own gets, puts and atomics, for each path that was used.
    pub counters: Vec<Counters>,
    /// What peers did to our regions, whichever side made the copy. `sent` is their gets, and `received` is their puts
    /// and atomics.
    pub served: Vec<Counters>,
    /// How many requests have failed, for each kind of error that has occurred.
    pub failures: Vec<(ErrorKind, u64)>,
    /// How many of our gets, puts and receives fell back to a slow path.
    pub slow_transfers: u64,
    /// How many requests have not finished. A receive belongs to an endpoint only once a message has matched it.
    pub pending_requests: u64,
    /// The [durations](crate::Done::duration) of the requests that were timed, and succeeded.
    pub durations: Histogram,
    /// The sum of the sizes of our regions. For an endpoint, these are the regions that its peer has opened or has a lease
    /// on, until they are revoked.
    pub registered_bytes: u64,
    /// How many of the registered bytes are page-locked host memory.
    pub pinned_bytes: u64,
    /// How much of peers' GPU memory and shared buffers is mapped here.
    pub mapped_bytes: u64,
}

/// The bounds of the buckets double from 1 µs, so the last is 2²⁵ µs, or 34 s.
const BUCKETS: usize = 26;

/// How many durations fell within each of a fixed series of bounds.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// Each duration is counted only under the lowest bound that it does not exceed.
    counts: [u64; BUCKETS],
    count: u64,
    sum: Duration,
}

impl Histogram {
    pub(crate) fn record(&mut self, duration: Duration) {
        let microseconds = (duration.as_nanos() as u64).div_ceil(1000);
        if let Some(count) = self.counts.get_mut(microseconds.next_power_of_two().ilog2() as usize) {
            *count += 1;
        }
        self.count += 1;
        self.sum += duration;
    }

    /// The number of durations, including those above the last bound.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The total of the durations.
    pub fn sum(&self) -> Duration {
        self.sum
    }

    /// Each bound in rising order, with the number of durations that were at most that long.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        self.counts.iter().enumerate().scan(0, |total, (bucket, count)| {
            *total += count;
            Some((Duration::from_micros(1 << bucket), *total))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound_and_all_shorter_durations() {
        let mut histogram = Histogram::default();
        for nanoseconds in [0, 1000, 1001, 4000, 3_600_000_000_000] {
            histogram.record(Duration::from_nanos(nanoseconds));
        }
        let buckets: Vec<_> = histogram.buckets().map(|(bound, count)| (bound.as_micros(), count)).collect();
        assert_eq!(buckets[..4], [(1, 2), (2, 3), (4, 4), (8, 4)]);
        assert_eq!((buckets[BUCKETS - 1], histogram.count()), ((1 << 25, 4), 5));
        assert_eq!(histogram.sum(), Duration::from_nanos(3_600_000_006_001));
    }
}
