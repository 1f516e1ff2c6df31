//! Registered memory of our own.

use super::{Access, Domain, Registration};
use crate::error::Result;
use crate::sys::blocking::MayBlock;
use crate::sys::memfd::Mapping;

/// Buffers of our own. They are shared memory, so a `fork` does not move them from under the NIC.
pub(crate) struct Scratch {
    /// Declared first, so that it is dropped before its memory.
    registration: Registration,
    mapping: Mapping,
}

impl Scratch {
    pub(crate) fn new(domain: &dyn Domain, size: u64, access: Access, may_block: &MayBlock) -> Result<Self> {
        let mapping = Mapping::zeroed("memferry-rdma", size, may_block)?;
        let range = mapping.address()..mapping.address() + size;
        // SAFETY: the mapping is dropped after the registration.
        let registration = unsafe { domain.register(&range, None, access, may_block) }?;
        Ok(Self { registration, mapping })
    }

    pub(crate) fn address(&self) -> u64 {
        self.mapping.address()
    }

    pub(crate) fn key(&self) -> u32 {
        self.registration.local_key
    }

    pub(crate) fn remote_key(&self) -> u32 {
        self.registration.remote_key
    }
}
