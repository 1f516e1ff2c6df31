//! Byte streams.

use std::rc::Rc;

use super::{fence, submit};
use crate::abi::*;
use crate::ffi::status::{Result, StatusPointer};
use crate::memory::buffer::BounceBuffer;
use crate::memory::datatype;
use crate::state::call::{Call, Items};
use crate::state::descriptors::Descriptor;
use crate::state::ep::Ep;
use crate::state::outstanding::OpClass;
use crate::state::work::Work;
use crate::state::worker::Worker;

pub(crate) fn send(worker: &Worker, ep: &Ep, call: &Call, items: Items) -> Result<StatusPointer> {
    let payload = call.typed(items).source(worker.core())?;
    Ok(fence::send_message(worker, ep, call, OpClass::Transfer, items.address(), |connection| {
        Work::Send(connection.write(payload))
    }))
}

pub(crate) fn receive(worker: &Worker, ep: &Ep, call: &Call, items: Items) -> Result<StatusPointer> {
    let buffer = call.typed(items);
    let layout = buffer.destination()?;
    let payload = layout.receive_buffer()?;
    // A generic datatype cannot be unpacked in part, so it always waits for all its bytes.
    let waits_for_all = call.flags & UCP_STREAM_RECV_FLAG_WAITALL != 0 || datatype::is_generic(call.datatype);
    let unit = if waits_for_all { layout.size() as u64 } else { buffer.item_size().unwrap_or(1) };
    let work =
        ep.link.start(move |connection| Work::Read(connection.read_items(payload, unit.max(1)), layout));
    Ok(submit::submit(worker, call, work, Some((ep, OpClass::StreamReceive)), items.address()))
}

/// Takes what is left of the next send as a data descriptor, and returns its pointer and length. `None` if there is none.
///
/// This waits if the bytes are still with the sender, whose worker serves them without any call from its program.
pub(crate) fn receive_data(worker: &Worker, ep: &Ep) -> Result<Option<(Pointer, usize)>> {
    let next = ep.link.accepted().map(|connection| (connection.readable() as usize, connection));
    let Some((length @ 1.., connection)) = next else { return ep.failure().map_or(Ok(None), Err) };
    let buffer = connection.read_exact(BounceBuffer::new(length)?).wait()?.buffer;
    Ok(Some((worker.descriptors.insert(Descriptor::Copied(buffer, length)), length)))
}

/// The endpoints that have stream data to receive.
pub(crate) fn readable_eps(worker: &Worker) -> Vec<Rc<Ep>> {
    worker.eps.open_where(|ep| ep.link.accepted().is_some_and(|connection| connection.readable() > 0))
}
