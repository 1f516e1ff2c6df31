//! Puts and gets.

use memferry::{Buffer as _, Memory};

use crate::abi::*;
use crate::call::{Buffer, Call, Items, Params, Tells};
use crate::endpoint::Ep;
use crate::ffi::{Handle, guard};
use crate::gather::Piece;
use crate::key::RemoteKey;
use crate::memory::Mapped;
use crate::operation::{Role, Then, Work};
use crate::order::{Constraints, Extent, RemoteAccess};
use crate::status::{Result, Status, StatusPointer};

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Get,
    Put,
}

impl Direction {
    #[inline]
    fn access(self, extent: Extent) -> RemoteAccess {
        match self {
            Self::Get => RemoteAccess::Get(extent),
            Self::Put => RemoteAccess::Put(extent),
        }
    }
}

/// An address of the peer's, and the key to it.
#[derive(Clone, Copy)]
pub(crate) struct Target(pub(crate) u64, pub(crate) Handle<RemoteKey>);

impl Target {
    #[inline]
    pub(crate) fn key(&self) -> Result<&RemoteKey> {
        self.1.get().ok_or_else(|| Status::invalid("the remote key is null"))
    }

    #[inline]
    pub(crate) fn offset(&self, length: usize) -> Result<u64> {
        self.key()?.offset_of(self.0, length)
    }
}

impl Ep {
    /// Makes later puts, gets and atomics start only once the earlier ones have finished.
    pub(crate) fn fence_transfers(&self) {
        self.submit_gathered();
        // A fence fails only after a CUDA stream.
        let fence =
            self.work(|endpoint| Work::Ended(endpoint.fence().map_or_else(Status::from, |()| Status::OK)));
        if !fence.has_ended() {
            self.worker.track(fence, Then::Nothing, Some((self, Role::Flush)));
        }
    }

    /// Issues a fence if this access must follow a pending one.
    #[inline]
    fn keep_order(&self, access: RemoteAccess) -> Constraints {
        let constraints = self.order.admit(access, self.owed.get() == 0 && self.gathers.borrow().is_empty());
        if constraints.needs_fence {
            self.fence_transfers();
        }
        constraints
    }

    /// Starts a put, get or atomic, once it is known to lie within its key.
    #[inline]
    pub(crate) fn reach(
        &self,
        (target, length): (Target, usize),
        access: RemoteAccess,
        (call, buffer): (&Call, Pointer),
        start: impl FnOnce(&memferry::Endpoint, memferry::View<'_, memferry::RemoteRegion>) -> Work + 'static,
    ) -> Result<StatusPointer> {
        if length == 0 {
            return Ok(self.worker.conclude(call, Status::OK.into()));
        }
        let offset = target.offset(length)?;
        let constraints = self.keep_order(access);
        self.is_unflushed.set(true);
        // The program may destroy its key while the operation is held back.
        let copy = (!self.is_up()).then(|| Box::new(RemoteKey::clone(&target.1)));
        let work = self.work(move |endpoint| {
            let region = copy.as_deref().unwrap_or_else(|| &target.1).region_on(endpoint);
            region.map_or_else(Work::Ended, |region| start(endpoint, region.view().offset(offset)))
        });
        if constraints.completes_in_progress && !call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Ok(self.worker.defer(call, work, Some((self, Role::Owed)), buffer));
        }
        Ok(self.worker.start(call, work, Some((self, Role::Owed)), buffer))
    }
}

#[inline]
pub(crate) fn transfer(
    ep: Handle<Ep>,
    direction: Direction,
    items: Items,
    target: Target,
    call: &Call,
) -> StatusPointer {
    guard(|| {
        let (_lock, place, mapped) = (ep.worker.lock(), call.place(items), call.mapped.get());
        if let Some(local) = place.contiguous().filter(|local| !local.is_empty() && ep.is_up()) {
            let (key, expects_more) = (target.key()?, call.has(UCP_OP_ATTR_FLAG_MULTI_SEND));
            let is_worth_it = key.is_on_gpu()
                || mapped.is_some_and(|mapped| expects_more || mapped.memory_type != UCS_MEMORY_TYPE_HOST);
            if is_worth_it && !call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
                let offset = target.offset(local.len())?;
                ep.keep_order(direction.access(Extent::new(target.0, local.len())));
                return ep.gather(direction, call, [Piece { local, mapped, key, offset }]);
            }
        }
        let origin = (call, items.0.pointer());
        match direction {
            Direction::Put => {
                let data = place.source(ep.worker.core())?;
                let length = data.memory().len();
                ep.reach(
                    (target, length),
                    direction.access(Extent::new(target.0, length)),
                    origin,
                    |endpoint, to| Work::Send(endpoint.put_from(data, to, None)),
                )
            }
            Direction::Get => {
                let spread = place.destination()?;
                let data = spread.buffer()?;
                let length = spread.size();
                ep.reach(
                    (target, length),
                    direction.access(Extent::new(target.0, length)),
                    origin,
                    |endpoint, from| Work::Fill(endpoint.get_into(data, from, None), spread),
                )
            }
        }
    })
}

/// Lists of buffers on both sides. The repeats of a local one lie end to end at the peer.
fn transfer_lists(
    ep: Handle<Ep>,
    direction: Direction,
    (local, count): Items,
    params: &Params,
    call: &Call,
) -> StatusPointer {
    guard(|| {
        let (_lock, malformed) = (ep.worker.lock(), || {
            Status::invalid("the two scatter-gather lists are incomplete, or disagree")
        });
        // SAFETY: with this datatype, both are such structs.
        let (local, remote) = unsafe {
            let remote =
                params.remote().get().filter(|_| params.remote_datatype().get() == Some(UCP_DATATYPE_SGL));
            (
                Fields::<ucp_dt_local_sgl_t>::at(local.pointer()),
                Fields::<ucp_dt_remote_sgl_t>::at(remote.unwrap_or_default()),
            )
        };
        /// # Safety
        ///
        /// If it is selected, it must have that many entries.
        unsafe fn array<'a, T: Copy>(field: Field<*const T>, count: usize) -> Option<&'a [T]> {
            // SAFETY: the caller vouches for it.
            field
                .get()
                .filter(|start| !start.is_null())
                .map(|start| unsafe { std::slice::from_raw_parts(start, count) })
        }
        if params.remote_count().get().is_some_and(|theirs| theirs != count) {
            return Err(malformed());
        } else if count == 0 {
            return Ok(ep.worker.conclude(call, Status::OK.into()));
        }
        // SAFETY: each array that is selected has that many entries, of the type that its name says.
        let (required, their_lengths, handles, counts, strides) = unsafe {
            (
                (array(local.buffers(), count).zip(array(local.lengths(), count)))
                    .zip(array(remote.remote_addrs(), count).zip(array(remote.rkeys(), count))),
                array(remote.lengths(), count),
                array(local.memhs(), count),
                array(local.counts(), count),
                array(local.strides(), count),
            )
        };
        let ((buffers, lengths), (addresses, keys)) = required.ok_or_else(malformed)?;
        let mut extent = Extent::EMPTY;
        let mut pieces = Vec::with_capacity(count);
        for (index, &length) in lengths.iter().enumerate().filter(|(_, length)| **length > 0) {
            let (repeats, stride) =
                (counts.map_or(1, |counts| counts[index]), strides.map_or(0, |strides| strides[index]));
            let total = length.checked_mul(repeats).ok_or_else(malformed)?;
            if their_lengths.is_some_and(|theirs| theirs[index] != length && theirs[index] != total) {
                return Err(malformed());
            }
            // SAFETY: they are null, or a key and a memory handle that outlast the call.
            let (key, mapped) = unsafe {
                (
                    keys[index].cast::<RemoteKey>().as_ref(),
                    handles.and_then(|handles| handles[index].cast::<Mapped>().as_ref()),
                )
            };
            let key = key.ok_or_else(malformed)?;
            let start = key.offset_of(addresses[index], total)?;
            extent = extent.merge(Extent::new(addresses[index], total));
            pieces.extend((0..repeats).map(|repeat| Piece {
                local: Memory::new(
                    buffers[index].wrapping_byte_add(repeat.wrapping_mul(stride)).cast(),
                    length,
                ),
                mapped,
                key,
                offset: start + (repeat * length) as u64,
            }));
        }
        ep.keep_order(direction.access(extent));
        ep.gather(direction, call, pieces).inspect(|_| ep.submit_gathered())
    })
}

#[inline]
fn transfer_any(
    ep: Handle<Ep>,
    direction: Direction,
    items: Items,
    target: Target,
    params: &Params,
) -> StatusPointer {
    match Call::new(params, Tells::Nothing) {
        call if call.datatype == UCP_DATATYPE_SGL => transfer_lists(ep, direction, items, params, &call),
        call => transfer(ep, direction, items, target, &call),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_put_nbx(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    to: u64,
    key: Handle<RemoteKey>,
    params: Params,
) -> StatusPointer {
    transfer_any(ep, Direction::Put, (buffer, count), Target(to, key), &params)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_nbx(
    ep: Handle<Ep>,
    buffer: Buffer,
    count: usize,
    from: u64,
    key: Handle<RemoteKey>,
    params: Params,
) -> StatusPointer {
    transfer_any(ep, Direction::Get, (buffer, count), Target(from, key), &params)
}
