//! The older forms of calls, from `ucp_compat.h`.

use std::ffi::c_uint;

use crate::abi::*;
use crate::active::{self, Handler};
use crate::call::{Buffer, Call, Tells};
use crate::datatype::BYTES;
use crate::endpoint::Ep;
use crate::ffi::{Handle, guard, quietly};
use crate::request::Request;
use crate::rma::{self, Direction, Target};
use crate::status::{Status, StatusPointer};
use crate::worker::Worker;
use crate::{atomic, flush, stream, tag};

type Key = Handle<crate::key::RemoteKey>;
type Told = Option<Callback>;

fn sending(datatype: u64, callback: Told) -> Call {
    Call::old(datatype, callback, Tells::Nothing)
}

fn plain() -> Call {
    sending(BYTES, None)
}

fn with(mut call: Call, change: impl FnOnce(&mut Call)) -> Call {
    change(&mut call);
    call
}

/// These always return a request.
fn receiving(datatype: u64, callback: Told) -> Call {
    with(Call::old(datatype, callback, Tells::TagAndLength), |call| {
        call.attributes = UCP_OP_ATTR_FLAG_NO_IMM_CMPL
    })
}

/// Only a flush tells of its end.
fn forget(started: StatusPointer) -> Status {
    // SAFETY: an operation of ours has just returned it.
    quietly(|| unsafe { Request::at(started) }.map_or((), |request| request.release(false)));
    started.status()
}

/// The endpoint is asked for its worker first, because the operation may close it.
fn block(ep: Handle<Ep>, start: impl FnOnce() -> StatusPointer) -> Status {
    guard(|| {
        let worker = ep.worker;
        Ok(worker.wait(start()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nb(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: Told,
) -> StatusPointer {
    tag::send(ep, (buffer, count), tag, || sending(datatype, callback), false)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nb(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: Told,
) -> StatusPointer {
    tag::send(ep, (buffer, count), tag, || sending(datatype, callback), true)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nbr(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    request: Pointer,
) -> Status {
    tag::send(
        ep,
        (buffer, count),
        tag,
        || with(sending(datatype, None), |call| call.request = request),
        false,
    )
    .status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nb(
    worker: Handle<Worker>,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    callback: Told,
) -> StatusPointer {
    tag::receive(worker, (buffer, count), tag, mask, || receiving(datatype, callback))
}

/// The request tells how it went.
#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nbr(
    worker: Handle<Worker>,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    request: Pointer,
) -> Status {
    let call = with(receiving(datatype, None), |call| call.request = request);
    tag::receive(worker, (buffer, count), tag, mask, || call)
        .status()
        .into_result()
        .err()
        .unwrap_or(Status::OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_msg_recv_nb(
    worker: Handle<Worker>,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    message: Handle<memferry::Message>,
    callback: Told,
) -> StatusPointer {
    tag::receive_probed(worker, (buffer, count), message, &receiving(datatype, callback))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: Handle<Worker>,
    id: u16,
    callback: Option<OldActiveCallback>,
    argument: Pointer,
    _flags: u32,
) -> Status {
    active::set_handler(worker, id.into(), callback.map(Handler::Old), argument)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_send_nb(
    ep: Handle<Ep>,
    id: u16,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    callback: Told,
    flags: c_uint,
) -> StatusPointer {
    let flags = flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER;
    active::send(
        ep,
        id.into(),
        &[],
        (buffer, count),
        &with(sending(datatype, callback), |call| call.flags = flags),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_send_nb(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    callback: Told,
    _flags: c_uint,
) -> StatusPointer {
    stream::send(ep, (buffer, count), &sending(datatype, callback))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_nb(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    datatype: u64,
    callback: Told,
    length: Pointer,
    flags: c_uint,
) -> StatusPointer {
    let call = with(Call::old(datatype, callback, Tells::Length), |call| call.flags = flags);
    stream::receive(ep, (buffer, count), length, call)
}

macro_rules! transfers {
    ($($direction:ident: $with_request:ident, $without:ident, $blocking:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $with_request(ep: Handle<Ep>, buffer: Buffer, length: usize, address: u64, key: Key, callback: Told) -> StatusPointer {
            rma::transfer(ep, Direction::$direction, (buffer, length), Target(address, key), &sending(BYTES, callback))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $without(ep: Handle<Ep>, buffer: Buffer, length: usize, address: u64, key: Key) -> Status {
            forget($with_request(ep, buffer, length, address, key, None))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $blocking(ep: Handle<Ep>, buffer: Buffer, length: usize, address: u64, key: Key) -> Status {
            block(ep, || $with_request(ep, buffer, length, address, key, None))
        }
    )*};
}

transfers! {
    Put: ucp_put_nb, ucp_put_nbi, ucp_put;
    Get: ucp_get_nb, ucp_get_nbi, ucp_get;
}

/// The result is also what a compare-and-swap writes. A narrow operand is the low half, which comes first.
#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_fetch_nb(
    ep: Handle<Ep>,
    code: c_uint,
    mut operand: u64,
    result: Pointer,
    size: usize,
    address: u64,
    key: Key,
    callback: Told,
) -> StatusPointer {
    let code = match code {
        UCP_ATOMIC_FETCH_OP_FADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_FETCH_OP_SWAP => UCP_ATOMIC_OP_SWAP,
        UCP_ATOMIC_FETCH_OP_CSWAP => UCP_ATOMIC_OP_CSWAP,
        UCP_ATOMIC_FETCH_OP_FAND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_FETCH_OP_FOR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_FETCH_OP_FXOR => UCP_ATOMIC_OP_XOR,
        _ => c_uint::MAX,
    };
    let words = [(&raw mut operand).cast(), result];
    // SAFETY: the operand is long enough for either size, and the program keeps the result until the end.
    unsafe { atomic::start(ep, (code, size), words, Target(address, key), &sending(BYTES, callback)) }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    ep: Handle<Ep>,
    code: c_uint,
    operand: u64,
    size: usize,
    address: u64,
    key: Key,
) -> Status {
    let code = match code {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_FETCH_OP_FADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_FETCH_OP_FAND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_FETCH_OP_FOR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_FETCH_OP_FXOR,
        _ => c_uint::MAX,
    };
    let started = ucp_atomic_fetch_nb(ep, code, operand, std::ptr::null_mut(), size, address, key, None);
    forget(started).into_result().err().unwrap_or(Status::OK)
}

macro_rules! atomics {
    ($($word:ty: $add:ident, $fetch_add:ident, $swap:ident, $compare_swap:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $add(ep: Handle<Ep>, operand: $word, address: u64, key: Key) -> Status {
            ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, operand.into(), size_of::<$word>(), address, key)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $fetch_add(ep: Handle<Ep>, operand: $word, address: u64, key: Key, result: Pointer) -> Status {
            fetch(ep, (UCP_ATOMIC_FETCH_OP_FADD, operand), result, Target(address, key))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $swap(ep: Handle<Ep>, operand: $word, address: u64, key: Key, result: Pointer) -> Status {
            fetch(ep, (UCP_ATOMIC_FETCH_OP_SWAP, operand), result, Target(address, key))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $compare_swap(ep: Handle<Ep>, expected: $word, new: $word, address: u64, key: Key, result: Pointer) -> Status {
            // SAFETY: the program wants a word of this size written there.
            unsafe { crate::ffi::Out::at(result) }.set(new);
            fetch(ep, (UCP_ATOMIC_FETCH_OP_CSWAP, expected), result, Target(address, key))
        }
    )*};
}

fn fetch<W: Into<u64>>(
    ep: Handle<Ep>,
    (code, operand): (c_uint, W),
    result: Pointer,
    Target(address, key): Target,
) -> Status {
    block(ep, || ucp_atomic_fetch_nb(ep, code, operand.into(), result, size_of::<W>(), address, key, None))
}

atomics! {
    u32: ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32;
    u64: ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64;
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(ep: Handle<Ep>, _flags: c_uint, callback: Told) -> StatusPointer {
    flush::flush_ep(ep, &sending(BYTES, callback))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(ep: Handle<Ep>) -> Status {
    block(ep, || flush::flush_ep(ep, &plain()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(worker: Handle<Worker>, _flags: c_uint, callback: Told) -> StatusPointer {
    flush::flush_worker(worker, &sending(BYTES, callback))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: Handle<Worker>) -> Status {
    guard(|| Ok(worker.wait(flush::flush_worker(worker, &plain()))))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nb(ep: Handle<Ep>, mode: c_uint) -> StatusPointer {
    flush::close(ep, &plain(), mode == UCP_EP_CLOSE_MODE_FORCE)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_disconnect_nb(ep: Handle<Ep>) -> StatusPointer {
    flush::close(ep, &plain(), false)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_destroy(ep: Handle<Ep>) {
    block(ep, || ucp_disconnect_nb(ep));
}

/// UCX has never given one either.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: Pointer) -> Pointer {
    std::ptr::null_mut()
}
