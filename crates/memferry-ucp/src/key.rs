//! Remote keys. A packed one holds the core's key for each worker of the owner's context.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ffi::c_int;

use memferry::{Endpoint, ErrorKind, RemoteRegion};
use serde::{Deserialize, Serialize};

use crate::abi::*;
use crate::endpoint::Ep;
use crate::ffi::{Handle, Out, quietly, status_of};
use crate::memory::{Mapped, fresh_serial};
use crate::sealed::KEY;
use crate::status::{Result, Status};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Packed {
    address: u64,
    length: u64,
    is_on_gpu: bool,
    keys: Vec<Vec<u8>>,
}

#[derive(Clone)]
pub(crate) struct RemoteKey {
    pub(crate) serial: u64,
    packed: Packed,
    /// Unless it allows nothing, or the endpoint that unpacked it had yet to be accepted.
    opened: Option<(Endpoint, RemoteRegion)>,
}

impl Packed {
    fn of(mapped: &Mapped) -> Result<Self> {
        let targets = if mapped.access.is_some() { mapped.context.targets()? } else { Vec::new() };
        let key = |member| Ok(mapped.region_in(member)?.key().to_vec());
        Ok(Self {
            address: mapped.memory().as_ptr() as u64,
            length: mapped.memory().len() as u64,
            is_on_gpu: mapped.memory_type != UCS_MEMORY_TYPE_HOST,
            keys: targets.iter().map(key).collect::<Result<_>>()?,
        })
    }

    fn open(&self, endpoint: &Endpoint) -> Result<RemoteRegion> {
        if self.keys.is_empty() {
            return Err(Status::because(
                UCS_ERR_REJECTED,
                "the remote memory was mapped without remote access",
            ));
        }
        let is_anothers = |opened: &std::result::Result<_, memferry::Error>| {
            opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidKey)
        };
        let opened = self.keys.iter().map(|key| endpoint.open(key)).find(|opened| !is_anothers(opened));
        let cause = "the remote key is damaged, is of another peer, or was packed before this peer's worker was created";
        Ok(opened.ok_or_else(|| Status::invalid(cause))??)
    }
}

impl RemoteKey {
    #[inline]
    pub(crate) fn is_on_gpu(&self) -> bool {
        self.packed.is_on_gpu
    }

    /// Where these bytes of the peer's start in its region.
    #[inline]
    pub(crate) fn offset_of(&self, address: u64, length: usize) -> Result<u64> {
        let Packed { address: start, length: size, .. } = self.packed;
        let offset =
            address.checked_sub(start).filter(|&offset| offset <= size && length as u64 <= size - offset);
        offset.ok_or_else(|| {
            Status::because(
                UCS_ERR_OUT_OF_RANGE,
                format_args!(
                    "{length} bytes at {address:#x} are not within the remote key's {size} at {start:#x}"
                ),
            )
        })
    }

    #[inline]
    pub(crate) fn region_on(&self, endpoint: &Endpoint) -> Result<Cow<'_, RemoteRegion>> {
        match &self.opened {
            Some((opener, region)) if opener == endpoint => Ok(Cow::Borrowed(region)),
            _ => self.packed.open(endpoint).map(Cow::Owned),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: Pointer,
    mapped: Handle<Mapped>,
    buffer: Out<Pointer>,
    length: Out<usize>,
) -> Status {
    ucp_memh_pack(mapped, Fields::NONE, buffer, length)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    mapped: Handle<Mapped>,
    params: Fields<ucp_memh_pack_params_t>,
    buffer: Out<Pointer>,
    length: Out<usize>,
) -> Status {
    status_of(|| match params.flags().get().unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT {
        0 => KEY.apply(&Packed::of(&mapped)?).map(|packed| {
            buffer.set(packed.0);
            length.set(packed.1);
        }),
        _ => Err(Status::unsupported("exported memory handles")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_rkey_unpack(ep: Handle<Ep>, sealed: *const u8, out: Out<Handle<RemoteKey>>) -> Status {
    status_of(|| {
        // SAFETY: the program passes a packed key.
        let packed: Packed = unsafe { KEY.open(sealed)? };
        let _lock = ep.worker.lock();
        let opened = ep
            .endpoint()
            .filter(|_| !packed.keys.is_empty())
            .map(|endpoint| packed.open(&endpoint).map(|region| (endpoint, region)))
            .transpose()?;
        out.set(Handle::boxed(RemoteKey { serial: fresh_serial(), packed, opened }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(key: Handle<RemoteKey>) {
    // SAFETY: the program gives back what `ucp_ep_rkey_unpack` gave it.
    quietly(|| drop(unsafe { key.into_box() }));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: Pointer,
    one: Handle<RemoteKey>,
    other: Handle<RemoteKey>,
    _params: Pointer,
    out: Out<c_int>,
) -> Status {
    status_of(|| {
        let order: Ordering = one.packed.cmp(&other.packed);
        out.set(order as c_int);
        Ok(())
    })
}

/// A revocation could not take such a pointer back. Programs expect this answer, and fall back on put and get.
#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(_key: Pointer, _address: u64, _out: Pointer) -> Status {
    Status(UCS_ERR_UNREACHABLE)
}
