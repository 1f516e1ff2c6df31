//! The movers that need one copy and one side: in-process, mapped, `process_vm_*` and CUDA IPC.

use std::sync::Arc;

use memferry_cuda::{BlockSide, Context, CopyList, Span};
use rustix::io::Errno;
use rustix::process::Pid;

use super::Leg;
use crate::memory::Reached;
use crate::memory::imports::Import;
use crate::protocol::frame::Setback;
use crate::protocol::select::Mover;
use crate::protocol::shape::{Cursor, Run, Shape, Side, Stretch};
use crate::sys::copy::{LINE, copy, copy_part_of, would_crawl};
use crate::sys::process::{self, MAX_RANGES};
use crate::{Error, ErrorKind};

/// The most that a host copy moves before the worker attends to other things.
pub(crate) const STEP_BYTES: u64 = 1 << 20;
/// A stopover of this size stays in the cache.
const STOPOVER_BYTES: u64 = 128 << 10;

/// How a leg runs.
pub(crate) enum Direct {
    Host(HostCopy),
    Gpu(&'static Context, CopyList),
    /// So short that starting it costs more than the copy.
    GpuSpan(&'static Context, Span),
    /// Not yet: these extents take descriptors from the peer. Each is the index of a piece, and its own there.
    Unmapped(Vec<(usize, usize)>),
}

/// Maps what the leg needs, and adds to `imports` what must be kept until it has run. The pair is the other
/// process's incarnation, and its pid if we know it.
pub(crate) fn prepare(
    leg: &Leg,
    mover: Mover,
    (exporter, pid): (u64, Option<Pid>),
    imports: &mut Vec<Arc<[Import]>>,
) -> Result<Direct, Setback> {
    let (context, mut unmapped) = (leg.context(), Vec::new());
    let stretches = leg.pieces.iter().enumerate().map(|(index, piece)| {
        let far = match (mover, context) {
            (Mover::InProcess, _) => piece.far.address,
            (Mover::ProcessVm, None) if pid.is_some() => piece.far.address,
            (Mover::Mapped, _) => piece.far.mapped_address(context)?,
            (Mover::CudaIpc, Some(context)) => {
                let (address, held) = match piece.far.import(exporter, context)? {
                    Reached::At(address, held) => (address, held),
                    Reached::Partly(extents, held) => {
                        unmapped.extend(extents.into_iter().map(|extent| (index, extent)));
                        (0, held)
                    }
                };
                if !matches!(piece.shape, Shape::One(_)) && held.first().is_some_and(Import::has_small_pages)
                {
                    warn_once!(
                        "slow path: scattered blocks move up to 4 times slower, because CUDA maps the peer's \
                         allocation with small pages; round its size up to a multiple of 64 KiB"
                    );
                }
                imports.push(held);
                address
            }
            _ => return Err(format!("{mover:?} does not apply to this memory")),
        };
        Ok(leg.stretch(piece, far))
    });
    let (source, mut list, mut on_host) = (leg.direction.source(), CopyList::default(), Vec::new());
    for stretch in stretches {
        let stretch = stretch.map_err(|cause| Setback::Refused(Some(cause)))?;
        match context {
            Some(context) => add_copies(&mut list, &stretch, source, context),
            None => on_host.push(stretch),
        }
    }
    Ok(match context {
        Some(_) if !unmapped.is_empty() => Direct::Unmapped(unmapped),
        Some(context) => match list.as_one_span().filter(|span| mover == Mover::CudaIpc && span.is_short()) {
            Some(span) => Direct::GpuSpan(context, span),
            None => Direct::Gpu(context, list),
        },
        None => Direct::Host(HostCopy {
            cursor: Cursor::new(on_host),
            total: leg.bytes(),
            left: leg.bytes(),
            source,
            near: leg.side,
            through_kernel: pid.filter(|_| mover == Mover::ProcessVm),
        }),
    })
}

fn add_copies(
    list: &mut CopyList,
    Stretch { bases, shape }: &Stretch,
    source: Side,
    context: &'static Context,
) {
    let sides = [source, source.other()];
    match shape.as_runs() {
        Ok(runs) => {
            for run in runs {
                let [from, to] = sides.map(|side| side.of(bases) + side.of(&run.offsets));
                list.push_span(from, to, run.length);
            }
        }
        Err(blocks) => {
            let [from, to] = sides.map(|side| {
                let layout = side.of(&blocks.layouts);
                BlockSide {
                    base: side.of(bases) + layout.offset,
                    block_stride: layout.block_stride,
                    row_size: layout.row_size,
                    row_stride: layout.row_stride,
                    ids: layout.ids.clone(),
                    pinned_ids: layout.ids.pinned_for(context),
                }
            });
            list.push_blocks(from, to, blocks.size, blocks.piece());
        }
    }
}

/// A copy by the CPU, made in steps.
pub(crate) struct HostCopy {
    cursor: Cursor,
    total: u64,
    left: u64,
    source: Side,
    near: Side,
    through_kernel: Option<Pid>,
}

impl HostCopy {
    /// Makes the next step, and says whether it was the last.
    ///
    /// # Safety
    ///
    /// The leg's buffers must still be held, on both sides.
    pub(crate) unsafe fn step(&mut self, stopover: &mut Vec<u8>) -> Result<bool, Setback> {
        // SAFETY: the caller vouches for the buffers.
        self.left -= unsafe {
            match self.through_kernel {
                Some(pid) => self.step_through_kernel(pid, stopover)?,
                None => self.step_directly(),
            }
        };
        Ok(self.left == 0)
    }

    fn source_and_destination(&self, run: &Run) -> [u64; 2] {
        [self.source, self.source.other()].map(|side| *side.of(&run.offsets))
    }

    unsafe fn step_directly(&mut self) -> u64 {
        let mut bytes = 0;
        for _ in 0..MAX_RANGES {
            let Some(run) = self.cursor.next(STEP_BYTES - bytes) else { break };
            let [from, to] = self.source_and_destination(&run);
            let (overlaps, length) = (from.abs_diff(to) < run.length, run.length as usize);
            let (from, to) = (from as *const u8, to as *mut u8);
            // SAFETY: the run is within buffers that the caller vouches for.
            unsafe {
                if overlaps { from.copy_to(to, length) } else { copy_part_of(self.total, from, to, length) }
            };
            bytes += run.length;
        }
        bytes
    }

    /// A run on which the kernel would crawl goes by way of `stopover`.
    unsafe fn step_through_kernel(&mut self, pid: Pid, stopover: &mut Vec<u8>) -> Result<u64, Setback> {
        let (mut bytes, mut near, mut far, writes) = (0, Vec::new(), Vec::new(), self.source == self.near);
        let (mut detours, mut used) = (Vec::new(), 0);
        while near.len() < MAX_RANGES
            && used < STOPOVER_BYTES
            && let Some(run) = self.cursor.next((STEP_BYTES - bytes).min(STOPOVER_BYTES))
        {
            let [from, to] = self.source_and_destination(&run);
            let (mut ours, theirs) = if writes { (from, to) } else { (to, from) };
            // A bad pointer must still meet the kernel, which reports it.
            if would_crawl(from, to, run.length) && process::is_accessible(ours, run.length, !writes) {
                stopover.resize((2 * STOPOVER_BYTES + LINE) as usize, 0);
                let free = stopover.as_mut_ptr() as u64 + used;
                let stop = free + theirs.wrapping_sub(free) % LINE;
                used += stop - free + run.length;
                detours.push((
                    std::mem::replace(&mut ours, stop) as *mut u8,
                    stop as *mut u8,
                    run.length as usize,
                ));
            }
            near.push(process::range(ours, run.length));
            far.push(process::range(theirs, run.length));
            bytes += run.length;
        }
        // SAFETY: the ranges are within the stopover, or within buffers that the caller vouches for.
        unsafe {
            detours.iter().filter(|_| writes).for_each(|&(ours, stop, length)| copy(ours, stop, length));
            match process::copy(pid, writes, &near, &far) {
                Ok(copied) if copied == bytes => {}
                Ok(_) | Err(Errno::FAULT) => {
                    let message = "part of the buffer, on one side or the other, is unmapped or read-only";
                    return Err(Setback::Failed(Error::new(ErrorKind::BadPointer, message)));
                }
                // The peer is exiting. Its socket will say so, and that deserves no warning about speed.
                Err(Errno::SRCH) => return Err(Setback::Refused(None)),
                Err(cause) => return Err(Setback::Refused(Some(format!("process_vm_*: {cause}")))),
            }
            detours.iter().filter(|_| !writes).for_each(|&(ours, stop, length)| copy(stop, ours, length));
        }
        Ok(bytes)
    }
}
