//! Sleeping until there is something to progress.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::{Errno, read, write};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::abi::*;
use crate::ffi::{Handle, Out, status_of};
use crate::status::{Result, Status};
use crate::worker::Worker;

/// How often a worker that sleeps looks at what no event announces.
pub(crate) const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const BUSY: Status = Status(UCS_ERR_BUSY);

pub(crate) struct Wakeup {
    /// Of the core's descriptor and the two below.
    poller: OwnedFd,
    signal: OwnedFd,
    timer: OwnedFd,
    /// A thread may be asleep, and nothing of ours is set to wake it.
    is_armed: Cell<bool>,
    is_timed: Cell<bool>,
}

impl Wakeup {
    pub(crate) fn new(core: &memferry::Worker, params: &Fields<ucp_worker_params_t>) -> Result<Self> {
        let (poller, signal) = (
            epoll::create(CreateFlags::CLOEXEC)?,
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        );
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let (data, readable) =
            (EventData::new_ptr(params.user_data().get().unwrap_or_default()), EventFlags::IN);
        epoll::add(&poller, core, data, readable)?;
        epoll::add(&poller, &signal, data, readable)?;
        epoll::add(&poller, &timer, data, readable)?;
        if let Some(theirs) = params.event_fd().get() {
            let is_edge = params.events().get().is_some_and(|events| events & UCP_WAKEUP_EDGE != 0);
            let theirs = Some(theirs).filter(|&theirs| theirs >= 0).ok_or(Errno::BADF)?;
            // SAFETY: the program's poller is open.
            let theirs = unsafe { BorrowedFd::borrow_raw(theirs) };
            epoll::add(theirs, &poller, data, if is_edge { readable | EventFlags::ET } else { readable })?;
        }
        Ok(Self { poller, signal, timer, is_armed: false.into(), is_timed: false.into() })
    }

    /// Any thread may call it, without the lock.
    fn signal(&self) {
        // It fails only when it is already set.
        let _ = write(&self.signal, &1u64.to_ne_bytes());
    }

    /// Wakes a thread that sleeps.
    #[inline]
    pub(crate) fn nudge(&self) {
        if self.is_armed.replace(false) {
            self.signal();
        }
    }

    /// The same, after a while.
    #[inline]
    pub(crate) fn nudge_after(&self, delay: Duration) {
        if self.is_armed.get() && !self.is_timed.replace(true) {
            self.set_timer(delay);
        }
    }

    /// Zero stops it.
    fn set_timer(&self, delay: Duration) {
        let it_value = Timespec { tv_sec: 0, tv_nsec: delay.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        if timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).is_err() {
            self.signal();
        }
    }

    /// What the timer was set for has been done.
    #[inline]
    pub(crate) fn stop_timer(&self) {
        if self.is_timed.replace(false) {
            self.set_timer(Duration::ZERO);
        }
    }
}

impl Worker {
    fn arm(&self) -> Result<()> {
        let (Some(_lock), wakeup) = (self.lock_unless_promised(), &self.wakeup) else {
            std::thread::yield_now();
            return Err(BUSY);
        };
        self.submit_gathered();
        wakeup.stop_timer();
        let was_signalled = read(&wakeup.signal, &mut [0; 8]).is_ok();
        if was_signalled
            || self.has_untaken_news.get()
            || !self.tasks.borrow().is_empty()
            || !self.core().arm()
        {
            return Err(BUSY);
        }
        wakeup.is_armed.set(true);
        self.time_expected();
        self.time_closes();
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: Handle<Worker>, out: Out<c_int>) -> Status {
    status_of(|| {
        out.set(worker.wakeup.poller.as_raw_fd());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: Handle<Worker>) -> Status {
    status_of(|| worker.arm())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: Handle<Worker>) -> Status {
    status_of(|| {
        worker.wakeup.signal();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: Handle<Worker>) -> Status {
    status_of(|| {
        while worker.arm().is_ok() {
            match poll(&mut [PollFd::new(&worker.wakeup.poller, PollFlags::IN)], None) {
                Err(Errno::INTR) => {}
                woken => return Ok(woken.map(drop)?),
            }
        }
        Ok(())
    })
}

/// It may return early, and the program then looks at the memory again.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: Pointer, _address: Pointer) {
    std::hint::spin_loop();
}
