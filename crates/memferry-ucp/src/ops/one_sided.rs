//! What puts, gets and atomics share: their target, the check for the fast path, and starting one by itself.

use memferry::{Endpoint, RemoteRegion, View};

use super::{fence, submit};
use crate::abi::Pointer;
use crate::ffi::args::Handle;
use crate::ffi::status::{Result, Status, StatusPointer};
use crate::memory::key::RemoteKey;
use crate::state::call::Call;
use crate::state::ep::Ep;
use crate::state::order::{Constraints, RemoteAccess};
use crate::state::outstanding::OpClass;
use crate::state::work::Work;
use crate::state::worker::Worker;

/// An address in the peer's memory, and the key that covers it.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) address: u64,
    pub(crate) key: Handle<RemoteKey>,
}

impl Target {
    #[inline]
    pub(super) fn key(&self) -> Result<&RemoteKey> {
        self.key.get().ok_or_else(|| Status::invalid("the remote key is null"))
    }
}

/// Calls `access` with the connection and the remote bytes, if nothing on the endpoint could have to precede it, and the
/// key is open and covers them. Returns `None` if the operation must take the general path.
#[inline(always)]
pub(super) fn access_if_idle<T>(
    ep: &Ep,
    target: &Target,
    length: usize,
    access: impl FnOnce(&Endpoint, View<'_, RemoteRegion>) -> Option<T>,
) -> Option<T> {
    let key = target.key.get().filter(|key| key.may_be_in_reach() && ep.is_idle())?;
    let connection = ep.link.borrow_if_up()?;
    let remote = key.opened_on(&connection)?.view().offset(key.try_offset_of(target.address, length)?);
    ep.outstanding.mark_unflushed();
    access(&connection, remote)
}

/// A put, get or atomic that goes to the core by itself, outside a batch.
pub(super) struct OneSided {
    pub(super) target: Target,
    pub(super) length: usize,
    pub(super) access: RemoteAccess,
}

impl OneSided {
    /// Checks the operation against its key, orders it behind earlier ones, and calls `start` with its remote memory.
    #[inline(never)]
    pub(super) fn start(
        self,
        worker: &Worker,
        ep: &Ep,
        start: impl FnOnce(&Endpoint, View<'_, RemoteRegion>) -> Work + 'static,
    ) -> Result<(Work, Constraints)> {
        let Self { target, length, access } = self;
        if length == 0 {
            return Ok((Work::Finished(Status::OK), Constraints::default()));
        }
        let offset = target.key()?.offset_of(target.address, length)?;
        let constraints = fence::order_access(worker, ep, access);
        ep.outstanding.mark_unflushed();

        // The program may destroy its key while the operation is held, so a held operation gets a copy.
        let key_copy = (!ep.link.is_up()).then(|| Box::new(RemoteKey::clone(&target.key)));
        let work = ep.link.start(move |connection| {
            let region = key_copy.as_deref().unwrap_or_else(|| &target.key).region_on(connection);
            region.map_or_else(Work::Finished, |region| start(connection, region.view().offset(offset)))
        });
        Ok((work, constraints))
    }
}

/// Gives the program the status or the request of a [`OneSided`] operation. `buffer` is its local memory.
pub(super) fn report(
    worker: &Worker,
    ep: &Ep,
    call: &Call,
    work: Work,
    constraints: Constraints,
    buffer: Pointer,
) -> StatusPointer {
    let owner = Some((ep, OpClass::Transfer));
    match constraints.completes_in_progress {
        true => submit::defer(worker, call, work, owner, buffer),
        false => submit::submit(worker, call, work, owner, buffer),
    }
}
