//! The worker's copies on GPUs: one queue for each context that its buffers are in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::device::{self, CopyList, CopyQueue, Device, GPU_THREAD, Gpu, Span, Supplies};
use crate::error::Error;
use crate::events::{Event, Events, Launcher, Pending, Wakeup};

/// A large kernel table is freed after one or two such periods unused.
const TABLE_PERIOD: Duration = Duration::from_secs(1);

struct Queue {
    gpu: Gpu,
    copies: CopyQueue<Launcher>,
    supplies: Option<Pending<Supplies>>,
}

impl Queue {
    /// Has the GPU thread fetch whatever the next launch lacks.
    fn fetch_supplies(&mut self, events: &mut Events) {
        if let Some(need) = self.copies.take_need() {
            let supplied = Event::QueueSupplied { context: self.gpu.id() };
            self.supplies = Some(events.run_blocking(&GPU_THREAD, supplied, |_| need.fetch()));
        }
    }
}

pub(crate) struct CopyQueues {
    queues: Vec<Queue>,
    /// The percentage of a GPU that our kernels may take.
    gpu_share: u8,
    /// Copies whose `Event::Launched` is still to come.
    in_flight: usize,
    tables_checked: Option<Instant>,
}

impl CopyQueues {
    pub(crate) fn new(gpu_share: u8) -> Self {
        Self { queues: Vec::new(), gpu_share, in_flight: 0, tables_checked: None }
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
        launcher: Launcher,
        events: &mut Events,
    ) {
        self.in_flight += 1;
        let queue = self.queue_of(gpu);
        // SAFETY: the caller vouches for the ranges.
        unsafe { queue.copies.submit(list, launcher) };
        queue.fetch_supplies(events);
    }

    /// Like `launch`, for a short copy that a kernel can make. It is held back, so that others can share its launch.
    ///
    /// # Safety
    ///
    /// As for `launch`.
    pub(crate) unsafe fn launch_with_others(&mut self, gpu: Gpu, span: Span, launcher: Launcher) {
        self.in_flight += 1;
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.queue_of(gpu).copies.hold(span, launcher) };
    }

    /// For the end of an application's call. A GPU that is busy loses nothing if the held copies wait for more.
    pub(crate) fn start_held_copies(&mut self, events: &mut Events) {
        for queue in &mut self.queues {
            queue.copies.start_if_idle();
            queue.fetch_supplies(events);
        }
    }

    /// Returns whether any copy has finished.
    pub(crate) fn poll(&mut self, events: &mut Events) -> bool {
        let before = self.in_flight;
        for queue in &mut self.queues {
            while let Some((launcher, result)) = queue.copies.poll() {
                self.in_flight -= 1;
                events.push(Event::Launched(launcher, result.map_err(Error::cuda)));
            }
            queue.fetch_supplies(events);
        }
        if self.in_flight == 0 && self.has_large_tables() {
            events.request(Wakeup::Sweep);
        }
        self.in_flight < before
    }

    pub(crate) fn handle_supplies(&mut self, context: u64, events: &mut Events) {
        if let Some(queue) = self.queues.iter_mut().find(|queue| queue.gpu.id() == context)
            && let Some(supplies) = queue.supplies.take().and_then(|pending| pending.take())
        {
            queue.copies.supply(supplies);
            queue.fetch_supplies(events);
        }
    }

    /// Frees the large tables that have gone unused, and returns whether any is left.
    pub(crate) fn sweep(&mut self, now: Instant) -> bool {
        if self.tables_checked.is_none_or(|checked| now - checked >= TABLE_PERIOD) {
            self.tables_checked = Some(now);
            let unused: Vec<_> =
                self.queues.iter_mut().flat_map(|queue| queue.copies.take_unused_tables()).collect();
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
        self.queues.iter().any(|queue| queue.copies.has_large_tables())
    }

    fn queue_of(&mut self, gpu: Gpu) -> &mut Queue {
        if let Some(index) = self.queues.iter().position(|queue| queue.gpu.id() == gpu.id()) {
            return &mut self.queues[index];
        }
        // A new context is a good time to drop the queues of those that have gone.
        let has_gone = |queue: &mut Queue| queue.copies.is_idle() && !queue.gpu.is_alive();
        self.queues.extract_if(.., has_gone).for_each(device::drop_when_idle);
        self.queues.push_mut(Queue { gpu, copies: gpu.queue(self.gpu_share), supplies: None })
    }
}
