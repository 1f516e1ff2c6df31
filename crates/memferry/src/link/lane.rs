//! The sockets for bulk data, on their way from the handshake to their mover, and how many there may be.

use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use super::TcpChannel;
use crate::sys::fork::PerProcess;

/// The most lanes that a connection may have at once. Some may be closing while their replacements open.
const MAX_LANES: usize = 72;

/// The strong count of this `Arc`, less one, is the number of lanes that the process has opened beyond each
/// connection's first.
static PROCESS_COUNT: PerProcess<Arc<()>> = PerProcess::new();

/// The side that made the connection numbers its lanes, from 0.
pub(crate) type LaneNumber = u32;

pub(crate) struct NewLane {
    pub(crate) number: LaneNumber,
    pub(crate) channel: TcpChannel,
    pub(crate) permit: LanePermit,
}

/// Counts a lane until it is dropped.
pub(crate) struct LanePermit {
    _connection: Arc<()>,
    _process: Option<Arc<()>>,
}

/// Counts one connection's lanes, including those that are being opened.
#[derive(Default)]
pub(crate) struct LaneCount(Arc<()>);

impl LaneCount {
    pub(crate) fn get(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    /// Counts the lane without which a connection could move no bulk data.
    pub(crate) fn add_first(&self) -> LanePermit {
        LanePermit { _connection: self.0.clone(), _process: None }
    }

    /// Counts one more lane, unless descriptors are too scarce for it.
    pub(crate) fn try_add(&self) -> Option<LanePermit> {
        let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
        match self.get() {
            0 => Some(self.add_first()),
            own => is_affordable(own, Arc::strong_count(&PROCESS_COUNT), limit)
                .then(|| LanePermit { _connection: self.0.clone(), _process: Some(PROCESS_COUNT.clone()) }),
        }
    }
}

/// Whether a connection that has `own` lanes may have another, which would bring the process's to `total`. Together they
/// take at most a quarter of the descriptors, and a connection that has many stops early, which leaves some for later ones.
fn is_affordable(own: usize, total: usize, descriptor_limit: usize) -> bool {
    own < MAX_LANES && own * total <= descriptor_limit / 4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_connections_leave_lanes_for_later_ones_within_a_quarter_of_the_descriptors() {
        let mut total = 0;
        let mut open_up_to_eight = || {
            let opened = (1..=8).take_while(|&own| is_affordable(own, total + own, 1024)).count();
            total += opened;
            opened
        };
        let shares: Vec<_> = (0..1000).map(|_| open_up_to_eight()).collect();
        assert!(shares[0] == 8 && shares[10] >= 3 && shares[100] == 1, "{shares:?}");
        assert_eq!(shares.iter().sum::<usize>(), 256);
    }
}
