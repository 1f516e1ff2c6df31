//! The worker's copies on GPUs.
//!
//! Each context has queues for the copies among GPUs and for each direction across the bus, so that all three run at
//! once. A launch cannot be interrupted, so each of the three has a second, *express* queue for short and urgent jobs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fair_copy_queue::FairCopyQueue;
use crate::device::{self, BusDirection, CopyList, Device, GPU_THREAD, Gpu, Span, Supplies};
use crate::events::{Event, Events, Launcher, Pending, Wakeup};
use crate::protocol::fair_queue::Flow;

/// How often the kernel's large tables are checked. One that was not used between two checks is freed.
const TABLE_PERIOD: Duration = Duration::from_secs(1);
/// A job of up to this size takes the express queue, as does one with a positive priority.
const EXPRESS_BYTES: u64 = 4 << 20;

/// Which of a context's queues a copy takes. All copies of a job take the same one, and so finish in order.
#[derive(Clone, Copy, PartialEq, Eq)]
struct QueueKind {
    bus_direction: Option<BusDirection>,
    is_express: bool,
}

struct Queue {
    gpu: Gpu,
    kind: QueueKind,
    copies: FairCopyQueue,
    supplies: Option<Pending<Supplies>>,
}

impl Queue {
    /// Has the GPU thread fetch whatever the queue lacks, or wait for its stream after an error.
    fn fetch_supplies(&mut self, events: &mut Events) {
        if let Some(need) = self.copies.stream.take_need() {
            let supplied = Event::QueueSupplied { context: self.gpu.id() };
            self.supplies = Some(events.run_blocking(&GPU_THREAD, supplied, |_| need.fetch()));
        }
    }
}

pub(crate) struct CopyQueues {
    queues: Vec<Queue>,
    /// The percentage of a GPU that our kernels may take.
    gpu_share: u8,
    engine_threshold: Option<u64>,
    /// Copies whose `Event::Launched` is still to come.
    in_flight: usize,
    tables_checked: Option<Instant>,
}

impl CopyQueues {
    pub(crate) fn new(gpu_share: u8, engine_threshold: Option<u64>) -> Self {
        Self { queues: Vec::new(), gpu_share, engine_threshold, in_flight: 0, tables_checked: None }
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// Queues copies. `Event::Launched` follows.
    ///
    /// # Safety
    ///
    /// The list's ranges must stay valid until then.
    pub(crate) unsafe fn launch(
        &mut self,
        gpu: Gpu,
        list: impl Into<Arc<CopyList>>,
        flow: Flow,
        launcher: Launcher,
        events: &mut Events,
    ) {
        self.in_flight += 1;
        let list: Arc<CopyList> = list.into();
        let is_express = flow.bytes <= EXPRESS_BYTES || flow.priority > 0;
        let queue = self.queue_of(gpu, QueueKind { bus_direction: list.bus_direction(), is_express });
        // SAFETY: the caller vouches for the ranges.
        unsafe { queue.copies.submit(list, flow, launcher) };
        queue.fetch_supplies(events);
    }

    /// Like `launch`, for a short copy that a kernel can make. It is held back, so that others can share its launch.
    ///
    /// # Safety
    ///
    /// As for `launch`.
    pub(crate) unsafe fn launch_with_others(&mut self, gpu: Gpu, span: Span, launcher: Launcher) {
        self.in_flight += 1;
        let queue = self.queue_of(gpu, QueueKind { bus_direction: None, is_express: true });
        // SAFETY: the caller vouches for the ranges.
        unsafe { queue.copies.hold(span, launcher) };
    }

    /// Starts the held copies of each idle queue, at the end of an application's call. A queue that is busy loses
    /// nothing if its held copies wait for more.
    pub(crate) fn start_held_copies(&mut self, events: &mut Events) {
        for queue in &mut self.queues {
            queue.copies.stream.start_if_idle();
            queue.fetch_supplies(events);
        }
    }

    /// Reports at most one finished copy of each queue, so that its peer hears of it without delay. Returns whether there
    /// was any.
    pub(crate) fn poll(&mut self, events: &mut Events) -> bool {
        let before = self.in_flight;
        for queue in &mut self.queues {
            if let Some((launcher, result)) = queue.copies.poll() {
                self.in_flight -= 1;
                events.push(Event::Launched(launcher, result));
            }
            queue.fetch_supplies(events);
        }
        if self.in_flight == 0 && self.has_large_tables() {
            events.request(Wakeup::Sweep);
        }
        self.in_flight < before
    }

    /// Whether a GPU's copy engines would run dry unless somebody polls again soon.
    pub(crate) fn has_batch_to_submit(&self) -> bool {
        self.queues.iter().any(|queue| queue.copies.stream.has_batch_to_submit())
    }

    pub(crate) fn handle_supplies(&mut self, context: u64, events: &mut Events) {
        for queue in self.queues.iter_mut().filter(|queue| queue.gpu.id() == context) {
            if let Some(supplies) = queue.supplies.as_ref().and_then(Pending::take) {
                queue.supplies = None;
                queue.copies.stream.supply(supplies);
                queue.fetch_supplies(events);
            }
        }
    }

    /// Frees the large tables that have gone unused, and returns whether any is left.
    pub(crate) fn sweep(&mut self, now: Instant) -> bool {
        if self.tables_checked.is_none_or(|checked| now - checked >= TABLE_PERIOD) {
            self.tables_checked = Some(now);
            let unused: Vec<_> =
                self.queues.iter_mut().flat_map(|queue| queue.copies.stream.take_unused_tables()).collect();
            if !unused.is_empty() {
                device::drop_when_idle(unused);
            }
        }
        self.has_large_tables()
    }

    /// Frees the streams and tables of a worker that has stopped.
    pub(crate) fn clear(&mut self) {
        self.queues.drain(..).for_each(device::drop_when_idle);
    }

    fn has_large_tables(&self) -> bool {
        self.queues.iter().any(|queue| queue.copies.stream.has_large_tables())
    }

    fn queue_of(&mut self, gpu: Gpu, kind: QueueKind) -> &mut Queue {
        let is_wanted = |queue: &Queue| queue.gpu.id() == gpu.id() && queue.kind == kind;
        if let Some(index) = self.queues.iter().position(is_wanted) {
            return &mut self.queues[index];
        }
        // A new context is a good time to drop the queues of those that have gone.
        let has_gone = |queue: &mut Queue| queue.copies.stream.is_idle() && !queue.gpu.is_alive();
        self.queues.extract_if(.., has_gone).for_each(device::drop_when_idle);
        let mut stream = gpu.queue(self.gpu_share);
        stream.set_engine_threshold(self.engine_threshold);
        let copies = FairCopyQueue::new(stream, kind.bus_direction);
        self.queues.push_mut(Queue { gpu, kind, copies, supplies: None })
    }
}
