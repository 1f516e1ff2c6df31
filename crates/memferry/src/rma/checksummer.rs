//! Checksums of blocks where they lie, for the paths on which no kernel of ours sums them as it copies.
//!
//! Blocks on a GPU are summed by a launch. Those on the host are summed in bounded steps, which take turns, on a few
//! threads of the process.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use crate::cx::Cx;
use crate::device::{CopyList, Device};
use crate::error::{Error, Result};
use crate::events::{Event, Launcher};
use crate::memory::Local;
use crate::movers::add_copies;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::fair_queue::{FairQueue, Flow};
use crate::protocol::fletcher::Terms;
use crate::protocol::shape::{Cursor, ItemPosition, PlacedShape, Shape, Side};
use crate::sys::blocking::BlockingThread;
use crate::sys::{copy, with_wide_vectors};

/// Up to this many bytes are summed by the call that asks for it, since waking a thread would take longer.
const AT_ONCE_BYTES: u64 = 64 << 10;
const STEP_BYTES: u64 = 2 << 20;
/// With a second step queued for each thread, none idles until the worker has seen its last one finish.
const STEPS_PER_THREAD: usize = 2;

static THREADS: [BlockingThread; 4] = [const { BlockingThread::new("memferry-sum") }; 4];

/// Blocks or spans in one of our buffers. The shape has been checked against the buffer, and has no matrices.
pub(super) struct Summand {
    pub(super) buffer: Arc<Local>,
    pub(super) shape: Shape,
    pub(super) items: u64,
    pub(super) bytes: u64,
}

/// The bytes of a job that are on the host.
#[derive(Clone)]
struct HostWalk {
    cursor: Cursor,
    side: Side,
    left: u64,
    /// For each of the cursor's shapes, the index of its first item in `totals`.
    first_items: Arc<[usize]>,
    /// The plain and the weighted sum of each of the job's items.
    totals: Arc<[[AtomicU64; 2]]>,
}

impl HostWalk {
    fn split_front(&mut self, bytes: u64) -> Self {
        let front = Self { left: bytes.min(self.left), ..self.clone() };
        self.cursor.skip(front.left);
        self.left -= front.left;
        front
    }

    /// # Safety
    ///
    /// The buffers must still be held.
    unsafe fn run(mut self) {
        // Peers may be writing the bytes, so no reference may cover them. A copy also aligns and pads them to words.
        let mut words = [0u32; Terms::MAX_WORDS];
        let most = (size_of_val(&words) - size_of::<u32>()) as u64;
        while let Some((run, ItemPosition { shape, item, byte, length })) =
            self.cursor.next_in_item(self.left.min(most))
        {
            let (start, count) = (byte as usize % 4, (byte % 4 + run.length).div_ceil(4) as usize);
            (words[0], words[count - 1]) = (0, 0);
            let to = words.as_mut_bytes()[start..].as_mut_ptr();
            // SAFETY: the run is within a buffer that the caller vouches for, and fits `words`.
            unsafe { copy::copy(*self.side.of(&run.offsets) as *const u8, to, run.length as usize) };
            let terms = with_wide_vectors(|| Terms::of_words(&words[..count], length.div_ceil(4) - byte / 4));
            let [plain, weighted] = &self.totals[self.first_items[shape] + item];
            plain.fetch_add(terms.plain, Relaxed);
            weighted.fetch_add(terms.weighted, Relaxed);
            self.left -= run.length;
        }
    }
}

struct Job {
    peer: PeerIndex,
    on_host: HostWalk,
    /// The launches, each with the index of its first item.
    on_gpus: Vec<(usize, Arc<CopyList>)>,
    /// The launches and steps whose events are still to come.
    running: usize,
    error: Option<Error>,
    _buffers: Vec<Arc<Local>>,
}

impl Job {
    fn checksums(self) -> Result<Vec<u64>> {
        self.error.map_or(Ok(()), Err)?;
        let checksum = |[plain, weighted]: &[AtomicU64; 2]| {
            Terms { plain: plain.load(Relaxed), weighted: weighted.load(Relaxed) }.checksum()
        };
        let mut checksums: Vec<_> = self.on_host.totals.iter().map(checksum).collect();
        for (first, list) in &self.on_gpus {
            let made = list.checksums().unwrap_or_default();
            checksums[*first..][..made.len()].copy_from_slice(made);
        }
        Ok(checksums)
    }
}

#[derive(Default)]
pub(super) struct Checksummer {
    jobs: FxHashMap<u64, Job>,
    jobs_of_peers: PeerTable<usize>,
    /// The jobs that have bytes left on the host.
    turns: FairQueue,
    /// How many steps each of `THREADS` has been given and not finished.
    steps: [usize; THREADS.len()],
}

impl Checksummer {
    /// Sums one side of the shapes. The caller must hold the buffers until `handle_progress` has returned the result.
    pub(super) fn start(&mut self, id: u64, flow: Flow, side: Side, summands: Vec<Summand>, cx: &mut Cx) {
        let (mut shapes, mut first_items, mut host_bytes) = (Vec::new(), Vec::new(), 0u64);
        let (mut on_gpus, mut items) = (Vec::new(), 0);
        let context_of = |summand: &Summand| summand.buffer.gpu().map(Device::id);
        for group in summands.chunk_by(|one, other| context_of(one) == context_of(other)) {
            let (gpu, first, mut list) =
                (group[0].buffer.gpu(), items, CopyList::with_checksums(None, false));
            for Summand { buffer, shape, items: count, bytes } in group {
                let mut bases = [0; 2];
                bases[side as usize] = buffer.address;
                let placed = PlacedShape { bases, shape: shape.clone() };
                match gpu {
                    Some(gpu) => add_copies(&mut list, &placed, [side; 2], gpu),
                    None if *bytes == 0 => {}
                    None => {
                        shapes.push(placed);
                        first_items.push(items);
                        host_bytes = host_bytes.saturating_add(*bytes);
                    }
                }
                items += *count as usize;
            }
            if let Some(gpu) = gpu {
                let list = Arc::new(list);
                // SAFETY: the caller holds the buffers until the job is over, and the launch writes nothing to them.
                unsafe { cx.copy_queues.launch(gpu, list.clone(), flow, Launcher::Sum(id), &mut cx.events) };
                on_gpus.push((first, list));
            }
        }
        let totals = (0..items).map(|_| Default::default()).collect();
        let cursor = Cursor::new(shapes);
        let mut on_host =
            HostWalk { cursor, side, left: host_bytes, first_items: first_items.into(), totals };
        let mut running = on_gpus.len();
        // A peer's request always goes to the threads, however short it is, so that it takes its turn.
        if host_bytes == 0 || (side == Side::Initiator && host_bytes <= AT_ONCE_BYTES) {
            // SAFETY: the caller holds the buffers.
            unsafe { on_host.split_front(host_bytes).run() };
            cx.events.push(Event::SumAdvanced { job: id, thread: None });
            running += 1;
        } else {
            self.turns.push(id, flow);
        }
        let _buffers = summands.into_iter().map(|summand| summand.buffer).collect();
        self.jobs.insert(id, Job { peer: flow.peer, on_host, on_gpus, running, error: None, _buffers });
        self.jobs_of_peers[flow.peer] += 1;
        self.start_steps(cx);
    }

    /// The job ends with this error as soon as nothing reads its buffers.
    pub(super) fn stop(&mut self, id: u64, error: Error, cx: &mut Cx) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.error.get_or_insert(error);
            job.on_host.left = 0;
            job.running += 1;
            self.turns.remove(id);
            cx.events.push(Event::SumAdvanced { job: id, thread: None });
        }
    }

    /// One of a job's launches, or a step on this thread, is over. If that was the last, this returns the checksums.
    pub(super) fn handle_progress(
        &mut self,
        id: u64,
        thread: Option<usize>,
        result: Result<()>,
        cx: &mut Cx,
    ) -> Option<Result<Vec<u64>>> {
        if let Some(thread) = thread {
            self.steps[thread] -= 1;
            self.start_steps(cx);
        }
        let job = self.jobs.get_mut(&id)?;
        job.running -= 1;
        job.error = job.error.take().or(result.err());
        if job.running > 0 || job.on_host.left > 0 {
            return None;
        }
        let job = self.jobs.remove(&id)?;
        self.jobs_of_peers[job.peer] -= 1;
        if cx.links[job.peer].closing().is_some() {
            cx.events.push(Event::CloseMayAdvance(job.peer));
        }
        Some(job.checksums())
    }

    pub(super) fn has_jobs(&self, peer: PeerIndex) -> bool {
        self.jobs_of_peers[peer] > 0
    }

    /// Gives the threads the next steps of the jobs whose turn it is.
    fn start_steps(&mut self, cx: &mut Cx) {
        let threads = cx.copy_threads.count().clamp(1, THREADS.len());
        while let Some(thread) = (0..threads).min_by_key(|&thread| self.steps[thread])
            && self.steps[thread] < STEPS_PER_THREAD
            && let Some(id) = self.turns.front()
            && let Some(job) = self.jobs.get_mut(&id)
        {
            let step = job.on_host.split_front(STEP_BYTES);
            self.turns.charge(id, step.left);
            if job.on_host.left == 0 {
                self.turns.remove(id);
            }
            let then = Event::SumAdvanced { job: id, thread: Some(thread) };
            // SAFETY: the buffers are held until the job is over, which waits for its steps.
            cx.events.run_blocking(&THREADS[thread], then, move |_| unsafe { step.run() });
            job.running += 1;
            self.steps[thread] += 1;
        }
    }
}
