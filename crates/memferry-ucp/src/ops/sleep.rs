//! Sleeping until a worker has something to progress. These functions take the worker's lock themselves.

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::{batching, upkeep};
use crate::abi::UCS_ERR_BUSY;
use crate::ffi::status::{Result, Status};
use crate::state::worker::Worker;

const BUSY: Status = Status(UCS_ERR_BUSY);

/// Prepares the worker's descriptor for a sleep. Fails with `UCS_ERR_BUSY` if the program must make progress first.
pub(crate) fn arm(worker: &Worker) -> Result<()> {
    let Some(_lock) = worker.lock_outside_burst() else {
        // The caller will try again at once, so the thread in the burst is given the processor first.
        std::thread::yield_now();
        return Err(BUSY);
    };
    batching::submit_all(worker);
    worker.wakeup.stop_timer();
    // The program may be waiting for a message that is behind many which it has not asked for yet.
    worker.core().lend_credit();
    if worker.wakeup.take_signal()
        || worker.polling.has_finished()
        || !worker.tasks.is_empty()
        || !worker.core().arm()
        || upkeep::connect_waiting(worker) > 0
    {
        return Err(BUSY);
    }
    worker.wakeup.mark_armed();
    upkeep::schedule(worker);
    Ok(())
}

/// Sleeps until the worker has something to progress, or is signalled.
pub(crate) fn wait_for_event(worker: &Worker) -> Result<()> {
    while arm(worker).is_ok() {
        match poll(&mut [PollFd::from_borrowed_fd(worker.wakeup.descriptor(), PollFlags::IN)], None) {
            Ok(_) => break,
            Err(Errno::INTR) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}
