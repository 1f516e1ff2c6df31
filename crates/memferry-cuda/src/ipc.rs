//! Mapping another process's GPU memory.

use crate::{Context, DeviceMemory, Result};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// `CUipcMemHandle`: what another process needs to map an allocation.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpcHandle(pub [u8; 64]);

impl IpcHandle {
    /// The handle of a whole allocation.
    pub fn of(memory: &DeviceMemory) -> Result<Self> {
        let (_entered, mut handle) = (memory.context.enter()?, Self([0; 64]));
        // SAFETY: `handle` is writable, and the driver validates the address.
        unsafe { memory.context.driver.cuIpcGetMemHandle(&mut handle, memory.base)? };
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
        let (_entered, mut address) = (context.enter()?, 0);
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
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: we opened this mapping, and its context still exists.
            let _ = unsafe { self.context.driver.cuIpcCloseMemHandle(self.address) };
        }
    }
}
