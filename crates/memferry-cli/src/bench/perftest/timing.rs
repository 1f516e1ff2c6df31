//! Turns the times at which iterations finish into the figures of a row.

use std::time::{Duration, Instant};

use super::options::Run;
use crate::bench::case::Test;

/// The percentile covers this many of the latest iterations, as in `ucx_perftest`.
const KEPT: usize = 2048;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Times are in seconds for one message, which is half an iteration of a ping-pong.
pub(super) struct Row {
    pub(super) iterations: u64,
    pub(super) percentile: f64,
    /// The mean since the previous row.
    pub(super) average: f64,
    pub(super) overall: f64,
}

pub(super) struct Timing {
    messages_per_iteration: f64,
    rank: f64,
    start: Instant,
    latest: Instant,
    iterations: u64,
    /// The time and the iteration count of the previous row.
    reported: (Instant, u64),
    total: u64,
    kept: Vec<Duration>,
}

impl Timing {
    pub(super) fn start(run: &Run) -> Self {
        let (kept, now) = (vec![Duration::ZERO; KEPT], Instant::now());
        Self {
            messages_per_iteration: if run.case.test == Test::Latency { 2.0 } else { 1.0 },
            rank: run.rank,
            start: now,
            latest: now,
            iterations: 0,
            reported: (now, 0),
            total: run.iterations,
            kept,
        }
    }

    /// Records that an iteration has finished. Returns a row if one is due.
    #[inline]
    pub(super) fn tick(&mut self) -> Option<Row> {
        let now = Instant::now();
        self.kept[self.iterations as usize % KEPT] = now - std::mem::replace(&mut self.latest, now);
        self.iterations += 1;
        (now - self.reported.0 >= REPORT_INTERVAL && self.iterations < self.total).then(|| self.row(now))
    }

    pub(super) fn finish(mut self) -> Row {
        self.row(Instant::now())
    }

    #[cold]
    fn row(&mut self, now: Instant) -> Row {
        let (since, before) = std::mem::replace(&mut self.reported, (now, self.iterations));
        let mut kept = self.kept[..KEPT.min(self.iterations as usize)].to_vec();
        let index = ((kept.len() as f64 * self.rank / 100.0) as usize).min(kept.len() - 1);
        let each =
            |time: Duration, count: u64| time.as_secs_f64() / count as f64 / self.messages_per_iteration;
        Row {
            iterations: self.iterations,
            percentile: each(*kept.select_nth_unstable(index).1, 1),
            average: each(now - since, self.iterations - before),
            overall: each(now - self.start, self.iterations),
        }
    }
}
