//! The process's threads for long copies. They start when there is work, and exit when there has been none for a while.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::fork::PerProcess;
use super::process::with_signals_blocked;

/// A thread polls this long for its next task before it sleeps. Waking takes about as long as a task does.
const SPIN: Duration = Duration::from_micros(200);
/// A sleeping thread waits this long for a task before it exits.
const LINGER: Duration = Duration::from_millis(500);

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_tasks: Condvar,
    /// The length of `State::tasks`, for the threads that poll.
    queued: AtomicUsize,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    threads: usize,
    /// The threads that are running a task, and those that are asleep. The rest are polling.
    busy: usize,
    asleep: usize,
}

static SHARED: PerProcess<Shared> = PerProcess::new();

/// One worker's use of the threads.
pub(crate) struct ThreadPool {
    size: usize,
    /// Where new threads may run. They must not inherit the affinity of a polling thread that is bound to one core.
    cpus: Option<CpuSet>,
}

impl ThreadPool {
    /// Grows the pool to at most `size` threads, on the processors that the calling thread may use now.
    pub(crate) fn new(size: usize) -> Self {
        Self { size, cpus: sched_getaffinity(None).ok() }
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// Queues a task. If the process can start no thread at all, the caller runs it.
    pub(crate) fn run(&self, task: impl FnOnce() + Send + 'static) {
        let mut state = lock();
        let has_free_thread = state.tasks.len() < state.threads - state.busy;
        if !has_free_thread && state.threads < self.size && self.start_thread() {
            state.threads += 1;
        }
        if state.threads == 0 {
            drop(state);
            return task();
        }
        state.tasks.push_back(Box::new(task));
        SHARED.queued.store(state.tasks.len(), Relaxed);
        let polling = state.threads - state.busy - state.asleep;
        if state.asleep > 0 && state.tasks.len() > polling {
            drop(state);
            SHARED.has_tasks.notify_one();
        }
    }

    fn start_thread(&self) -> bool {
        let cpus = self.cpus;
        let main = move || {
            if let Some(cpus) = cpus {
                // If the cpuset has shrunk since, the inherited affinity will do.
                let _ = sched_setaffinity(None, &cpus);
            }
            while let Some(task) = next_task() {
                // Whoever waits for a task learns of its panic, and the other tasks still run.
                let _ = catch_unwind(AssertUnwindSafe(task));
                lock().busy -= 1;
            }
        };
        with_signals_blocked(|| std::thread::Builder::new().name("memferry-copy".into()).spawn(main)).is_ok()
    }
}

fn lock() -> MutexGuard<'static, State> {
    SHARED.state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for a task and counts the thread as busy, or else counts it as gone.
fn next_task() -> Option<Task> {
    let began = Instant::now();
    let mut state = loop {
        let is_spin_over = began.elapsed() >= SPIN;
        if is_spin_over || SHARED.queued.load(Relaxed) > 0 {
            let state = lock();
            if is_spin_over || !state.tasks.is_empty() {
                break state;
            }
        }
        std::thread::yield_now();
    };
    state.asleep += 1;
    let waited = SHARED.has_tasks.wait_timeout_while(state, LINGER, |state| state.tasks.is_empty());
    (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
    state.asleep -= 1;
    let task = state.tasks.pop_front();
    SHARED.queued.store(state.tasks.len(), Relaxed);
    match task {
        Some(_) => state.busy += 1,
        None => state.threads -= 1,
    }
    task
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::sync::{Arc, Barrier};

    use super::*;

    #[test]
    fn tasks_run_side_by_side_and_outlive_one_that_panics() {
        let pool = ThreadPool::new(3);
        pool.run(|| panic!("this task panics on purpose"));
        let barrier = Arc::new(Barrier::new(3));
        let (sender, receiver) = channel();
        for _ in 0..3 {
            let (barrier, sender) = (barrier.clone(), sender.clone());
            pool.run(move || sender.send(barrier.wait().is_leader()).unwrap());
        }
        assert_eq!(receiver.iter().take(3).filter(|&is_leader| is_leader).count(), 1);
    }
}
