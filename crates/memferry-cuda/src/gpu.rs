//! The GPUs that this process can see.

use std::ffi::{CStr, c_int};

use crate::context::primary_is_active;
use crate::rdma::NicWrites;
use crate::{Result, driver};

const MULTIPROCESSOR_COUNT: c_int = 16;
const PAGEABLE_MEMORY_ACCESS: c_int = 88;
const CONCURRENT_MANAGED_ACCESS: c_int = 89;
const RDMA_FLUSH_OPTIONS: c_int = 117;
const RDMA_WRITES_ORDERING: c_int = 118;
const MPS_ENABLED: c_int = 133;

/// Names a GPU in every process, whatever `CUDA_VISIBLE_DEVICES` says.
pub type Uuid = [u8; 16];

/// A GPU that this process can see.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// The GPU's number in this process.
    pub ordinal: i32,
    /// The GPU's identity, which is the same in every process.
    pub uuid: Uuid,
    /// The model name.
    pub name: String,
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// Whether the GPU and the CPU can use managed memory at the same time.
    pub concurrent_managed_access: bool,
    /// Whether the GPU can access pageable host memory.
    pub pageable_access: bool,
    /// Whether this process is a client of the Multi-Process Service. False on a driver that is too old to tell.
    pub(crate) is_under_mps: bool,
    pub(crate) nic_writes: NicWrites,
}

impl Gpu {
    /// This percentage of the multiprocessors, and at least one.
    pub(crate) fn share_of_multiprocessors(&self, percent: u8) -> u64 {
        (u64::from(self.multiprocessors) * u64::from(percent) / 100).max(1)
    }

    /// Describes a GPU. CUDA must be initialised.
    pub fn with_ordinal(ordinal: i32) -> Result<Self> {
        let driver = driver()?;
        let mut device = 0;
        let mut uuid = [0; 16];
        let mut name = [0u8; 256];
        // SAFETY: every pointer is to a local of the size that the call fills.
        unsafe {
            driver.cuDeviceGet(&mut device, ordinal)?;
            driver.cuDeviceGetUuid_v2(&mut uuid, device)?;
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `value` is writable.
            unsafe { driver.cuDeviceGetAttribute(&mut value, attribute, device) }.map(|()| value)
        };
        Ok(Self {
            ordinal,
            uuid,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            multiprocessors: attribute(MULTIPROCESSOR_COUNT)? as u32,
            concurrent_managed_access: attribute(CONCURRENT_MANAGED_ACCESS)? != 0,
            pageable_access: attribute(PAGEABLE_MEMORY_ACCESS)? != 0,
            is_under_mps: attribute(MPS_ENABLED).is_ok_and(|is_enabled| is_enabled != 0),
            nic_writes: NicWrites::from_attributes(
                attribute(RDMA_WRITES_ORDERING).unwrap_or(0),
                attribute(RDMA_FLUSH_OPTIONS).unwrap_or(0),
            ),
        })
    }

    /// The GPU of the calling thread's context, or else of any active primary one. This never blocks or initialises CUDA.
    pub fn in_use() -> Option<Self> {
        let driver = driver().ok()?;
        let (mut ordinal, mut count) = (0, 0);
        // SAFETY: the pointer is to a local.
        if unsafe { driver.cuCtxGetDevice(&mut ordinal) }.is_err() {
            // SAFETY: the pointer is to a local.
            unsafe { driver.cuDeviceGetCount(&mut count).ok()? };
            ordinal = (0..count).find(|&ordinal| primary_is_active(driver, ordinal).unwrap_or(false))?;
        }
        Self::with_ordinal(ordinal).ok()
    }

    /// The GPU's PCI address, as sysfs names it.
    pub fn pci_address(&self) -> Result<String> {
        let mut name = [0u8; 32];
        // SAFETY: the buffer is longer than the capacity.
        unsafe {
            driver()?.cuDeviceGetPCIBusId(name.as_mut_ptr().cast(), name.len() as c_int - 1, self.ordinal)?
        };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().to_lowercase())
    }

    /// Whether this GPU has peer access to the memory of `other`.
    pub fn reaches(&self, other: &Self) -> Result<bool> {
        let mut can = 0;
        // SAFETY: `can` is writable.
        unsafe { driver()?.cuDeviceCanAccessPeer(&mut can, self.ordinal, other.ordinal)? };
        Ok(can != 0)
    }
}

/// Formats a UUID as `nvidia-smi` does, without the `GPU-` prefix.
pub fn uuid_text(uuid: &Uuid) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(*uuid));
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-")
}

/// The newest CUDA version that the driver supports, as major and minor.
pub fn driver_version() -> Result<(i32, i32)> {
    let mut version = 0;
    // SAFETY: `version` is writable.
    unsafe { driver()?.cuDriverGetVersion(&mut version)? };
    Ok((version / 1000, version % 1000 / 10))
}

/// Initialises CUDA and lists the GPUs. It creates no context.
pub fn gpus() -> Result<Vec<Gpu>> {
    let driver = driver()?;
    let mut count = 0;
    // SAFETY: `count` is writable.
    unsafe {
        driver.cuInit(0)?;
        driver.cuDeviceGetCount(&mut count)?;
    }
    (0..count).map(Gpu::with_ordinal).collect()
}
