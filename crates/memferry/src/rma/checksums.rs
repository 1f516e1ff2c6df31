//! Comparing a transfer's checksums, and making them for the peers that ask.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::Plan;
use super::checksummer::{Checksummer, Summand};
use super::regions::Regions;
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::fair_queue::Flow;
use crate::protocol::frame::{Frame, Place, WireError};
use crate::protocol::order::MAX_RUNNING;
use crate::protocol::sealed::RegionId;
use crate::protocol::shape::{Direction, MAX_ITEMS, Shape, Side};

/// A launch that sums cannot be interrupted, and a peer can ask for one without moving a byte. These limits keep it short.
const MAX_BYTES: u64 = 256 << 30;
const MAX_RUNS: u64 = 1 << 28;

/// Checks that shapes can have checksums. Each comes with its number of bytes.
fn check_shapes<'a>(shapes: impl Iterator<Item = (&'a Shape, u64)>) -> Result<()> {
    let (mut all_bytes, mut all_runs) = (0u64, 0);
    for (shape, bytes) in shapes {
        if shape.as_matrices().is_some() {
            return Err(Error::invalid("a tensor that is cast or transposed has no checksums"));
        }
        all_bytes = all_bytes.saturating_add(bytes);
        if all_bytes <= MAX_BYTES && bytes > 0 {
            all_runs += shape.run_count();
        }
        if all_bytes > MAX_BYTES || all_runs > MAX_RUNS {
            return Err(Error::invalid(
                "a batch with checksums has at most 256 GiB, in at most 2^28 contiguous pieces",
            ));
        }
    }
    Ok(())
}

/// What an operation shares with the application.
#[derive(Default)]
pub(crate) struct ChecksumCell {
    pub(crate) expected: Option<Vec<u64>>,
    /// The checksums that the latest operation made.
    pub(crate) made: Mutex<Vec<u64>>,
}

impl ChecksumCell {
    /// Checks, before any byte moves, that the plan can have checksums.
    pub(crate) fn check_plan(&self, plan: &Plan) -> Result<()> {
        check_shapes(plan.entries.iter().map(|entry| (&entry.shape, entry.size.bytes)))?;
        match self.expected.as_ref().map(Vec::len) {
            Some(count) if count as u64 != plan.items => Err(Error::invalid(format!(
                "the batch has {} blocks and spans, but the list of checksums has {count}",
                plan.items
            ))),
            _ => Ok(()),
        }
    }
}

/// The checksums of a transfer whose bytes have landed, as they come in.
pub(super) struct Verification {
    pub(super) cell: Arc<ChecksumCell>,
    pub(super) direction: Direction,
    pub(super) ours: Option<Vec<u64>>,
    /// The peer has been asked to sum its side, because the bytes were copied twice.
    pub(super) asks_peer: bool,
    pub(super) theirs: Option<Vec<u64>>,
}

impl Verification {
    /// Takes the peer's answer.
    pub(super) fn set_theirs(&mut self, bytes: &[u8], plan: &Plan) -> Result<()> {
        let (words, rest) = bytes.as_chunks();
        if !rest.is_empty() || words.len() as u64 != plan.items {
            return Err(Error::protocol("it sent another number of checksums than there are blocks"));
        }
        self.theirs = Some(words.iter().copied().map(u64::from_le_bytes).collect());
        Ok(())
    }

    /// Once all checksums are there, gives the application the destination's and returns the verdict.
    pub(super) fn conclude(&mut self, plan: &Plan) -> Option<Result<()>> {
        let ours = self.ours.take_if(|_| !self.asks_peer || self.theirs.is_some())?;
        let (source, destination) = match (self.theirs.take(), self.direction) {
            (Some(theirs), Direction::Put) => (Some(ours), theirs),
            (theirs, _) => (theirs, ours),
        };
        let expected = self.cell.expected.as_deref();
        let verdict = compare(&destination, source.as_deref(), "its source has", plan)
            .and_then(|()| compare(&destination, expected, "the expected one is", plan));
        *self.cell.made.lock() = destination;
        Some(verdict)
    }
}

fn compare(made: &[u64], reference: Option<&[u64]>, whose: &str, plan: &Plan) -> Result<()> {
    let Some(reference) = reference.filter(|&reference| reference != made) else { return Ok(()) };
    let mut differing = (0..made.len()).filter(|&index| made[index] != reference[index]);
    let Some(first) = differing.next() else { return Ok(()) };
    let message = format!(
        "{} has the checksum {:#018x}, but {whose} {:#018x}; {} of {} checksums differ, and this is number {first}",
        plan.name_item(first as u64),
        made[first],
        reference[first],
        1 + differing.count(),
        made.len(),
    );
    Err(Error::new(ErrorKind::ChecksumMismatch, message))
}

/// A peer's request that is with the `Checksummer`.
struct Served {
    peer: PeerIndex,
    operation: u64,
    /// The regions that are held for it.
    regions: Vec<RegionId>,
}

/// Sums blocks of our regions for the peers whose transfers copied them twice.
#[derive(Default)]
pub(super) struct ChecksumServer {
    jobs: FxHashMap<u64, Served>,
    /// The jobs of each peer, by its numbers for its operations.
    by_peer: PeerTable<FxHashMap<u64, u64>>,
}

impl ChecksumServer {
    /// An error is the peer's violation of the protocol.
    pub(super) fn handle_request(
        &mut self,
        (peer, operation): (PeerIndex, u64),
        items: Vec<(Place, Shape)>,
        (regions, checksummer): (&mut Regions, &mut Checksummer),
        cx: &mut Cx,
    ) -> Result<()> {
        if self.by_peer[peer].contains_key(&operation) {
            return Err(Error::protocol("it asks twice for the same checksums"));
        }
        let held: Vec<_> = items.iter().map(|(place, _)| place.region).collect();
        // A peer that abandons its operations can have more requests here than it has operations running.
        let summands = match self.by_peer[peer].len() < 2 * MAX_RUNNING {
            true => summands_of(items, regions),
            false => Err(Error::new(ErrorKind::System, "too many checksums are pending for this connection")),
        };
        match summands {
            Ok(summands) => {
                let (id, bytes) = (cx.fresh_id(), summands.iter().map(|summand| summand.bytes));
                let flow = Flow { peer, priority: 0, bytes: bytes.fold(0, u64::saturating_add) };
                held.iter().for_each(|&region| regions.hold(region));
                checksummer.start(id, flow, Side::Target, summands, cx);
                self.jobs.insert(id, Served { peer, operation, regions: held });
                self.by_peer[peer].insert(operation, id);
            }
            Err(error) => answer(peer, operation, Err(error), cx),
        }
        Ok(())
    }

    pub(super) fn has_job(&self, id: u64) -> bool {
        self.jobs.contains_key(&id)
    }

    /// Answers the peer, and returns the regions that were held for it.
    pub(super) fn finish(&mut self, id: u64, checksums: Result<Vec<u64>>, cx: &mut Cx) -> Vec<RegionId> {
        let Some(Served { peer, operation, regions }) = self.jobs.remove(&id) else { return Vec::new() };
        self.by_peer[peer].remove(&operation);
        answer(peer, operation, checksums, cx);
        regions
    }

    pub(super) fn handle_abandon(
        &self,
        peer: PeerIndex,
        operation: u64,
        checksummer: &mut Checksummer,
        cx: &mut Cx,
    ) {
        if let Some(&id) = self.by_peer[peer].get(&operation) {
            checksummer.stop(id, Error::cancelled(), cx);
        }
    }

    pub(super) fn close_peer(&self, peer: PeerIndex, checksummer: &mut Checksummer, cx: &mut Cx) {
        self.by_peer[peer].values().for_each(|&id| checksummer.stop(id, Error::cancelled(), cx));
    }
}

/// Checks a peer's request. A checksum reveals the contents, so it takes the right to read them.
fn summands_of(items: Vec<(Place, Shape)>, regions: &Regions) -> Result<Vec<Summand>> {
    let mut total = 0;
    let summand = |(place, shape): (Place, Shape)| {
        let ((buffer, _), size) = (regions.target(place, Direction::Get)?, shape.measure()?);
        size.check(Side::Target, buffer.length)?;
        size.check(Side::Initiator, u64::MAX - 1)?;
        total += size.items;
        if total > MAX_ITEMS {
            return Err(Error::protocol("its request for checksums is malformed"));
        }
        Ok(Summand { buffer, shape, items: size.items, bytes: size.bytes })
    };
    let summands: Vec<_> = items.into_iter().map(summand).collect::<Result<_>>()?;
    check_shapes(summands.iter().map(|summand| (&summand.shape, summand.bytes)))?;
    Ok(summands)
}

fn answer(peer: PeerIndex, operation: u64, checksums: Result<Vec<u64>>, cx: &mut Cx) {
    let outcome = checksums.map(|checksums| checksums.as_bytes().to_vec().into());
    cx.post(peer, &Frame::Summed { operation, outcome: outcome.map_err(|error| WireError::from(&error)) });
}
