//! Fences, flushes and closes: what waits for other operations.

use std::cell::Cell;
use std::rc::Rc;

use crate::abi::*;
use crate::call::{Call, Params, Tells};
use crate::endpoint::Ep;
use crate::ffi::{Handle, guard, status_of};
use crate::operation::{Role, Then, Work};
use crate::request::Request;
use crate::status::{Status, StatusPointer};
use crate::worker::Worker;

/// Each operation that it waits for holds a reference to it, and the last to let go ends it.
pub(crate) struct Barrier {
    request: Request,
    status: Cell<Status>,
    /// It is disconnected once it has been flushed.
    closing: Option<Rc<Ep>>,
    /// The peer's leaving first is no failure of a close.
    forgives_leaving: bool,
}

impl Barrier {
    fn note(&self, status: Status) {
        let is_forgiven =
            self.forgives_leaving && matches!(status.0, UCS_ERR_CONNECTION_RESET | UCS_ERR_CANCELED);
        if self.status.get() == Status::OK && !is_forgiven {
            self.status.set(status);
        }
    }
}

impl Worker {
    /// One operation that it waited for has ended.
    pub(crate) fn reach(&self, barrier: Rc<Barrier>, status: Option<Status>) {
        status.into_iter().for_each(|status| barrier.note(status));
        if let Some(Barrier { request, status, .. }) = self.pass(barrier) {
            request.complete(status.get().into());
        }
    }

    /// Gives it back if nothing holds it up any more.
    fn pass(&self, barrier: Rc<Barrier>) -> Option<Barrier> {
        let mut barrier = Rc::into_inner(barrier)?;
        let Some(ep) = barrier.closing.take() else { return Some(barrier) };
        let barrier = Rc::new(barrier);
        self.disconnect(&ep, &barrier, false);
        Rc::into_inner(barrier)
    }

    fn with_barrier(
        &self,
        call: &Call,
        (closing, forgives_leaving): (Option<Rc<Ep>>, bool),
        hold_up: impl FnOnce(&Rc<Barrier>),
    ) -> StatusPointer {
        let request = self.requests.request_for(call);
        let barrier = Rc::new(Barrier { request, status: Status::OK.into(), closing, forgives_leaving });
        hold_up(&barrier);
        let Some(Barrier { status, .. }) = self.pass(barrier) else { return request.pointer() };
        request.recycle();
        self.conclude(call, status.get().into())
    }

    fn await_work(&self, barrier: &Rc<Barrier>, work: Work, ep: &Ep) {
        match work.has_ended() {
            true => barrier.note(work.end(self.core()).status),
            false => self.track_for(barrier, work, ep),
        }
    }

    /// Of one endpoint, or of all.
    fn flush_into(&self, barrier: &Rc<Barrier>, only: Option<&Ep>, eps: &[Rc<Ep>]) {
        eps.iter().for_each(|ep| ep.submit_gathered());
        let is_closing = barrier.closing.is_some();
        if is_closing || eps.iter().any(|ep| ep.owed.get() > 0) {
            for (_, ep, role, operation) in self.operations.borrow_mut().of_eps() {
                let is_awaited = role.holds_up_a_flush() || (is_closing && role == Role::Message);
                if is_awaited && only.is_none_or(|only| only.handle() == ep.handle()) {
                    operation.barriers.push(barrier.clone());
                }
            }
        }
        for ep in eps {
            ep.unreported.take().into_iter().for_each(|status| barrier.note(status));
            // Programs flush a new endpoint to wait until it is connected.
            if ep.is_unflushed.take() || only.is_some() {
                self.await_work(barrier, ep.work(|endpoint| Work::Plain(endpoint.flush())), ep);
            }
        }
    }

    /// A shared connection stays for the other endpoints on it, ours and the peer's.
    fn disconnect(&self, ep: &Ep, barrier: &Rc<Barrier>, is_forced: bool) {
        let own_connection = ep.connection().filter(|_| ep.sockets.is_some());
        ep.leave();
        ep.abandon_wait();
        let mut to_cancel = Vec::new();
        for (token, owner, role, operation) in self.operations.borrow_mut().of_eps() {
            let ends = is_forced || own_connection.is_some() || role == Role::Read;
            if owner.handle() == ep.handle()
                && ends
                && !matches!(operation.then, Then::Nothing | Then::Resume)
            {
                operation.barriers.push(barrier.clone());
                to_cancel.push(token);
            }
        }
        to_cancel.into_iter().for_each(|token| _ = self.cancel(token));
        // Only a graceful close waits for the peer's word, which shows that all we sent has arrived.
        if let Some(close) =
            own_connection.map(|connection| connection.close()).filter(|_| !is_forced && ep.is_up())
        {
            self.await_work(barrier, Work::Plain(close), ep);
        }
    }
}

pub(crate) fn flush_ep(ep: Handle<Ep>, call: &Call) -> StatusPointer {
    guard(|| {
        let (worker, _lock, ep) = (ep.worker, ep.worker.lock(), ep.shared());
        Ok(worker.with_barrier(call, (None, false), |barrier| {
            worker.flush_into(barrier, Some(&ep), std::slice::from_ref(&ep))
        }))
    })
}

pub(crate) fn flush_worker(worker: Handle<Worker>, call: &Call) -> StatusPointer {
    guard(|| {
        let _lock = worker.lock();
        let is_busy =
            |ep: &&Rc<Ep>| ep.is_unflushed.get() || ep.owed.get() > 0 || ep.unreported.get().is_some();
        let eps: Vec<_> = worker.eps.borrow().values().filter(is_busy).cloned().collect();
        Ok(worker.with_barrier(call, (None, false), |barrier| worker.flush_into(barrier, None, &eps)))
    })
}

pub(crate) fn close(ep: Handle<Ep>, call: &Call, is_forced: bool) -> StatusPointer {
    guard(|| {
        let worker = ep.worker;
        let (_lock, ep) = (worker.lock(), ep.shared());
        ep.is_closed.set(true);
        worker.eps.borrow_mut().remove(&ep.handle());
        let is_forced = is_forced || ep.failure.get().is_some();
        worker.limit_close(ep.clone(), is_forced);
        Ok(worker.with_barrier(call, ((!is_forced).then(|| ep.clone()), true), |barrier| match is_forced {
            true => {
                ep.submit_gathered();
                worker.disconnect(&ep, barrier, true)
            }
            false => worker.flush_into(barrier, Some(&ep), std::slice::from_ref(&ep)),
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nbx(ep: Handle<Ep>, params: Params) -> StatusPointer {
    flush_ep(ep, &Call::new(&params, Tells::Nothing))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nbx(worker: Handle<Worker>, params: Params) -> StatusPointer {
    flush_worker(worker, &Call::new(&params, Tells::Nothing))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nbx(ep: Handle<Ep>, params: Params) -> StatusPointer {
    let call = Call::new(&params, Tells::Nothing);
    close(ep, &call, call.flags & UCP_EP_CLOSE_FLAG_FORCE != 0)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: Handle<Worker>) -> Status {
    status_of(|| {
        let _lock = worker.lock();
        worker.submit_gathered();
        for ep in worker.eps.borrow().values().filter(|ep| ep.owed.get() > 0) {
            ep.is_fenced.set(true);
            ep.fence_transfers();
        }
        Ok(())
    })
}
