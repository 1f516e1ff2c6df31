//! Mapping an allocation from another process's exportable pool.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::driver::{AccessRights, Handle};
use crate::{Context, DeviceMemory, Result, Shareable};

/// The number of mappings that use each imported pool. We count them because the driver does not: importing a
/// pool again returns the same handle.
static USERS: Mutex<BTreeMap<Handle, usize>> = Mutex::new(BTreeMap::new());

/// `CUmemPoolPtrExportData`, which identifies an allocation within its pool.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PoolPointer(pub [u8; 64]);

impl PoolPointer {
    /// Exports the pointer of a whole pool allocation.
    pub fn of(context: &Context, memory: &DeviceMemory) -> Result<Self> {
        let _entered = context.enter()?;
        let mut pointer = Self([0; 64]);
        // SAFETY: `pointer` is writable, and the driver validates the address.
        let mut export =
            || unsafe { context.driver.cuMemPoolExportPointer(&mut pointer, memory.range.start) };
        // The driver refuses to export a pointer until the pool itself has been exported once.
        let export_pool = || memory.descriptor().map(drop).or_else(|_| memory.fabric_handle().map(drop));
        export().or_else(|_| export_pool().and_then(|()| export()))?;
        Ok(pointer)
    }
}

/// Another process's pool allocation, mapped until this is dropped. Drop it before mapping a later allocation
/// at the same place in the pool.
#[derive(Debug)]
pub struct PoolMapping {
    context: &'static Context,
    pool: Handle,
    address: u64,
}

impl PoolMapping {
    /// Maps the allocation for the GPU of `context`.
    pub fn open(context: &'static Context, pool: Shareable<'_>, mut pointer: PoolPointer) -> Result<Self> {
        let driver = context.driver;
        let _entered = context.enter()?;
        let (shared, kind) = pool.as_argument();
        let (mut users, mut pool) = (USERS.lock(), 0);
        // SAFETY: the pointer is to a local, and the driver validates the rest.
        unsafe { driver.cuMemPoolImportFromShareableHandle(&mut pool, shared, kind, 0)? };
        *users.entry(pool).or_default() += 1;
        drop(users);
        let mut mapping = Self { context, pool, address: 0 };
        // SAFETY: the mapping holds the pool, and the driver validates the pointer.
        unsafe {
            driver.cuMemPoolSetAccess(pool, &AccessRights::read_write(context.gpu().ordinal), 1)?;
            driver.cuMemPoolImportPointer(&mut mapping.address, pool, &mut pointer)?;
        }
        Ok(mapping)
    }

    /// Where the allocation's first byte is mapped.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for PoolMapping {
    fn drop(&mut self) {
        let (driver, ordinal) = (self.context.driver, self.context.gpu().ordinal);
        // Pool memory outlives its context, but freeing it needs a live context.
        let context =
            if self.context.is_alive() { Some(self.context) } else { Context::active_primary(ordinal) };
        if let Some(context) = context.filter(|_| self.address != 0) {
            // SAFETY: we imported this pointer.
            let _ = context.run_blocking(|stream| unsafe { driver.cuMemFreeAsync(self.address, stream) });
        }
        let mut users = USERS.lock();
        if *users.entry(self.pool).and_modify(|count| *count -= 1).or_default() == 0 {
            users.remove(&self.pool);
            // SAFETY: we imported this pool, and no mapping of ours uses it.
            let _ = unsafe { driver.cuMemPoolDestroy(self.pool) };
        }
    }
}
