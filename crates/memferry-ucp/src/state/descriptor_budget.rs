//! How many connections the limit on open files leaves room for.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::ffi::log::log;

const DESCRIPTORS_PER_CONNECTION: u64 = 2;
/// Idle connections are looked for no more often than this, since that visits them all.
const EVICTION_INTERVAL: Duration = Duration::from_millis(20);
/// When no room has come free for this long, one more connection is tried regardless.
const MAX_WAIT_FOR_ROOM: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct DescriptorBudget {
    last_eviction: Cell<Option<Instant>>,
    full_since: Cell<Option<Instant>>,
    has_warned: Cell<bool>,
}

impl DescriptorBudget {
    /// True if the connections, and one more, take over five eighths of the limit.
    pub(crate) fn is_crowded(&self, connections: usize) -> bool {
        exceeds_eighths(connections, 5)
    }

    /// Says whether it is time to look for idle connections again.
    pub(crate) fn begin_eviction(&self) -> bool {
        let is_due = self.last_eviction.get().is_none_or(|last| last.elapsed() >= EVICTION_INTERVAL);
        if is_due {
            self.last_eviction.set(Some(Instant::now()));
        }
        is_due
    }

    /// Says whether to make another connection now. Connections may take three quarters of the limit.
    pub(crate) fn admit(&self, connections: usize) -> bool {
        let full_since = self.full_since.take().unwrap_or_else(Instant::now);
        if !exceeds_eighths(connections, 6) {
            return true;
        } else if full_since.elapsed() < MAX_WAIT_FOR_ROOM {
            self.full_since.set(Some(full_since));
            return false;
        }
        if !self.has_warned.replace(true) {
            log!(
                Warn,
                "{connections} busy connections take most of the open files allowed; raise `ulimit -n`"
            );
        }
        true
    }
}

/// Whether one more connection would take the total past this share of the limit, even with the soft limit raised.
fn exceeds_eighths(connections: usize, eighths: u64) -> bool {
    let needed = (connections as u64 + 1) * DESCRIPTORS_PER_CONNECTION;
    needed > raise_limit_towards(needed * 2) / 8 * eighths
}

/// Returns the soft limit on open files, after raising it if it is below `wanted`.
fn raise_limit_towards(wanted: u64) -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.unwrap_or(u64::MAX);
    let raised = (wanted * 2).min(maximum.unwrap_or(u64::MAX));
    let is_raised = current < wanted.min(raised)
        && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok();
    if is_raised { raised } else { current }
}
