//! Copies by our GPU, in one launch: within this process, from or to a shared buffer, or through CUDA IPC. The host
//! side of a copy within this process, or through CUDA IPC, is memory that this process has page-locked.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::peer_access::MissingPeerAccess;
use super::{Job, Leg, Mover, Piece};
use crate::cx::Cx;
use crate::device::{BlockIds, BlockSide, CopyList, Device, ElementType, GPU_THREAD, Gpu, MatrixSide};
use crate::error::Result;
use crate::events::{Event, JobId, Launcher, Pending};
use crate::memory::{Imported, Local, Remote, gpu_ids, ids, imports};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::JobError;
use crate::protocol::matrices::{Element, Elements};
use crate::protocol::select::PathKind;
use crate::protocol::shape::{Items, PlacedShape, Shape, Side};

/// The kind of path under which this mover's events come back to it.
const KIND: PathKind = PathKind::CudaIpc;

/// The single launch that copies a whole batch, kept so that the batch can run again without a look at each of its
/// buffers.
#[derive(Default)]
pub(crate) struct KeptLaunch(OnceLock<(Arc<CopyList>, Vec<Imported>)>);

impl KeptLaunch {
    /// Whether a job has left its launch here.
    pub(crate) fn is_ready(&self) -> bool {
        self.0.get().is_some()
    }
}

/// The launch that copies a whole transfer and sums its blocks on the way, if one launch is enough.
#[derive(Default)]
pub(crate) struct SummingLaunch(OnceLock<Arc<CopyList>>);

impl SummingLaunch {
    /// The checksums of the items of the transfer's pieces, if such a launch has made them.
    pub(crate) fn checksums(&self) -> Option<&[u64]> {
        self.0.get()?.checksums()
    }
}

/// What it takes to launch a job.
struct GpuCopy {
    id: JobId,
    peer: PeerIndex,
    kind: PathKind,
    gpu: Gpu,
    kept: Option<Arc<KeptLaunch>>,
    summing: Option<Arc<SummingLaunch>>,
}

enum State {
    /// The peer's GPU memory is being mapped.
    Importing(GpuCopy, Leg),
    /// The peer's shared buffers are being page-locked.
    Pinning(GpuCopy, Leg, Pending<Result<()>>),
    /// Peer access between two of our GPUs is being enabled.
    EnablingPeerAccess(GpuCopy, Leg, MissingPeerAccess, Pending<Result<()>>),
    /// These keep the peer's memory mapped until the launch is over.
    Launched { imports: Vec<Imported>, kept: Option<Arc<KeptLaunch>> },
}

#[derive(Default)]
pub(super) struct GpuMover {
    jobs: FxHashMap<JobId, State>,
}

impl Mover for GpuMover {
    fn start(&mut self, job: Job<'_>, cx: &mut Cx) -> Result<(), JobError> {
        let gpu = job.leg.copying_gpu(job.kind).ok_or(JobError::Refused(None))?;
        // The application may unlock host memory between two runs of a batch, so a launch that crosses the bus is not kept.
        let kept = job.kept.filter(|_| job.leg.bus_direction().is_none()).cloned();
        let copy =
            GpuCopy { id: job.id, peer: job.peer, kind: job.kind, gpu, kept, summing: job.summing.cloned() };
        if job.kind == PathKind::InProcess
            && let Some(missing) = MissingPeerAccess::of(job.leg)
        {
            if missing.may_enable(cx) {
                let then = Event::MoverUnblocked(KIND, job.id);
                let enabled =
                    cx.events.run_blocking(&GPU_THREAD, then, move |may_block| missing.enable(may_block));
                self.jobs.insert(job.id, State::EnablingPeerAccess(copy, job.leg.clone(), missing, enabled));
                return Ok(());
            }
            missing.report(None, job.peer, cx).map_err(JobError::Failed)?;
        }
        let state = match copy.launch(job.leg, cx) {
            Some(launched) => launched,
            None => copy.make_reachable(job.leg, cx)?,
        };
        self.jobs.insert(job.id, state);
        Ok(())
    }

    fn cancel(&mut self, id: JobId, cx: &mut Cx) {
        match self.jobs.remove(&id) {
            Some(State::Importing(..)) => {
                drop(cx.mappings.finish_import(id));
                // The GPU thread may be mapping the peer's memory right now, and then has to unmap it again.
                cx.events.push_after_queued_calls(&GPU_THREAD, Event::JobDone(id, Ok(())));
            }
            Some(State::Pinning(..) | State::EnablingPeerAccess(..)) => {
                cx.events.push(Event::JobDone(id, Ok(())))
            }
            // A launch cannot be taken back.
            Some(launched) => drop(self.jobs.insert(id, launched)),
            None => {}
        }
    }

    fn handle_unblocked(&mut self, id: JobId, cx: &mut Cx) {
        // The imports keep the memory mapped until the launch holds it.
        let (copy, leg, imports) = match self.jobs.remove(&id) {
            Some(State::Importing(copy, leg)) => (copy, leg, cx.mappings.finish_import(id)),
            Some(State::Pinning(copy, leg, pinned)) => {
                let pinned = pinned.take().unwrap_or(Ok(()));
                (copy, leg, pinned.map(|()| Vec::new()).map_err(|error| error.to_string()))
            }
            Some(State::EnablingPeerAccess(copy, leg, missing, enabled)) => {
                if let Some(Err(failure)) = enabled.take()
                    && let Err(refusal) = missing.report(Some(failure), copy.peer, cx)
                {
                    return cx.events.push(Event::JobDone(id, Err(JobError::Failed(refusal))));
                }
                (copy, leg, Ok(Vec::new()))
            }
            Some(launched) => return drop(self.jobs.insert(id, launched)),
            None => return,
        };
        let launched = imports.and_then(|_imports| {
            copy.launch(&leg, cx).ok_or_else(|| "the peer's buffer did not stay mapped".to_owned())
        });
        match launched {
            Ok(launched) => drop(self.jobs.insert(id, launched)),
            Err(cause) => cx.events.push_after_queued_calls(
                &GPU_THREAD,
                Event::JobDone(id, Err(JobError::Refused(Some(cause)))),
            ),
        }
    }

    fn handle_launch(&mut self, id: JobId, result: Result<()>, cx: &mut Cx) {
        let Some(State::Launched { imports, kept }) = self.jobs.remove(&id) else { return };
        let had_imports = !imports.is_empty();
        drop((imports, kept));
        let done = Event::JobDone(id, result.map_err(JobError::Failed));
        // The peer may free its buffer as soon as it hears, and some mappings must be closed by then.
        if had_imports && imports::has_queued_closes() {
            cx.events.push_after_queued_calls(&GPU_THREAD, done);
        } else {
            cx.events.push(done);
        }
    }
}

impl GpuCopy {
    /// Queues the launch, unless the GPU cannot reach one of the buffers: it is not mapped yet, or no longer page-locked.
    fn launch(&self, leg: &Leg, cx: &mut Cx) -> Option<State> {
        let (launcher, kept) = (Launcher::Mover(KIND, self.id), self.kept.clone());
        let flow = leg.flow(self.peer);
        if let Some((list, _)) = self.kept.as_ref().and_then(|kept| kept.0.get()) {
            log!(TRACE, "a batch reuses its kept launch");
            // SAFETY: the job holds the buffers, and its state the mappings, until the launch is over.
            unsafe { cx.copy_queues.launch(self.gpu, list.clone(), flow, launcher, &mut cx.events) };
            return Some(State::Launched { imports: Vec::new(), kept });
        }
        let mut list = match self.summing {
            Some(_) => CopyList::with_checksums(leg.bus_direction(), true),
            None => CopyList::new(leg.bus_direction()),
        };
        let (mut imports, source) = (Vec::new(), leg.direction.source());
        for piece in &leg.pieces {
            let local = self.local_address(&piece.local)?;
            let remote = self.remote_address(piece, &mut imports, cx)?;
            add_copies(&mut list, &leg.place_at(piece, local, remote), [source, source.other()], self.gpu);
        }
        let may_share_launch = self.kind == PathKind::CudaIpc && list.bus_direction().is_none();
        match list.as_one_span().filter(|span| may_share_launch && span.is_short()) {
            // SAFETY: the job holds the buffers, and its state the mappings, until the launch is over.
            Some(span) => unsafe { cx.copy_queues.launch_with_others(self.gpu, span, launcher) },
            None => {
                let list = Arc::new(list);
                if let Some(kept) = &kept {
                    // Another run of the same batch may have been first.
                    kept.0.get_or_init(|| (list.clone(), std::mem::take(&mut imports)));
                }
                if let Some(summing) = &self.summing {
                    summing.0.get_or_init(|| list.clone());
                }
                // SAFETY: as above.
                unsafe { cx.copy_queues.launch(self.gpu, list, flow, launcher, &mut cx.events) };
            }
        }
        Some(State::Launched { imports, kept })
    }

    /// Where our GPU finds our own buffer.
    fn local_address(&self, buffer: &Local) -> Option<u64> {
        if buffer.is_on_gpu() { Some(buffer.address) } else { self.gpu.address_of_pinned(buffer.range()) }
    }

    /// Where our GPU finds the peer's buffer. What keeps that mapped is added to `imports`.
    fn remote_address(&self, piece: &Piece, imports: &mut Vec<Imported>, cx: &Cx) -> Option<u64> {
        match self.kind {
            PathKind::InProcess => match *piece.remote {
                Remote { address, .. } if piece.remote.gpu_backing().is_some() => Some(address),
                Remote { address, length, .. } => self.gpu.address_of_pinned(address..address + length),
            },
            PathKind::Mapped => {
                let (segment, offset) = piece.remote.segment()?;
                Some(segment.device_address(self.gpu)? + offset)
            }
            _ => {
                let imported = piece.remote.imported(cx.links[self.peer].incarnation(), self.gpu)?;
                if !matches!(piece.shape, Shape::One(_)) && imported.has_small_pages() {
                    warn_once!(
                        "slow path: scattered blocks move up to 4 times slower, because CUDA maps the peer's \
                         allocation with small pages; round its size up to a multiple of 64 KiB"
                    );
                }
                Some(imports.push_mut(imported).address)
            }
        }
    }

    /// Has the GPU thread map or pin the peer's buffers.
    fn make_reachable(self, leg: &Leg, cx: &mut Cx) -> Result<State, JobError> {
        let is_unpinned = |piece: &Piece| self.local_address(&piece.local).is_none();
        if self.kind == PathKind::InProcess || leg.pieces.iter().any(is_unpinned) {
            return Err(JobError::refused("the host buffer is no longer page-locked"));
        }
        let (remotes, then) =
            (leg.pieces.iter().map(|piece| &piece.remote), Event::MoverUnblocked(KIND, self.id));
        if self.kind == PathKind::Mapped {
            let segments: Option<Vec<_>> = remotes.map(|remote| Some(remote.segment()?.0.clone())).collect();
            let (segments, gpu) =
                (segments.ok_or(JobError::refused("the shared buffer is not mapped"))?, self.gpu);
            let pinned = cx.events.run_blocking(&GPU_THREAD, then, move |may_block| {
                segments.iter().try_for_each(|segment| segment.pin(gpu, may_block))
            });
            return Ok(State::Pinning(self, leg.clone(), pinned));
        }
        let buffers: Option<Vec<_>> = remotes.map(|remote| remote.gpu_backing().cloned()).collect();
        let buffers = buffers.ok_or(JobError::refused("the buffer cannot be exported"))?;
        cx.mappings.start_import(self.id, (self.peer, self.gpu), buffers, then, &cx.links, &mut cx.events);
        Ok(State::Importing(self, leg.clone()))
    }
}

/// Adds a shape to a launch. `sides` are the source and the destination.
pub(crate) fn add_copies(
    list: &mut CopyList,
    PlacedShape { bases, shape }: &PlacedShape,
    sides: [Side; 2],
    gpu: Gpu,
) {
    match shape.items() {
        Items::Rows(matrices) => {
            for origin in &matrices.origins {
                let [from, to] = sides.map(|side| {
                    let address = side.of(bases) + side.of(origin);
                    matrix_side(address, *side.of(&matrices.row_strides), *side.of(&matrices.elements))
                });
                list.push_matrix(from, to, matrices.rows, matrices.columns);
            }
        }
        Items::Runs(runs) => {
            for run in runs {
                let [from, to] = sides.map(|side| side.of(bases) + side.of(&run.offsets));
                list.push_span(from, to, run.length);
            }
        }
        Items::Blocks(blocks) => {
            let [from, to] = sides.map(|side| {
                let layout = side.of(&blocks.layouts);
                BlockSide {
                    base: side.of(bases) + layout.offset,
                    block_stride: layout.block_stride,
                    row_size: layout.row_size,
                    row_stride: layout.row_stride,
                    ids: match gpu_ids::address(&layout.ids) {
                        Some(address) => BlockIds::Gpu { address, length: layout.ids.len() },
                        None => BlockIds::Host {
                            ids: layout.ids.clone(),
                            pinned: ids::device_address(&layout.ids, gpu),
                        },
                    },
                }
            });
            list.push_blocks(from, to, blocks.size, blocks.piece());
        }
    }
}

pub(super) fn matrix_side(address: u64, row_stride: u64, Elements { kind, step }: Elements) -> MatrixSide {
    let element_type = match kind {
        Element::Bits8 => ElementType::Bits8,
        Element::Bits16 => ElementType::Bits16,
        Element::Bits32 => ElementType::Bits32,
        Element::Bits64 => ElementType::Bits64,
        Element::F16 => ElementType::F16,
        Element::Bf16 => ElementType::Bf16,
        Element::F32 => ElementType::F32,
    };
    MatrixSide { address, row_stride, step, element_type }
}
