//! Threads for the calls that may block, which must never run under a worker's lock.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use super::fork::PerProcess;
use super::process::with_signals_blocked;

/// An idle thread waits this long for another call before it exits.
const LINGER: Duration = Duration::from_millis(100);

/// Makes the kernel calls that can take long: registering memory with a NIC, and unmapping large buffers.
pub(crate) static HOST_THREAD: BlockingThread = BlockingThread::new("memferry-host");
/// Maps and unmaps shared memory. Those calls are short unless another thread has locked the address space, so they do
/// not queue behind the host thread's.
pub(crate) static MAPPING_THREAD: BlockingThread = BlockingThread::new("memferry-map");

/// A function that is told of a call that panicked: the name of its thread, and the panic's payload.
type PanicReporter = fn(&str, Box<dyn Any + Send>);

static PANIC_REPORTER: OnceLock<PanicReporter> = OnceLock::new();

/// Sets the function that logs panics. `logging` is built on this module, which therefore cannot call it directly.
pub(crate) fn report_panics_to(reporter: PanicReporter) {
    PANIC_REPORTER.get_or_init(|| reporter);
}

/// A token that shows that the caller holds no worker's lock. Every function that can block takes one.
pub(crate) struct MayBlock(());

impl MayBlock {
    /// The token for an application's thread in the public API, before it locks a worker.
    pub(crate) const OUTSIDE_LOCK: Self = Self(());
}

type Call = Box<dyn FnOnce(&MayBlock) + Send>;

/// Runs calls one at a time, in the order they were given. It is started when needed, and exits when idle.
pub(crate) struct BlockingThread {
    name: &'static str,
    /// Whether any call is queued or running, readable without the mutex.
    is_busy: AtomicBool,
    shared: PerProcess<Shared>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    has_calls: Condvar,
    is_idle: Condvar,
}

#[derive(Default)]
struct Queue {
    calls: VecDeque<Call>,
    /// The calls that are queued or running.
    unfinished: usize,
    has_thread: bool,
}

impl BlockingThread {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, is_busy: AtomicBool::new(false), shared: PerProcess::new() }
    }

    /// Queues a call. If the process can start no more threads, the caller runs it, which is slow but correct.
    pub(crate) fn run(&'static self, call: impl FnOnce(&MayBlock) + Send + 'static) {
        let mut queue = self.lock();
        queue.calls.push_back(Box::new(call));
        queue.unfinished += 1;
        self.is_busy.store(true, Relaxed);
        let had_thread = std::mem::replace(&mut queue.has_thread, true);
        drop(queue);
        if had_thread {
            return self.shared.has_calls.notify_one();
        }
        let thread = std::thread::Builder::new().name(self.name.into());
        if with_signals_blocked(|| thread.spawn(|| self.serve(LINGER))).is_err() {
            self.serve(Duration::ZERO);
        }
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }

    /// How many calls are queued or running.
    pub(crate) fn backlog(&self) -> usize {
        self.lock().unfinished
    }

    /// Waits until no call is queued or running. Returns false if `timeout` passed first.
    pub(crate) fn wait_until_idle(&self, timeout: Duration, _: &MayBlock) -> bool {
        let waited =
            self.shared.is_idle.wait_timeout_while(self.lock(), timeout, |queue| queue.unfinished > 0);
        let (queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        // A child of `fork` inherits the flag, but not the calls.
        self.is_busy.store(queue.unfinished > 0, Relaxed);
        queue.unfinished == 0
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.shared.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, linger: Duration) {
        let mut queue = self.lock();
        loop {
            let waited =
                self.shared.has_calls.wait_timeout_while(queue, linger, |queue| queue.calls.is_empty());
            (queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(call) = queue.calls.pop_front() else { break };
            drop(queue);
            // A panic must not stop the calls behind it.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| call(&MayBlock(()))))
                && let Some(report) = PANIC_REPORTER.get()
            {
                report(self.name, panic);
            }
            queue = self.lock();
            queue.unfinished -= 1;
            if queue.unfinished == 0 {
                self.is_busy.store(false, Relaxed);
                self.shared.is_idle.notify_all();
            }
        }
        queue.has_thread = false;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn calls_run_in_order_and_outlive_one_that_panics() {
        static THREAD: BlockingThread = BlockingThread::new("test");
        let (sender, receiver) = channel();
        for index in 0..100 {
            let sender = sender.clone();
            THREAD.run(move |_| {
                assert_ne!(index, 50, "this call panics on purpose");
                sender.send(index).unwrap();
            });
        }
        assert!(THREAD.wait_until_idle(Duration::from_secs(60), &MayBlock::OUTSIDE_LOCK));
        assert!(receiver.try_iter().eq((0..100).filter(|&index| index != 50)));
        assert!(!THREAD.is_busy());
    }
}
