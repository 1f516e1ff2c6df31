//! Puts and gets.

use memferry::{Buffer, Endpoint, Memory, Path, RemoteRegion, View};

use super::one_sided::{OneSided, Target, access_if_idle, report};
use super::{batching, fence, gathering, immediate, submit};
use crate::abi::*;
use crate::ffi::status::{Result, Status, StatusPointer};
use crate::memory::buffer::{Payload, host_bytes};
use crate::memory::datatype::BufferLayout;
use crate::state::batch::{Direction, Segment};
use crate::state::call::{Call, Items};
use crate::state::completion::Completion;
use crate::state::ep::Ep;
use crate::state::order::{Extent, RemoteAccess};
use crate::state::outstanding::OpClass;
use crate::state::work::Work;
use crate::state::worker::Worker;

#[inline]
fn access_of(direction: Direction, extent: Extent) -> RemoteAccess {
    match direction {
        Direction::Get => RemoteAccess::Get(extent),
        Direction::Put => RemoteAccess::Put(extent),
    }
}

/// Makes a short put or get through a mapping of the peer's memory, or returns `None` if that cannot be done at once.
///
/// This is a hot path, so it builds the [`Call`] as [`tag::send`](super::tag::send) does.
#[inline(always)]
pub(crate) fn transfer_at_once(
    worker: &Worker,
    ep: &Ep,
    call: impl Fn() -> Call,
    direction: Direction,
    items: Items,
    target: Target,
) -> Option<StatusPointer> {
    let local = call().typed(items).contiguous()?;
    if local.len() > gathering::MAX_LENGTH {
        return None;
    }
    let path = access_if_idle(
        ep,
        &target,
        local.len(),
        #[inline(always)]
        |connection, remote| {
            // SAFETY: UCP's contract makes the program keep its buffer for the operation.
            unsafe {
                match direction {
                    Direction::Put => connection.try_put(local, remote),
                    Direction::Get => connection.try_get(local, remote),
                }
            }
        },
    )?;
    ep.outstanding.set_streaming_puts(false);
    Some(submit::complete_now(worker, &call(), Completion::success(0, local.len() as u64, Some(path))))
}

/// Starts a put or a get, or adds it to the endpoint's batch.
#[inline(never)]
pub(crate) fn transfer(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    direction: Direction,
    items: Items,
    target: Target,
) -> Result<StatusPointer> {
    if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return transfer_or_refuse(worker, ep, call, direction, items, target);
    } else if matches!(direction, Direction::Put) && ep.link.is_holding() {
        gathering::wait_for_fence_if_many_held(worker, ep);
    }
    if let Some(local) = call.typed(items).contiguous().filter(|local| !local.is_empty() && ep.link.is_up()) {
        let key = target.key()?;
        let remote_offset = key.offset_of(target.address, local.len())?;
        let segment = Segment { local, memory_handle: call.memory_handle.get(), key, remote_offset };
        let access = access_of(direction, Extent::new(target.address, local.len()));
        if should_batch(call, &segment) {
            fence::order_access(worker, ep, access);
            return batching::add(worker, ep, call, direction, &[segment]);
        }
        // The key is not open yet if it was unpacked before the endpoint connected.
        ep.link.borrow_if_up().map_or(Ok(()), |connection| key.open_ahead(&connection))?;
        if should_gather(ep, direction, &segment)
            && let Some(completed) = gathering::put(worker, ep, call, &segment, access)
        {
            return Ok(completed);
        }
        ep.outstanding.set_streaming_puts(false);
        if let Some(started) = transfer_if_idle(worker, ep, call, direction, &segment, access) {
            return Ok(started);
        }
    }
    transfer_general(worker, ep, call, direction, items, target)
}

/// Makes a put of any length from host memory on this thread, as UCX does on shared memory.
///
/// If it returns `None` after some steps, the program repeats the put, which writes the same bytes again.
fn put_through_mapping(ep: &Ep, local: Memory, target: &Target) -> Option<Path> {
    /// The most that the core copies in one call.
    const STEP: usize = 64 << 10;
    // SAFETY: UCP's contract makes the program keep its buffer readable during the call.
    let bytes = unsafe { host_bytes(local) }?;
    let mut path = None;
    for (step, address) in bytes.chunks(STEP).zip((target.address..).step_by(STEP)) {
        let from = Memory::host(step.as_ptr(), step.len());
        // SAFETY: the bytes are borrowed, and only read.
        let put = |connection: &Endpoint, to: View<'_, RemoteRegion>| unsafe { connection.try_put(from, to) };
        path = Some(access_if_idle(ep, &Target { address, ..*target }, step.len(), put)?);
    }
    path
}

/// A put or get that [must complete within its call](immediate). For a short one, the caller has already tried the
/// mapped path.
#[cold]
fn transfer_or_refuse(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    direction: Direction,
    items: Items,
    target: Target,
) -> Result<StatusPointer> {
    let refusal = ep.failure().unwrap_or(immediate::REFUSED);
    let local = call.typed(items).contiguous().ok_or(refusal)?;
    if local.is_empty() {
        return Ok(submit::complete_now(worker, call, Status::OK.into()));
    } else if matches!(direction, Direction::Get) {
        return Err(refusal);
    }
    let key = target.key()?;
    // A key that cannot be opened is an error, since no retry would help.
    ep.link.borrow_if_up().map_or(Ok(()), |connection| key.region_on(&connection).map(drop))?;
    let segment = Segment {
        local,
        memory_handle: None,
        key,
        remote_offset: key.offset_of(target.address, local.len())?,
    };
    if local.len() > gathering::MAX_LENGTH {
        let path = put_through_mapping(ep, local, &target).ok_or(refusal)?;
        return Ok(submit::complete_now(
            worker,
            call,
            Completion::success(0, local.len() as u64, Some(path)),
        ));
    }
    let access = RemoteAccess::Put(Extent::new(target.address, local.len()));
    gathering::put(worker, ep, call, &segment, access).ok_or(refusal)
}

/// The fast path of a put or a get, for an idle endpoint. Returns `None` if it does not apply.
///
/// On one host such a transfer usually finishes within the call. It then needs no [`Work`], and no place in the order.
#[inline(always)]
fn transfer_if_idle(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    direction: Direction,
    segment: &Segment<'_>,
    access: RemoteAccess,
) -> Option<StatusPointer> {
    let connection = ep.link.borrow_if_up().filter(|_| ep.is_idle())?;
    let region = segment.key.region_on(&connection).ok()?;
    let remote = region.view().offset(segment.remote_offset);
    let request = match direction {
        Direction::Put => connection.put_from(Payload::Direct(segment.local), remote, None),
        Direction::Get => connection.get_into(Payload::Direct(segment.local), remote, None),
    };
    drop(connection);
    ep.outstanding.mark_unflushed();
    if request.peek() {
        let completion = match request.wait() {
            Ok(done) => Completion::from(&done),
            Err(failure) => failure.into(),
        };
        return Some(submit::complete_now(worker, call, completion));
    }

    ep.outstanding.set_streaming_puts(matches!(direction, Direction::Put));
    // The endpoint is idle, so this only records the transfer for later ones to be ordered behind.
    fence::order_access(worker, ep, access);
    let work = match direction {
        Direction::Put => Work::Send(request),
        Direction::Get => Work::Read(request, BufferLayout::Contiguous(segment.local)),
    };
    Some(submit::submit(worker, call, work, Some((ep, OpClass::Transfer)), segment.local.as_ptr() as Pointer))
}

/// A put or a get that needs packing, must be held, or follows pending operations.
#[inline(never)]
fn transfer_general(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    direction: Direction,
    items: Items,
    target: Target,
) -> Result<StatusPointer> {
    let buffer = call.typed(items);
    let one_sided = |length| OneSided {
        target,
        length,
        access: access_of(direction, Extent::new(target.address, length)),
    };
    let (work, constraints) = match direction {
        Direction::Put => {
            let payload = buffer.source(worker.core())?;
            one_sided(payload.memory().len())
                .start(worker, ep, |connection, to| Work::Send(connection.put_from(payload, to, None)))?
        }
        Direction::Get => {
            let layout = buffer.destination()?;
            let payload = layout.receive_buffer()?;
            one_sided(layout.size()).start(worker, ep, |connection, from| {
                Work::Read(connection.get_into(payload, from, None), layout)
            })?
        }
    };
    Ok(report(worker, ep, call, work, constraints, items.address()))
}

/// Batching pays if either side is on a GPU, where each submission is a launch. It pays too if the program says that more
/// follows, unless the copy is so short that making it through a mapping takes less than adding it to a batch.
#[inline]
fn should_batch(call: &Call, Segment { local, key, memory_handle, .. }: &Segment<'_>) -> bool {
    let local_side_gains = memory_handle.is_some_and(|handle| {
        let is_quick = key.is_shareable() && local.len() <= gathering::MAX_LENGTH;
        (call.has(UCP_OP_ATTR_FLAG_MULTI_SEND) && !is_quick) || handle.memory_type() != UCS_MEMORY_TYPE_HOST
    });
    key.is_on_gpu() || local_side_gains
}

/// A small put is gathered with others if it follows pending operations, or a put that had to wait for the peer. A lone
/// one is not, so that its own request can report its failure.
#[inline(always)]
fn should_gather(ep: &Ep, direction: Direction, segment: &Segment<'_>) -> bool {
    matches!(direction, Direction::Put)
        && (ep.outstanding.is_streaming_puts() || !ep.is_idle())
        && segment.local.len() <= gathering::MAX_LENGTH
}

/// Starts a put or a get of a scatter-gather list as one batch. `extent` must cover the remote side of every segment.
pub(crate) fn transfer_list(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    direction: Direction,
    segments: &[Segment<'_>],
    extent: Extent,
) -> Result<StatusPointer> {
    if segments.is_empty() {
        return Ok(submit::complete_now(worker, call, Status::OK.into()));
    } else if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return Err(immediate::REFUSED);
    }
    fence::order_access(worker, ep, access_of(direction, extent));
    let request = batching::add(worker, ep, call, direction, segments)?;
    batching::submit_ep(worker, ep);
    Ok(request)
}
