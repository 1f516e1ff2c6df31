//! Atomics on one word of a region.
//!
//! Whoever has a word of host memory in its address space updates it with the processor's own instructions, so peers
//! that map it and peers that ask its owner exclude each other. A word on a GPU is updated by its owner's GPU thread.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustc_hash::FxHashMap;

use super::Entry;
use super::operation::Env;
use super::regions::Regions;
use crate::cx::Cx;
use crate::device::GPU_THREAD;
use crate::error::{Error, Result};
use crate::events::{Event, Pending};
use crate::memory::Local;
use crate::path::Path;
use crate::peer_id::{PeerId, PeerIndex};
use crate::protocol::frame::{Frame, Place, WireError};
use crate::protocol::sealed::RegionId;
use crate::protocol::shape::{Direction, Shape, Side};
use crate::protocol::update::{Operation, Update};
use crate::sys::blocking::MayBlock;

/// Updates a peer's word, and returns what it was and how it was reached. `None` means that its owner has been asked.
pub(super) fn start(
    peer: PeerIndex,
    operation: u64,
    entry @ &Entry { remote: place, ref shape, .. }: &Entry,
    update: Update,
    Env { opened, cx, .. }: &mut Env<'_>,
) -> Result<Option<(u64, Path)>> {
    let link = &mut cx.links[peer];
    link.closing().cloned().map_or(Ok(()), Err)?;
    let Shape::One(run) = shape else {
        return Err(Error::invalid("strides apply to blocks, not to atomics"));
    };
    let offset = *Side::Target.of(&run.offsets);
    let remote = opened.part(peer, place, Direction::Get).and(opened.part(peer, place, Direction::Put))?;
    entry.check_bounds(Side::Target, remote.length)?;
    update.check_alignment(remote.address + offset)?;
    if let (Some((start, kind)), Some(access)) = (remote.in_reach(), link.access()) {
        update.check_alignment(start + offset)?;
        access.begin();
        // SAFETY: the word is aligned and within a writable host region, which its owner has not taken back.
        let previous = access.may_access().then(|| unsafe { update_on_host(start + offset, update) });
        access.end();
        if let Some(previous) = previous {
            return Ok(Some((previous, Path::by(Some(kind)))));
        }
    }
    cx.post(peer, &Frame::Atomic { operation, place, offset, update });
    Ok(None)
}

/// A peer's atomic that is with the GPU thread.
struct OnGpu {
    peer: PeerId,
    operation: u64,
    region: RegionId,
    width: u64,
    previous: Pending<Result<u64>>,
}

/// Applies the atomics that peers ask for. Those on one region are applied in the order they came.
#[derive(Default)]
pub(super) struct AtomicServer(FxHashMap<u64, OnGpu>);

impl AtomicServer {
    pub(super) fn handle_request(
        &mut self,
        peer: PeerIndex,
        operation: u64,
        (place, offset, update): (Place, u64, Update),
        regions: &mut Regions,
        cx: &mut Cx,
    ) {
        let word = regions.target(place, Direction::Get).and(regions.target(place, Direction::Put)).and_then(
            |(buffer, _)| {
                let address = buffer.at(offset, update.width() as usize)?;
                update.check_alignment(address).map(|()| (buffer, address))
            },
        );
        match word {
            Ok((buffer, _)) if buffer.is_on_gpu() => {
                regions.hold(place.region);
                let token = cx.fresh_id();
                // SAFETY: the region is held until the call is over, and peers may write it.
                let apply =
                    move |may_block: &MayBlock| unsafe { update_on_gpu(&buffer, offset, update, may_block) };
                let previous = cx.events.run_blocking(&GPU_THREAD, Event::AtomicApplied(token), apply);
                let (peer, width) = (cx.links[peer].id, update.width());
                self.0.insert(token, OnGpu { peer, operation, region: place.region, width, previous });
            }
            // SAFETY: the word is aligned and within a live host region, which peers may write.
            word => answer(
                peer,
                operation,
                update.width(),
                word.map(|(_, address)| unsafe { update_on_host(address, update) }),
                cx,
            ),
        }
    }

    /// Answers an atomic that the GPU thread has applied, and returns the region that was held for it.
    pub(super) fn finish(&mut self, token: u64, cx: &mut Cx) -> Option<RegionId> {
        let OnGpu { peer, operation, region, width, previous } = self.0.remove(&token)?;
        if let (Ok(peer), Some(previous)) = (cx.links.live(peer), previous.take()) {
            answer(peer, operation, width, previous, cx);
        }
        Some(region)
    }
}

fn answer(peer: PeerIndex, operation: u64, width: u64, previous: Result<u64>, cx: &mut Cx) {
    if previous.is_ok() {
        let link = &mut cx.links[peer];
        link.count_served(link.inline_path(), true, 1, width);
    }
    cx.post(peer, &Frame::Fetched { operation, outcome: previous.map_err(|error| WireError::from(&error)) });
}

/// Returns what the word was.
///
/// # Safety
///
/// The word must be aligned, and be host memory that is free to be written.
#[inline(always)]
pub(super) unsafe fn update_on_host(address: u64, update: Update) -> u64 {
    macro_rules! update_as {
        ($atomic:ty, $integer:ty) => {{
            // SAFETY: the caller vouches for the word.
            let word = unsafe { <$atomic>::from_ptr(address as _) };
            match update.operation {
                // These have instructions of their own, which need no retry.
                Operation::Add => word.fetch_add(update.operand as $integer, SeqCst),
                Operation::Swap => word.swap(update.operand as $integer, SeqCst),
                _ => word.update(SeqCst, SeqCst, |old| update.apply(old.into()) as $integer),
            }
        }};
    }
    if update.is_wide { update_as!(AtomicU64, u64) } else { update_as!(AtomicU32, u32).into() }
}

/// Reads the word and writes it back. That is atomic among all workers of the process, since they share one GPU thread.
///
/// # Safety
///
/// The buffer must still be valid, and be free to be written.
unsafe fn update_on_gpu(buffer: &Local, offset: u64, update: Update, may_block: &MayBlock) -> Result<u64> {
    let (width, mut bytes) = (update.width() as usize, [0; 8]);
    // SAFETY: the caller vouches for the buffer.
    unsafe { buffer.read(offset, &mut bytes[..width], may_block)? };
    let previous = u64::from_le_bytes(bytes);
    if update.apply(previous) != previous {
        // SAFETY: the caller vouches for the buffer.
        unsafe { buffer.write(offset, &update.apply(previous).to_le_bytes()[..width], may_block)? };
    }
    Ok(previous)
}
