//! Reserving addresses, and mapping chunks into them. Unmapping waits for no work on the GPU.

use std::ffi::c_int;
use std::sync::Arc;

use crate::driver::{AccessRights, ChunkProperties, HANDLE_DESCRIPTOR, HANDLE_FABRIC};
use crate::{Context, Result, Shareable};

/// A reserved range of virtual addresses. The range and the chunks in it outlive their context.
#[derive(Debug)]
pub struct Reservation {
    context: &'static Context,
    address: u64,
    size: usize,
}

impl Reservation {
    /// Reserves `size` bytes, for chunks that the context's GPU will work on.
    pub fn new(context: &'static Context, size: usize) -> Result<Arc<Self>> {
        let _entered = context.enter()?;
        let mut address = 0;
        // SAFETY: `address` is writable.
        unsafe { context.driver.cuMemAddressReserve(&mut address, size, 0, 0, 0)? };
        Ok(Arc::new(Self { context, address, size }))
    }

    /// The reservation's first address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Maps new memory, which can be exported by a descriptor and, where that is permitted, by a fabric handle.
    pub fn create(self: &Arc<Self>, offset: u64, size: usize) -> Result<Chunk> {
        self.create_for(offset, size, HANDLE_DESCRIPTOR | HANDLE_FABRIC)
            .or_else(|_| self.create_for(offset, size, HANDLE_DESCRIPTOR))
    }

    pub(crate) fn create_for(
        self: &Arc<Self>,
        offset: u64,
        size: usize,
        handle_types: c_int,
    ) -> Result<Chunk> {
        let properties = ChunkProperties::on_gpu(self.context.gpu().ordinal, handle_types);
        // SAFETY: both pointers are to locals.
        self.map(offset, size, |handle| unsafe {
            self.context.driver.cuMemCreate(handle, size, &properties, 0)
        })
    }

    /// Maps the whole of a chunk that another process exported.
    pub fn import(self: &Arc<Self>, offset: u64, size: usize, chunk: Shareable<'_>) -> Result<Chunk> {
        let (chunk, kind) = chunk.as_argument();
        // SAFETY: the pointer is to a local, and the driver validates the rest.
        self.map(offset, size, |handle| unsafe {
            self.context.driver.cuMemImportFromShareableHandle(handle, chunk, kind)
        })
    }

    fn map(
        self: &Arc<Self>,
        offset: u64,
        size: usize,
        obtain: impl FnOnce(&mut u64) -> Result<()>,
    ) -> Result<Chunk> {
        assert!(offset.checked_add(size as u64).is_some_and(|end| end <= self.size as u64));
        let driver = self.context.driver;
        let _entered = self.context.enter()?;
        let (address, mut handle) = (self.address + offset, 0);
        obtain(&mut handle)?;
        // SAFETY: the range is in our reservation. The mapping keeps the memory once its handle is released.
        unsafe {
            let mapped = driver.cuMemMap(address, size, 0, handle, 0);
            let _ = driver.cuMemRelease(handle);
            mapped?;
            let chunk = Chunk { reservation: self.clone(), address, size };
            driver.cuMemSetAccess(address, size, &AccessRights::read_write(self.context.gpu().ordinal), 1)?;
            Ok(chunk)
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the addresses are ours, and no chunk is left in them, since each chunk keeps its reservation
        // alive.
        let _ = unsafe { self.context.driver.cuMemAddressFree(self.address, self.size) };
    }
}

/// A VMM chunk, mapped until this is dropped.
#[derive(Debug)]
pub struct Chunk {
    reservation: Arc<Reservation>,
    address: u64,
    size: usize,
}

impl Chunk {
    /// The chunk's first address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The reservation that contains the chunk.
    pub fn reservation(&self) -> &Arc<Reservation> {
        &self.reservation
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let context = self.reservation.context;
        let _entered = context.enter();
        // SAFETY: we mapped this range.
        let _ = unsafe { context.driver.cuMemUnmap(self.address, self.size) };
    }
}
