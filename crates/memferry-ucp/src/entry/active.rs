//! `ucp_am_*`, and the function that installs a handler.

use std::ffi::c_uint;

use super::locked::{with_ep, with_worker};
use crate::abi::*;
use crate::ffi::args::Handle;
use crate::ffi::status::{Status, StatusPointer};
use crate::ops::active::{self, MAX_HEADER};
use crate::state::active::{Handler, HandlerCallback};
use crate::state::call::{BufferArg, Call, Items, Params};
use crate::state::completion::ResultKind;
use crate::state::ep::Ep;
use crate::state::worker::Worker;

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: Handle<Worker>,
    params: Fields<ucp_am_handler_param_t>,
) -> Status {
    with_worker(worker, |worker| {
        let Some((id, callback)) = params.id().get().zip(params.cb().get()) else {
            return Err(Status::invalid("a handler needs an id and a callback"));
        };
        let argument = params.arg().get().unwrap_or_default();
        let handler =
            callback.map(|callback| Handler { callback: HandlerCallback::Current(callback), argument });
        active::set_handler(worker, id, handler)?;
        Ok(Status::OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_send_nbx(
    ep: Handle<Ep>,
    id: c_uint,
    header: *const u8,
    header_length: usize,
    buffer: BufferArg,
    count: usize,
    params: Params,
) -> StatusPointer {
    with_ep(ep, |worker, ep| {
        let header = match header_length {
            0 => &[],
            _ if header.is_null() || header_length > MAX_HEADER => {
                return Err(Status::invalid(format_args!(
                    "a header must not be null, or have over {MAX_HEADER} bytes"
                )));
            }
            // SAFETY: the program has a header of that length for the duration of the call.
            _ => unsafe { std::slice::from_raw_parts(header, header_length) },
        };
        active::send(
            worker,
            ep,
            &Call::new(&params, ResultKind::StatusOnly),
            id,
            header,
            Items { buffer, count },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_recv_data_nbx(
    worker: Handle<Worker>,
    data: Pointer,
    buffer: BufferArg,
    count: usize,
    params: Params,
) -> StatusPointer {
    let call = Call::new(&params, ResultKind::Length);
    with_worker(worker, |worker| active::receive_data(worker, &call, data, Items { buffer, count }))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: Handle<Worker>, data: Pointer) {
    with_worker(worker, |worker| {
        worker.descriptors.remove(data);
        Ok(())
    })
}
