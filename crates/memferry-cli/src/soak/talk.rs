//! What the members and the first process tell each other, as a line of JSON each.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A request that takes longer hangs.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

/// The same in every process.
pub(super) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Card {
    pub(super) seat: usize,
    pub(super) life: u64,
    pub(super) address: Vec<u8>,
    pub(super) key: Vec<u8>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Usage {
    pub(super) resident_bytes: u64,
    pub(super) descriptors: u64,
    pub(super) mappings: u64,
}

/// An operation that failed because its peer had gone.
#[derive(Serialize, Deserialize)]
pub(super) struct Loss {
    pub(super) life: u64,
    pub(super) began: Duration,
    pub(super) ended: Duration,
    pub(super) error: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Hello(Card),
    /// Since the last one.
    Progress {
        operations: u64,
        bytes: u64,
        usage: Usage,
    },
    Lost(Loss),
}
