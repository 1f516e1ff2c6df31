//! Byte streams.

use std::ffi::c_uint;

use crate::abi::*;
use crate::active::Held;
use crate::call::{Buffer, Call, Items, Params, Tells};
use crate::datatype::Scratch;
use crate::endpoint::Ep;
use crate::ffi::{Handle, Out, guard, quietly};
use crate::operation::{Role, Work};
use crate::status::{Status, StatusPointer};
use crate::worker::Worker;

pub(crate) fn send(ep: Handle<Ep>, items: Items, call: &Call) -> StatusPointer {
    guard(|| {
        let _lock = ep.worker.lock();
        let data = call.place(items).source(ep.worker.core())?;
        Ok(ep.send(call, (Role::Owed, items.0.pointer()), |endpoint| Work::Send(endpoint.write(data))))
    })
}

pub(crate) fn receive(ep: Handle<Ep>, items: Items, length: Pointer, call: Call) -> StatusPointer {
    guard(|| {
        let (_lock, place) = (ep.worker.lock(), call.place(items));
        let spread = place.destination()?;
        // A generic datatype cannot be unpacked in part.
        let waits_for_all = call.flags & UCP_STREAM_RECV_FLAG_WAITALL != 0
            || call.datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC;
        let (data, unit) = (
            spread.buffer()?,
            if waits_for_all { spread.size() as u64 } else { place.item_size().unwrap_or(1) },
        );
        let work = ep.work(move |endpoint| Work::Fill(endpoint.read_items(data, unit.max(1)), spread));
        let mut call = call;
        call.told_at = length;
        Ok(ep.worker.start(&call, work, Some((&ep, Role::Read)), items.0.pointer()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_send_nbx(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> StatusPointer {
    send(ep, (buffer, count), &Call::new(&params, Tells::Nothing))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_nbx(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    length: Pointer,
    params: Params,
) -> StatusPointer {
    receive(ep, (buffer, count), length, Call::new(&params, Tells::Length))
}

/// It gives what is left of one send. If that is still with the sender, fetching it needs nothing of its program.
#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(ep: Handle<Ep>, out: Out<usize>) -> StatusPointer {
    guard(|| {
        let _lock = ep.worker.lock();
        let next = ep.endpoint().map(|endpoint| (endpoint.readable() as usize, endpoint));
        let Some((length @ 1.., endpoint)) = next else {
            return Ok(ep.failure.get().unwrap_or(Status::OK).into());
        };
        let scratch = endpoint.read_exact(Scratch::new(length, Scratch::ALIGNMENT)?).wait()?.buffer;
        out.set(length);
        Ok(StatusPointer(ep.worker.active.hold(Held::Copied(scratch, length))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(ep: Handle<Ep>, data: Pointer) {
    quietly(|| {
        let _lock = ep.worker.lock();
        ep.worker.active.take(data);
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_worker_poll(
    worker: Handle<Worker>,
    list: *mut ucp_stream_poll_ep_t,
    room: usize,
    _flags: c_uint,
) -> isize {
    guard(|| {
        let (_lock, eps) = (worker.lock(), worker.eps.borrow());
        let ready = eps.values().filter(|ep| ep.endpoint().is_some_and(|endpoint| endpoint.readable() > 0));
        let mut count = 0;
        for ep in ready.take(room) {
            let entry = ucp_stream_poll_ep_t {
                ep: ep.handle(),
                user_data: ep.user_data.get(),
                flags: 0,
                reserved: [0; 16],
            };
            // SAFETY: the program has room for that many.
            unsafe { list.offset(count).write(entry) };
            count += 1;
        }
        Ok(count)
    })
}
