//! Tagged messages.

use std::ffi::c_int;

use memferry::{Filter, Message};

use crate::abi::*;
use crate::call::{Buffer, Call, Items, Params, Tells};
use crate::endpoint::Ep;
use crate::ffi::{Handle, Out, guard, quietly};
use crate::operation::{Role, Work};
use crate::request::{Ending, Request};
use crate::status::{Result, Status, StatusPointer};
use crate::worker::Worker;

#[inline]
pub(crate) fn send(
    ep: Handle<Ep>,
    items: Items,
    tag: u64,
    call: &Call,
    is_synchronous: bool,
) -> StatusPointer {
    guard(|| {
        let _lock = ep.worker.lock();
        let data = call.place(items).source(ep.worker.core())?;
        Ok(ep.send(call, (Role::Message, items.0.pointer()), move |endpoint| {
            Work::Send(if is_synchronous { endpoint.send_sync(data, tag) } else { endpoint.send(data, tag) })
        }))
    })
}

#[inline]
pub(crate) fn receive(
    worker: Handle<Worker>,
    items: Items,
    tag: u64,
    mask: u64,
    call: &Call,
) -> StatusPointer {
    guard(|| {
        let _lock = worker.lock();
        let work = call.place(items).destination().and_then(|spread| {
            Ok(Work::Receive(worker.core().recv(spread.buffer()?, Filter::tag(tag).mask(mask)), spread))
        });
        Ok(worker.start(call, work.unwrap_or_else(Work::Ended), None, items.0.pointer()))
    })
}

pub(crate) fn receive_message(message: Message, items: Items, call: &Call) -> Result<Work> {
    let spread = call.place(items).destination()?;
    Ok(Work::Receive(message.recv(spread.buffer()?), spread))
}

pub(crate) fn receive_probed(
    worker: Handle<Worker>,
    items: Items,
    message: Handle<Message>,
    call: &Call,
) -> StatusPointer {
    guard(|| {
        let _lock = worker.lock();
        let is_claimed = message.pointer() != STILL_QUEUED;
        // SAFETY: the program gives back what `ucp_tag_probe_nb` gave it.
        let message = is_claimed.then(|| unsafe { message.into_box() }).flatten();
        let message = message
            .ok_or_else(|| Status::invalid("only a message that its probe removed can be received"))?;
        Ok(worker.start(call, receive_message(*message, items, call)?, None, items.0.pointer()))
    })
}

/// What a probe that leaves its message gives.
const STILL_QUEUED: Pointer = std::ptr::dangling_mut();

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: Handle<Worker>,
    tag: u64,
    mask: u64,
    removes: c_int,
    out: Out<ucp_tag_recv_info_t>,
) -> Pointer {
    guard(|| {
        let (core, filter) = (worker.core(), Filter::tag(tag).mask(mask));
        let found = match removes {
            0 => core.probe(filter).map(|envelope| (envelope.tag, envelope.length, STILL_QUEUED)),
            _ => core.claim(filter).map(|message| {
                (message.envelope().tag, message.envelope().length, Handle::boxed(message).pointer())
            }),
        };
        found.iter().for_each(|&(tag, length, _)| out.set(Ending::moved(tag, length, None).info));
        Ok(found.map(|(.., message)| message).unwrap_or_default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nbx(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPointer {
    send(ep, (buffer, count), tag, &Call::new(&params, Tells::Nothing), false)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nbx(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPointer {
    send(ep, (buffer, count), tag, &Call::new(&params, Tells::Nothing), true)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nbx(
    worker: Handle<Worker>,
    buffer: Buffer,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> StatusPointer {
    receive(worker, (buffer, count), tag, mask, &Call::new(&params, Tells::TagAndLength))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_msg_recv_nbx(
    worker: Handle<Worker>,
    buffer: Buffer,
    count: usize,
    message: Handle<Message>,
    params: Params,
) -> StatusPointer {
    receive_probed(worker, (buffer, count), message, &Call::new(&params, Tells::TagAndLength))
}

/// Only a receive that has not matched can be cancelled. Its callback runs in this call.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: Handle<Worker>, request: Option<Request>) {
    quietly(|| {
        let _lock = worker.lock();
        if let Some(token) = request.and_then(Request::token).filter(|&token| worker.cancel(token)) {
            worker.finish(token);
        }
    });
}
