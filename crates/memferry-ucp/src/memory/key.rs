//! A `ucp_rkey_h`, and its packed form.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::hash::{BuildHasher, RandomState};
use std::sync::{LazyLock, OnceLock};

use memferry::{Endpoint, MappedPart, RemoteRegion};
use serde::{Deserialize, Serialize};

use super::buffer::is_shareable;
use super::handle::{MemoryHandle, next_serial};
use crate::abi::*;
use crate::ffi::blob;
use crate::ffi::status::{Result, Status};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct PackedKey {
    address: u64,
    length: u64,
    is_on_gpu: bool,
    /// Peers on the owner's host can map the memory.
    is_shareable: bool,
    /// The owner's [`process_token`].
    process: u64,
    /// `None` if the memory allows no remote access.
    core_key: Option<Vec<u8>>,
}

impl PackedKey {
    fn open(&self, connection: &Endpoint) -> Result<RemoteRegion> {
        let no_access =
            || Status::because(UCS_ERR_REJECTED, "the remote memory was mapped without remote access");
        Ok(connection.open(self.core_key.as_ref().ok_or_else(no_access)?)?)
    }
}

/// A number that differs between any two processes, on whatever hosts, and between a parent and its forked child.
fn process_token() -> u64 {
    static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SECRET.hash_one(std::process::id())
}

/// Packs the key to mapped memory. Returns the blob and its length.
pub(crate) fn pack(memory: &MemoryHandle) -> Result<(Pointer, usize)> {
    blob::KEY.pack(&PackedKey {
        address: memory.memory().as_ptr() as u64,
        length: memory.memory().len() as u64,
        is_on_gpu: memory.memory_type() != UCS_MEMORY_TYPE_HOST,
        is_shareable: is_shareable(memory.memory()),
        process: process_token(),
        core_key: memory.core_key()?,
    })
}

#[derive(Clone)]
pub(crate) struct RemoteKey {
    serial: u64,
    packed: PackedKey,
    is_own_host_memory: bool,
    /// The region as opened on the first connection that used the key, which is the only one unless file descriptors
    /// run short.
    opened: OnceLock<(Endpoint, RemoteRegion)>,
    /// What `ucp_rkey_ptr` found. Its pointers stay mapped until the key is destroyed.
    mapped: OnceLock<Option<MappedPart>>,
}

impl RemoteKey {
    /// Unpacks a key. Its first use opens it, unless [`open_ahead`](Self::open_ahead) has.
    ///
    /// # Safety
    ///
    /// The pointer must be null, or point to a whole packed key.
    pub(crate) unsafe fn unpack(packed: *const u8) -> Result<Self> {
        // SAFETY: the caller guarantees a whole packed key.
        let packed: PackedKey = unsafe { blob::KEY.unpack(packed)? };
        let is_own_host_memory = packed.process == process_token() && !packed.is_on_gpu;
        Ok(Self {
            serial: next_serial(),
            packed,
            is_own_host_memory,
            opened: OnceLock::new(),
            mapped: OnceLock::new(),
        })
    }

    /// Opens the key before its first use. A key without remote access is left to fail when it is used.
    pub(crate) fn open_ahead(&self, connection: &Endpoint) -> Result<()> {
        if self.packed.core_key.is_none() { Ok(()) } else { self.region_on(connection).map(drop) }
    }

    /// Where an address of the peer's memory is mapped in this process. The first call waits for the peer's worker.
    pub(crate) fn pointer_to(&self, address: u64) -> Result<Pointer> {
        let start = if self.is_own_host_memory { self.packed.address as *mut u8 } else { self.map()? };
        let offset = self.try_offset_of(address, 1).ok_or(Status(UCS_ERR_INVALID_ADDR))?;
        Ok(start.wrapping_add(offset as usize).cast())
    }

    fn map(&self) -> Result<*mut u8> {
        let (_, region) =
            self.opened.get().filter(|_| self.is_shareable()).ok_or(Status(UCS_ERR_UNREACHABLE))?;
        let mapped = self.mapped.get_or_init(|| region.map(0)).as_ref();
        mapped.map(MappedPart::as_ptr).ok_or(Status(UCS_ERR_UNREACHABLE))
    }

    /// Whether it is worth trying to reach the memory by loads and stores.
    #[inline]
    pub(crate) fn may_be_in_reach(&self) -> bool {
        self.packed.is_shareable || self.is_own_host_memory
    }

    #[inline]
    pub(crate) fn is_shareable(&self) -> bool {
        self.packed.is_shareable
    }

    #[inline]
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    #[inline]
    pub(crate) fn is_on_gpu(&self) -> bool {
        self.packed.is_on_gpu
    }

    /// Orders keys by their packed contents, so that two unpacked copies of one key are equal.
    pub(crate) fn compare(&self, other: &Self) -> Ordering {
        self.packed.cmp(&other.packed)
    }

    /// Converts an address in the peer's memory to an offset in its region, if the key covers `length` bytes there.
    #[inline]
    pub(crate) fn offset_of(&self, address: u64, length: usize) -> Result<u64> {
        let PackedKey { address: start, length: size, .. } = self.packed;
        self.try_offset_of(address, length).ok_or_else(|| {
            Status::because(
                UCS_ERR_OUT_OF_RANGE,
                format_args!(
                    "{length} bytes at {address:#x} are not within the remote key's {size} at {start:#x}"
                ),
            )
        })
    }

    /// Like [`offset_of`](Self::offset_of), without logging a failure.
    #[inline]
    pub(crate) fn try_offset_of(&self, address: u64, length: usize) -> Option<u64> {
        let PackedKey { address: start, length: size, .. } = self.packed;
        address.checked_sub(start).filter(|&offset| offset <= size && length as u64 <= size - offset)
    }

    /// Returns the peer's region for use on a connection.
    #[inline]
    pub(crate) fn region_on(&self, connection: &Endpoint) -> Result<Cow<'_, RemoteRegion>> {
        match self.opened_on(connection) {
            Some(region) => Ok(Cow::Borrowed(region)),
            None => self.open(connection).map(Cow::Owned),
        }
    }

    /// The peer's region, if the key is already open on this connection.
    #[inline]
    pub(crate) fn opened_on(&self, connection: &Endpoint) -> Option<&RemoteRegion> {
        self.opened.get().filter(|(opener, _)| opener == connection).map(|(_, region)| region)
    }

    #[cold]
    fn open(&self, connection: &Endpoint) -> Result<RemoteRegion> {
        let region = self.packed.open(connection)?;
        self.opened.get_or_init(|| (connection.clone(), region.clone()));
        Ok(region)
    }
}
