//! Mapping another process's `cuMemAlloc` allocations by CUDA IPC.

use crate::{Context, Result};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// `CUipcMemHandle`: what another process needs to map an allocation.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpcHandle(pub [u8; 64]);

impl IpcHandle {
    /// The handle of the whole allocation that starts at `base`.
    pub fn of(context: &Context, base: u64) -> Result<Self> {
        let _entered = context.enter()?;
        let mut handle = Self([0; 64]);
        // SAFETY: `handle` is writable, and the driver validates the address.
        unsafe { context.driver.cuIpcGetMemHandle(&mut handle, base)? };
        Ok(handle)
    }
}

/// Another process's allocation, mapped until this is dropped.
#[derive(Debug)]
pub struct IpcMapping {
    context: &'static Context,
    address: u64,
}

impl IpcMapping {
    /// Maps the allocation into `context`, which may be on another GPU.
    pub fn open(context: &'static Context, handle: IpcHandle) -> Result<Self> {
        let _entered = context.enter()?;
        let mut address = 0;
        // SAFETY: `address` is writable, and the driver validates the handle.
        unsafe { context.driver.cuIpcOpenMemHandle_v2(&mut address, handle, LAZY_ENABLE_PEER_ACCESS)? };
        Ok(Self { context, address })
    }

    /// Where the allocation's first byte is mapped.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for IpcMapping {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: we opened this mapping. The driver counts opens, so the application's own mapping of the same
        // handle survives.
        self.context.release(move |driver| unsafe { driver.cuIpcCloseMemHandle(address) });
    }
}
