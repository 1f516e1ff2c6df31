//! Tagged messages.

use std::ffi::c_int;

use memferry::{Filter, Message};

use crate::abi::*;
use crate::call::{Buffer, Call, Items, Params, Tells};
use crate::datatype::Data;
use crate::endpoint::Ep;
use crate::ffi::{Handle, Out, guard, quietly};
use crate::operation::{Role, Work};
use crate::request::{Ending, Request};
use crate::status::{Result, Status, StatusPointer};
use crate::worker::Worker;

/// The call is made inside the guard, where what is not needed of it is never worked out.
#[inline(always)]
pub(crate) fn send(
    ep: Handle<Ep>,
    items: Items,
    tag: u64,
    call: impl Fn() -> Call,
    is_synchronous: bool,
) -> StatusPointer {
    guard(move || {
        let _lock = ep.worker.lock();
        let contiguous = call().place(items).contiguous().filter(|_| !is_synchronous);
        let Some((memory, endpoint)) = contiguous.and_then(|memory| Some((memory, ep.for_sending()?))) else {
            return send_any(ep, items, tag, &call(), is_synchronous);
        };
        let request = endpoint.send(Data::Programs(memory), tag);
        drop(endpoint);
        if !request.peek() {
            return Ok(ep.worker.start(
                &call(),
                Work::Send(request),
                Some((&ep, Role::Message)),
                items.0.pointer(),
            ));
        }
        let ending = match request.wait() {
            Ok(done) => Ending::from(&done),
            Err(failure) => failure.error.into(),
        };
        Ok(ep.worker.conclude(&call(), ending))
    })
}

#[inline(never)]
fn send_any(
    ep: Handle<Ep>,
    items: Items,
    tag: u64,
    call: &Call,
    is_synchronous: bool,
) -> Result<StatusPointer> {
    let data = call.place(items).source(ep.worker.core())?;
    Ok(ep.send(call, (Role::Message, items.0.pointer()), move |endpoint| {
        Work::Send(if is_synchronous { endpoint.send_sync(data, tag) } else { endpoint.send(data, tag) })
    }))
}

#[inline(always)]
pub(crate) fn receive(
    worker: Handle<Worker>,
    items: Items,
    tag: u64,
    mask: u64,
    call: impl Fn() -> Call,
) -> StatusPointer {
    guard(move || {
        let (_lock, filter) = (worker.lock(), Filter::tag(tag).mask(mask));
        Ok(match call().place(items).contiguous() {
            Some(memory) if !call().has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) => worker.post(memory, filter, call),
            _ => receive_any(&worker, items, filter, &call()),
        })
    })
}

#[inline(never)]
fn receive_any(worker: &Worker, items: Items, filter: Filter<'_>, call: &Call) -> StatusPointer {
    let spread = call.place(items).destination();
    let work =
        spread.and_then(|spread| Ok(Work::Receive(worker.core().recv(spread.buffer()?, filter), spread)));
    worker.start(call, work.unwrap_or_else(Work::Ended), None, items.0.pointer())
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
    send(ep, (buffer, count), tag, move || Call::new(&params, Tells::Nothing), false)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nbx(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPointer {
    send(ep, (buffer, count), tag, move || Call::new(&params, Tells::Nothing), true)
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
    receive(worker, (buffer, count), tag, mask, move || Call::new(&params, Tells::TagAndLength))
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
