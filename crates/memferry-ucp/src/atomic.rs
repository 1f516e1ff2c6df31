//! Atomics.

use std::ffi::c_uint;

use memferry::{Atomic, Word};

use crate::abi::*;
use crate::call::{Buffer, Call, Params, Tells};
use crate::endpoint::Ep;
use crate::ffi::{Handle, Out, guard};
use crate::key::RemoteKey;
use crate::operation::Work;
use crate::order::RemoteAccess;
use crate::rma::Target;
use crate::status::{Result, Status, StatusPointer};

/// # Safety
///
/// The operand must be readable, and the reply be null or last until the operation has ended.
unsafe fn decode<W: Word>(code: c_uint, operand: Pointer, reply: Pointer) -> Result<(Atomic<W>, Out<W>)> {
    let read = |word: Pointer, what| match word.is_null() {
        // SAFETY: the caller vouches for both.
        false => Ok(unsafe { word.cast::<W>().read_unaligned() }),
        true => Err(Status::invalid(format_args!("this atomic needs {what}"))),
    };
    let operand = read(operand, "an operand")?;
    let atomic = match code {
        UCP_ATOMIC_OP_ADD => Atomic::Add(operand),
        UCP_ATOMIC_OP_AND => Atomic::And(operand),
        UCP_ATOMIC_OP_OR => Atomic::Or(operand),
        UCP_ATOMIC_OP_XOR => Atomic::Xor(operand),
        UCP_ATOMIC_OP_SWAP => Atomic::Swap(operand),
        UCP_ATOMIC_OP_CSWAP => Atomic::CompareSwap { expected: operand, new: read(reply, "a reply buffer")? },
        _ => return Err(Status::invalid("there is no such atomic operation")),
    };
    // SAFETY: the caller vouches for it.
    Ok((atomic, unsafe { Out::at(reply) }))
}

/// # Safety
///
/// As for `decode`, with words of `size` bytes on the host.
pub(crate) unsafe fn start(
    ep: Handle<Ep>,
    (code, size): (c_uint, usize),
    [operand, reply]: [Pointer; 2],
    target: Target,
    call: &Call,
) -> StatusPointer {
    guard(|| {
        let (_lock, at, origin) = (ep.worker.lock(), (target, size), (call, std::ptr::null_mut()));
        match size {
            4 => {
                // SAFETY: the caller vouches for the words.
                let (atomic, out) = unsafe { decode(code, operand, reply)? };
                ep.reach(at, RemoteAccess::Atomic(target.key()?.serial), origin, move |endpoint, word| {
                    Work::Narrow(endpoint.atomic(word, atomic), out)
                })
            }
            8 => {
                // SAFETY: the caller vouches for the words.
                let (atomic, out) = unsafe { decode(code, operand, reply)? };
                ep.reach(at, RemoteAccess::Atomic(target.key()?.serial), origin, move |endpoint, word| {
                    Work::Wide(endpoint.atomic(word, atomic), out)
                })
            }
            _ => Err(Status::invalid("an atomic works on one contiguous item of 4 or 8 bytes")),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_op_nbx(
    ep: Handle<Ep>,
    code: c_uint,
    operand: Buffer,
    count: usize,
    address: u64,
    key: Handle<RemoteKey>,
    params: Params,
) -> StatusPointer {
    guard(|| {
        let (call, reply) =
            (Call::new(&params, Tells::Nothing), params.reply_buffer().get().unwrap_or_default());
        let size = call.place((operand, count)).item_size().filter(|_| count == 1).unwrap_or(0);
        for word in [operand.pointer(), reply] {
            if crate::memory::memory_type_at(word.cast())? == UCS_MEMORY_TYPE_CUDA {
                return Err(Status::invalid("an atomic's operand and reply buffer must be in host memory"));
            }
        }
        // SAFETY: the program has words of that size there.
        Ok(unsafe {
            start(ep, (code, size as usize), [operand.pointer(), reply], Target(address, key), &call)
        })
    })
}
