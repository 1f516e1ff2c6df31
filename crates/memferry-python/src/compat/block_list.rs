//! Prepared lists of blocks, and turning ids in two of them into a batch.

use memferry::Span;
use pyo3::prelude::*;

use super::builder::{Blocks, Builder, Plan};
use super::fault::Fault;
use super::peer::{LazyRegion, Peer};
use super::registry::LocalRegion;
use super::runs::{Run, Runs};
use super::transfer::Transfer;
use crate::errors::invalid;
use crate::integers::integers;

/// Fewer blocks than this are cheaper as spans than as a `blocks` entry of the batch.
const MIN_BLOCKS: usize = 16;
/// How many ids are checked at a time, in a loop that has no branch and so is vectorised.
const CHUNK: usize = 64;

pub(super) enum Side {
    Local(Runs<LocalRegion>),
    Remote(Py<Peer>, Runs<LazyRegion>),
}

/// Blocks of ours or of a peer's, which transfers name by their position.
#[pyclass(frozen, module = "memferry._native")]
pub(crate) struct BlockList(pub(super) Side);

#[pymethods]
impl BlockList {
    /// A transfer between our blocks `ids` and the blocks `remote_ids` of a peer's list.
    fn pair(
        &self,
        ids: &Bound<'_, PyAny>,
        remote: &BlockList,
        remote_ids: &Bound<'_, PyAny>,
    ) -> PyResult<Transfer> {
        let (Side::Local(ours), Side::Remote(peer, theirs)) = (&self.0, &remote.0) else {
            return Err(invalid("the first list must be a local one, and the second a peer's"));
        };
        // Refuses a child of `fork`, which may have inherited a region's lock in the locked state.
        peer.get().ranges.checked()?;
        let (our_ids, their_ids) = (integers(ids)?, integers(remote_ids)?);
        if our_ids.is_empty() || our_ids.len() != their_ids.len() {
            let (here, there) = (our_ids.len(), their_ids.len());
            return Err(invalid(format!(
                "there are {here} local indices and {there} remote ones, and there must be as many and at least one"
            )));
        }
        let plan = pair_blocks(Builder::new(&peer.get().endpoint), ours, &our_ids, theirs, &their_ids)?;
        Ok(Transfer::new(peer.get(), plan))
    }

    fn __repr__(&self) -> String {
        match &self.0 {
            Side::Local(runs) => format!("BlockList(blocks={}, local)", runs.count),
            Side::Remote(peer, runs) => {
                format!("BlockList(blocks={}, peer={:?})", runs.count, peer.get().endpoint)
            }
        }
    }
}

/// Cuts the ids into stretches that stay within one run on each side, and adds each stretch to the batch.
fn pair_blocks<'a>(
    mut builder: Builder<'a>,
    ours: &'a Runs<LocalRegion>,
    our_ids: &[i64],
    theirs: &'a Runs<LazyRegion>,
    their_ids: &[i64],
) -> Result<Plan, Fault> {
    let (mut start, mut our_hint, mut their_hint) = (0, 0, 0);
    let mut renumbered = [Vec::new(), Vec::new()];
    while start < our_ids.len() {
        let local = run_of("local", ours, our_ids[start], &mut our_hint)?;
        let remote = run_of("remote", theirs, their_ids[start], &mut their_hint)?;
        if local.size != remote.size {
            return Err(Fault::Invalid(format!(
                "local block {} has {} bytes, but remote block {} has {}",
                our_ids[start], local.size, their_ids[start], remote.size
            )));
        }
        let (here, there) = (&our_ids[start..], &their_ids[start..]);
        let length = stretch_length(local, here, remote, there);
        renumber(local, &here[..length], &mut renumbered[0]);
        renumber(remote, &there[..length], &mut renumbered[1]);
        add_stretch(&mut builder, local, remote, [&renumbered[0], &renumbered[1]])?;
        start += length;
    }
    builder.finish()
}

fn run_of<'a, R>(side: &str, runs: &'a Runs<R>, id: i64, hint: &mut usize) -> Result<&'a Run<R>, Fault> {
    runs.find(id as u64, hint).ok_or_else(|| {
        Fault::Invalid(format!("the {side} index {id} is outside its list, which has {} blocks", runs.count))
    })
}

/// How many ids, from the first on, lie in their run on both sides.
fn stretch_length<L, R>(local: &Run<L>, here: &[i64], remote: &Run<R>, there: &[i64]) -> usize {
    let is_inside =
        |&index: &usize| local.contains(here[index] as u64) && remote.contains(there[index] as u64);
    let count_from =
        |start: usize, limit: usize| (start..here.len()).take(limit).take_while(is_inside).count();
    // Where ids hop from run to run, a whole chunk would be checked in vain for each of them.
    let mut length = count_from(0, MIN_BLOCKS);
    if length < MIN_BLOCKS {
        return length;
    }
    for (ours, theirs) in here[length..].chunks_exact(CHUNK).zip(there[length..].chunks_exact(CHUNK)) {
        if !(all_inside(local, ours) && all_inside(remote, theirs)) {
            break;
        }
        length += CHUNK;
    }
    length + count_from(length, CHUNK)
}

fn all_inside<R>(run: &Run<R>, ids: &[i64]) -> bool {
    let (first, last) = (run.first as i64, (run.first + run.count - 1) as i64);
    // One of the two differences is negative for an id outside the run.
    ids.iter().fold(0, |signs, id| signs | id.wrapping_sub(first) | last.wrapping_sub(*id)) >= 0
}

/// Renumbers ids of a run so that they count from its first block.
fn renumber<R>(run: &Run<R>, ids: &[i64], renumbered: &mut Vec<u32>) {
    renumbered.clear();
    renumbered.extend(ids.iter().map(|&id| id as u32 - run.first as u32));
}

fn add_stretch<'a>(
    builder: &mut Builder<'a>,
    local: &'a Run<LocalRegion>,
    remote: &'a Run<LazyRegion>,
    ids: [&[u32]; 2],
) -> Result<(), Fault> {
    let count = ids[0].len();
    let pieces = if local.is_dense() && remote.is_dense() { count - count_neighbours(ids) } else { count };
    // Between hosts and through the kernel each piece has a cost, so blocks that mostly adjoin are joined.
    if count >= MIN_BLOCKS && pieces > count / 2 {
        let (offsets, strides) = ([local.offset, remote.offset], [local.stride, remote.stride]);
        let blocks = Blocks { ids, offsets, strides, size: local.size };
        return builder.add_blocks(&local.entry, &remote.entry, blocks, pieces);
    }
    for (&ours, &theirs) in ids[0].iter().zip(ids[1]) {
        let span = Span {
            local: local.offset + u64::from(ours) * local.stride,
            remote: remote.offset + u64::from(theirs) * remote.stride,
            length: local.size,
        };
        builder.add_span(&local.entry, &remote.entry, span);
    }
    Ok(())
}

/// How many blocks come right after their predecessor on both sides.
fn count_neighbours([ours, theirs]: [&[u32]; 2]) -> usize {
    let our_steps = ours[1..].iter().zip(ours).map(|(id, before)| id.wrapping_sub(*before));
    let their_steps = theirs[1..].iter().zip(theirs).map(|(id, before)| id.wrapping_sub(*before));
    our_steps.zip(their_steps).map(|(here, there)| u32::from((here == 1) & (there == 1))).sum::<u32>()
        as usize
}
