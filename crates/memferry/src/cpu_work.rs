//! The worker's copies on the process's copy threads.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use crate::error::{Error, ErrorKind};
use crate::events::{Event, Events};
use crate::protocol::frame::JobError;
use crate::protocol::select::PathKind;
use crate::sys::thread_pool::ThreadPool;

/// More threads than this gain little, because a few already take most of one socket's memory bandwidth.
const MAX_AUTOMATIC_THREADS: usize = 7;

struct Task {
    kind: PathKind,
    token: u64,
    outcome: Receiver<Result<(), JobError>>,
}

/// Tasks run side by side, and are reported in the order they were started.
pub(crate) struct CopyThreads {
    pool: ThreadPool,
    running: VecDeque<Task>,
}

impl CopyThreads {
    /// Without a `count`, the number of threads is chosen from the processors that affinity and the cgroup's quota allow.
    pub(crate) fn new(count: Option<u8>) -> Self {
        let automatic = || automatic_count(std::thread::available_parallelism().map_or(1, usize::from));
        Self { pool: ThreadPool::new(count.map_or_else(automatic, usize::from)), running: VecDeque::new() }
    }

    /// The number of copy threads. With 0, movers copy on the thread that drives the worker.
    pub(crate) fn count(&self) -> usize {
        self.pool.size()
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Starts a bounded copy. `Event::TaskDone` follows, for the mover of this kind of path.
    pub(crate) fn start(
        &mut self,
        kind: PathKind,
        token: u64,
        copy: impl FnOnce() -> Result<(), JobError> + Send + 'static,
    ) {
        let (sender, outcome) = sync_channel(1);
        self.running.push_back(Task { kind, token, outcome });
        self.pool.run(move || drop(sender.send(copy())));
    }

    pub(crate) fn poll(&mut self, events: &mut Events) {
        while let Some(task) = self.running.front() {
            let outcome = match task.outcome.try_recv() {
                Ok(outcome) => outcome,
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Disconnected) => {
                    events.push(Event::Panicked);
                    Err(JobError::Failed(Error::new(ErrorKind::System, "a copy thread panicked")))
                }
            };
            events.push(Event::TaskDone(task.kind, task.token, outcome));
            self.running.pop_front();
        }
    }
}

/// Leaves room for a peer on the same processors, and for the thread that drives each side. A single copy thread would
/// be no faster than the driving thread, which does not copy beside it.
fn automatic_count(processors: usize) -> usize {
    match (processors / 2).saturating_sub(1) {
        0 | 1 => 0,
        count => count.min(MAX_AUTOMATIC_THREADS),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_workers_with_their_threads_fit_the_processors() {
        assert_eq!([1, 2, 4, 6, 8, 16, 256].map(automatic_count), [0, 0, 0, 2, 3, 7, 7]);
    }
}
