//! Calls with `UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL`, which complete at once or are refused, whatever the peer is doing.
//!
//! Work that has started may need the peer before it lets go of its buffer. So a send or put starts on a copy of its bytes.
//! As on UCX, only short ones are taken, and the flag means nothing to a synchronous send or an atomic.

use memferry::{Done, Endpoint, Request};

use super::{fence, submit};
use crate::abi::UCS_ERR_NO_RESOURCE;
use crate::ffi::status::{Result, Status, StatusPointer};
use crate::memory::buffer::{BounceBuffer, Payload, host_bytes};
use crate::state::call::{Call, Items};
use crate::state::ep::Ep;
use crate::state::operations::OnFinish;
use crate::state::outstanding::OpClass;
use crate::state::work::Work;
use crate::state::worker::Worker;

pub(super) const REFUSED: Status = Status(UCS_ERR_NO_RESOURCE);
/// The longest send that may complete at once. UCX's own limit depends on the transport, and by default is at most this.
const MAX_LENGTH: usize = 8 << 10;
/// The core's default limit for inline messages. A longer message may still be with its sender.
const MAX_RECEIVED_LENGTH: u64 = 32 << 10;

pub(super) fn is_short_enough_to_receive(length: u64) -> bool {
    length <= MAX_RECEIVED_LENGTH
}

/// Passes a copy of a short message to `start`, and completes the call.
///
/// It is refused while the endpoint has a transfer pending, so that copies cannot pile up for a peer that is stopped.
pub(super) fn send(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    items: Items,
    start: impl FnOnce(&Endpoint, Payload) -> Request<Done<Payload>>,
) -> Result<StatusPointer> {
    let memory = call.typed(items).contiguous().filter(|memory| memory.len() <= MAX_LENGTH);
    // SAFETY: the program keeps its buffer readable during the call.
    let bytes = memory.and_then(|memory| unsafe { host_bytes(memory) });
    let (Some(bytes), Some(connection), true) = (bytes, fence::connection_for_message(ep), ep.is_idle())
    else {
        return Err(ep.failure().unwrap_or(REFUSED));
    };
    let work = Work::Send(start(&connection, Payload::Packed(BounceBuffer::copy_of(bytes)?)));
    drop(connection);
    if work.is_finished() {
        return Ok(submit::submit(worker, call, work, Some((ep, OpClass::Transfer)), items.address()));
    }
    submit::track(worker, work, OnFinish::Nothing, Some((ep, OpClass::Transfer)));
    Ok(submit::complete_now(worker, call, Status::OK.into()))
}
