//! What the driver knows about an address.

use std::ffi::{c_int, c_void};

use crate::driver::{Handle, loaded};
use crate::{Context, Result};

const CONTEXT: c_int = 1;
const MEMORY_TYPE: c_int = 2;
const BUFFER_ID: c_int = 7;
const IS_MANAGED: c_int = 8;
const DEVICE_ORDINAL: c_int = 9;
const IS_LEGACY_IPC_CAPABLE: c_int = 10;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;

const MEMORY_TYPE_DEVICE: u32 = 2;

/// An allocation in GPU memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMemory {
    /// The context in which to work on it.
    pub context: &'static Context,
    /// Its first address.
    pub base: u64,
    /// Its size in bytes.
    pub size: u64,
    /// Never reused in this process, unlike the address.
    pub buffer_id: u64,
    /// Whether it has an [`IpcHandle`](crate::IpcHandle). Pool, VMM and managed memory have none.
    pub exportable: bool,
}

impl DeviceMemory {
    /// The GPU allocation that `address` lies in, or `None` for host memory. This never initialises CUDA.
    pub fn containing(address: u64) -> Result<Option<Self>> {
        fn out<T>(value: &mut T) -> *mut c_void {
            std::ptr::from_mut(value).cast()
        }
        let Ok(driver) = loaded() else { return Ok(None) };
        let mut context: Handle = 0;
        let (mut kind, mut managed, mut exportable, mut ordinal) = (0u32, 0u32, 0u32, 0i32);
        let (mut buffer_id, mut base, mut size) = (0u64, 0u64, 0u64);
        // SAFETY: each value is at least as large as its attribute.
        let initialised = unsafe {
            driver.query_pointer(
                [
                    CONTEXT,
                    MEMORY_TYPE,
                    BUFFER_ID,
                    IS_MANAGED,
                    DEVICE_ORDINAL,
                    IS_LEGACY_IPC_CAPABLE,
                    RANGE_START,
                    RANGE_SIZE,
                ],
                [
                    out(&mut context),
                    out(&mut kind),
                    out(&mut buffer_id),
                    out(&mut managed),
                    out(&mut ordinal),
                    out(&mut exportable),
                    out(&mut base),
                    out(&mut size),
                ],
                address,
            )?
        };
        if !initialised || (kind != MEMORY_TYPE_DEVICE && managed == 0) {
            return Ok(None);
        }
        let context = match context {
            0 => Context::active_on(driver, ordinal)?,
            handle => Context::adopt(driver, handle, ordinal)?,
        };
        Ok(Some(Self { context, base, size, buffer_id, exportable: exportable != 0 && managed == 0 }))
    }
}
