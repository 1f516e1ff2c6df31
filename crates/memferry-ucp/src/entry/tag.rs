//! `ucp_tag_*`.

use std::ffi::c_int;

use memferry::{Envelope, Filter, Message};

use super::locked::{with_ep, with_worker};
use crate::abi::*;
use crate::ffi::args::{Handle, Out};
use crate::ffi::guard::guard;
use crate::ffi::status::{Status, StatusPointer};
use crate::ops::tag;
use crate::state::call::{BufferArg, Call, Items, Params};
use crate::state::completion::ResultKind;
use crate::state::ep::Ep;
use crate::state::worker::Worker;

/// What a probe returns for a message that it leaves in the queue. The program may only compare it with null.
const STILL_QUEUED: Pointer = std::ptr::dangling_mut();

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nbx(
    ep: Handle<Ep>,
    buffer: BufferArg,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPointer {
    let call = move || Call::new(&params, ResultKind::StatusOnly);
    with_ep(ep, move |worker, ep| tag::send(worker, ep, call, Items { buffer, count }, tag))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nbx(
    ep: Handle<Ep>,
    buffer: BufferArg,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPointer {
    let call = Call::new(&params, ResultKind::StatusOnly);
    with_ep(ep, |worker, ep| tag::send_sync(worker, ep, &call, Items { buffer, count }, tag))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nbx(
    worker: Handle<Worker>,
    buffer: BufferArg,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> StatusPointer {
    let call = move || Call::new(&params, ResultKind::TagAndLength);
    with_worker(worker, move |worker| Ok(tag::receive(worker, call, Items { buffer, count }, tag, mask)))
}

/// Takes no lock of the worker's, because it uses only the core, which has its own.
#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: Handle<Worker>,
    tag: u64,
    mask: u64,
    removes: c_int,
    out: Out<ucp_tag_recv_info_t>,
) -> Pointer {
    guard(|| {
        let filter = Filter::tag(tag).mask(mask);
        let report = |envelope: &Envelope| {
            out.set(ucp_tag_recv_info_t { sender_tag: envelope.tag, length: envelope.length as usize })
        };
        let message = if removes == 0 {
            worker.core().probe(filter).inspect(report).map(|_| STILL_QUEUED)
        } else {
            let message = worker.core().claim(filter).inspect(|message| report(message.envelope()));
            message.map(|message| Handle::boxed(message).pointer())
        };
        Ok(message.unwrap_or_default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_msg_recv_nbx(
    worker: Handle<Worker>,
    buffer: BufferArg,
    count: usize,
    message: Handle<Message>,
    params: Params,
) -> StatusPointer {
    receive_probed(worker, &Call::new(&params, ResultKind::TagAndLength), Items { buffer, count }, message)
}

pub(super) fn receive_probed(
    worker: Handle<Worker>,
    call: &Call,
    items: Items,
    message: Handle<Message>,
) -> StatusPointer {
    with_worker(worker, |worker| {
        let was_removed = message.pointer() != STILL_QUEUED;
        // SAFETY: any other handle is null or came from a probe that removed its message, and the program gives it up.
        let message = was_removed.then(|| unsafe { message.into_box() }).flatten();
        let message = message
            .ok_or_else(|| Status::invalid("only a message that its probe removed can be received"))?;
        tag::receive_message(worker, call, items, *message)
    })
}
