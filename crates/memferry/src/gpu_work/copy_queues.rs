//! The worker's copies on GPUs: for each context that its buffers are in, one queue for the copies among GPUs, and
//! one for each direction across the bus, so that all three run at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::device::{self, BusDirection, CopyList, CopyQueue, Device, GPU_THREAD, Gpu, Span, Supplies};
use crate::error::Error;
use crate::events::{Event, Events, Launcher, Pending, Wakeup};

/// A large kernel table is freed after one or two such periods unused.
const TABLE_PERIOD: Duration = Duration::from_secs(1);

struct Queue {
    gpu: Gpu,
    bus_direction: Option<BusDirection>,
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
        let list: Arc<CopyList> = list.into();
        let queue = self.queue_of(gpu, list.bus_direction());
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
        unsafe { self.queue_of(gpu, None).copies.hold(span, launcher) };
    }

    /// For the end of an application's call. A GPU that is busy loses nothing if the held copies wait for more.
    pub(crate) fn start_held_copies(&mut self, events: &mut Events) {
        for queue in &mut self.queues {
            queue.copies.start_if_idle();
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
                events.push(Event::Launched(launcher, result.map_err(Error::cuda)));
            }
            queue.fetch_supplies(events);
        }
        if self.in_flight == 0 && self.has_large_tables() {
            events.request(Wakeup::Sweep);
        }
        self.in_flight < before
    }

    /// Whether a GPU's copy engines would run dry unless somebody polls again soon.
    pub(crate) fn needs_feeding(&self) -> bool {
        self.queues.iter().any(|queue| queue.copies.needs_feeding())
    }

    pub(crate) fn handle_supplies(&mut self, context: u64, events: &mut Events) {
        for queue in self.queues.iter_mut().filter(|queue| queue.gpu.id() == context) {
            if let Some(supplies) = queue.supplies.as_ref().and_then(Pending::take) {
                queue.supplies = None;
                queue.copies.supply(supplies);
                queue.fetch_supplies(events);
            }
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

    fn queue_of(&mut self, gpu: Gpu, bus_direction: Option<BusDirection>) -> &mut Queue {
        let is_it = |queue: &Queue| queue.gpu.id() == gpu.id() && queue.bus_direction == bus_direction;
        if let Some(index) = self.queues.iter().position(is_it) {
            return &mut self.queues[index];
        }
        // A new context is a good time to drop the queues of those that have gone.
        let has_gone = |queue: &mut Queue| queue.copies.is_idle() && !queue.gpu.is_alive();
        self.queues.extract_if(.., has_gone).for_each(device::drop_when_idle);
        self.queues.push_mut(Queue { gpu, bus_direction, copies: gpu.queue(self.gpu_share), supplies: None })
    }
}
