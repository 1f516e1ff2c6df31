//! Hosts, the NVLink fabric between them, and the part of NVML that reports it.

use std::ffi::{CStr, c_char, c_void};

use crate::Out;
use crate::controls::setting;
use crate::ipc::Handle;
use crate::status::{INVALID_DEVICE, INVALID_VALUE, NOT_PERMITTED, Status, require};

/// `CUmemAllocationHandleType`.
pub(crate) const DESCRIPTOR: i32 = 1;
pub(crate) const FABRIC: i32 = 8;

/// The physical GPU numbers of host `n` start at `n` times this.
const GPUS_PER_HOST: u64 = 16;

pub(crate) fn first_gpu_of_this_host() -> u64 {
    setting("MEMFERRY_SIM_HOST", 0) * GPUS_PER_HOST
}

pub(crate) fn is_on_this_host(gpu: u64) -> bool {
    gpu / GPUS_PER_HOST * GPUS_PER_HOST == first_gpu_of_this_host()
}

/// This host's cluster and clique. Cluster 0 means that it is on no fabric.
fn cluster_and_clique() -> [u32; 2] {
    ["MEMFERRY_SIM_CLUSTER", "MEMFERRY_SIM_CLIQUE"].map(|name| setting(name, 0) as u32)
}

pub(crate) fn require_imex_for(handle_types: i32) -> Status {
    require(handle_types & FABRIC == 0 || setting("MEMFERRY_SIM_IMEX", 0) == 1, NOT_PERMITTED)
}

impl Handle {
    /// Exports a chunk or a pool that was created for these handle types.
    pub(crate) fn share(mut self, handle_types: i32, kind: i32, output: *mut c_void) -> Status {
        require(matches!(kind, DESCRIPTOR | FABRIC) && handle_types & kind != 0, INVALID_VALUE)?;
        self.fabric = cluster_and_clique();
        if kind == FABRIC {
            Out(output.cast()).set(self)
        } else {
            Out(output.cast()).set(self.to_descriptor()?)
        }
    }

    pub(crate) fn from_shareable(shareable: usize, kind: i32) -> Status<Self> {
        require_imex_for(kind)?;
        let handle = match kind {
            // SAFETY: for this kind the caller passes the address of the 64 bytes that it was given.
            FABRIC => unsafe { (shareable as *const Self).read_unaligned() },
            _ => Self::from_descriptor(shareable)?,
        };
        let is_in_clique = kind == FABRIC && handle.fabric[0] != 0 && handle.fabric == cluster_and_clique();
        require(is_on_this_host(handle.gpu) || is_in_clique, INVALID_DEVICE).map(|()| handle)
    }
}

/// `nvmlGpuFabricInfo_v2_t`.
#[repr(C)]
struct FabricInfo {
    version: u32,
    cluster: [u8; 16],
    status: i32,
    clique: u32,
    state: u8,
    health: u32,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> i32 {
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: &mut usize) -> i32 {
    const NOT_FOUND: i32 = 6;
    *device = 1;
    // SAFETY: the caller passes a C string.
    if unsafe { CStr::from_ptr(uuid) }.to_bytes().starts_with(b"GPU-73696d75-6c61-") { 0 } else { NOT_FOUND }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfoV(_device: usize, info: &mut FabricInfo) -> i32 {
    const VERSION_MISMATCH: i32 = 25;
    if info.version != 36 | 2 << 24 {
        return VERSION_MISMATCH;
    }
    let ([cluster, clique], state) = (cluster_and_clique(), setting("MEMFERRY_SIM_FABRIC_STATE", 3) as u8);
    *info = FabricInfo {
        cluster: u128::from(cluster).to_be_bytes(),
        status: 0,
        clique,
        state,
        health: 0,
        ..*info
    };
    0
}
