//! Finds a GPU's NVLink domain through NVML, which is loaded at run time.

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use libloading::Library;

use crate::{Gpu, Uuid, driver, uuid_text};

const STATE_NOT_SUPPORTED: u8 = 0;
const STATE_COMPLETED: u8 = 3;
const ERROR_NOT_SUPPORTED: c_int = 3;

/// An NVLink partition. GPUs on different hosts reach each other only if both fields are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clique {
    /// The cluster's UUID, which is never all zeros.
    pub cluster: Uuid,
    /// The partition of the cluster.
    pub id: u32,
}

/// `nvmlGpuFabricInfo_t`.
#[repr(C)]
#[derive(Default)]
struct FabricInfo {
    cluster: Uuid,
    status: c_int,
    clique: u32,
    state: u8,
}

/// `nvmlGpuFabricInfo_v2_t`.
#[repr(C)]
#[derive(Default)]
struct VersionedFabricInfo {
    version: u32,
    info: FabricInfo,
    health: u32,
}

/// The library that provides NVML. If the CUDA driver exports NVML's functions, as the simulated one does, it
/// is used instead.
fn library() -> Result<&'static Library, String> {
    static NVML: LazyLock<Result<Library, String>> = LazyLock::new(|| {
        // SAFETY: loading NVML runs only its own constructors.
        unsafe { Library::new("libnvidia-ml.so.1") }
            .map_err(|_| "libnvidia-ml.so.1 cannot be loaded".to_owned())
    });
    let driver = &driver().map_err(|error| error.to_string())?.library;
    // SAFETY: the symbol is only looked up.
    match unsafe { driver.get::<*const ()>("nvmlInit_v2") } {
        Ok(_) => Ok(driver),
        Err(_) => NVML.as_ref().map_err(Clone::clone),
    }
}

/// Why a GPU is in no clique.
#[derive(Clone, Debug)]
pub struct NoClique {
    /// The reason, as text for the user.
    pub cause: String,
    /// True if the GPU is on a fabric and may still join it, so that asking again is worthwhile.
    pub may_change: bool,
}

/// Asks NVML for the GPU's clique. This initialises NVML and shuts it down again, which takes milliseconds.
pub fn clique_of(gpu: &Gpu) -> Result<Clique, NoClique> {
    let info = library().and_then(|nvml| fabric_info(nvml, gpu));
    let FabricInfo { cluster, status, clique, state } =
        info.map_err(|cause| NoClique { cause, may_change: false })?;
    let (cause, may_change) = match state {
        STATE_NOT_SUPPORTED => ("the GPU is not on an NVLink fabric".to_owned(), false),
        STATE_COMPLETED if status != 0 => {
            (format!("the GPU failed to join its fabric, with NVML error {status}"), true)
        }
        STATE_COMPLETED if cluster == [0; 16] => {
            ("the GPU's cluster UUID is all zeros, so its NVLinks end within this host".to_owned(), false)
        }
        STATE_COMPLETED => return Ok(Clique { cluster, id: clique }),
        _ => ("the GPU has not finished joining its fabric".to_owned(), true),
    };
    Err(NoClique { cause, may_change })
}

fn fabric_info(nvml: &Library, gpu: &Gpu) -> Result<FabricInfo, String> {
    /// Gives the function's status, or an error if NVML lacks it.
    macro_rules! call {
        ($name:ident($($argument:expr => $type:ty),*)) => {
            // SAFETY: the signature is the one that nvml.h declares, and the pointers are to locals.
            unsafe {
                nvml.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))
                    .map(|function| function($($argument),*))
                    .map_err(|_| format!("NVML lacks {}", stringify!($name)))
            }
        };
    }
    let check = |doing: &str, status: c_int| match status {
        0 => Ok(()),
        _ => Err(format!("NVML cannot {doing}: error {status}")),
    };
    let name = CString::new(format!("GPU-{}", uuid_text(&gpu.uuid))).unwrap_or_default();
    let version = size_of::<VersionedFabricInfo>() as u32 | 2 << 24;
    let (mut device, mut answer) = (0, VersionedFabricInfo { version, ..Default::default() });

    check("start", call!(nvmlInit_v2())?)?;
    let mut ask = || {
        let found =
            call!(nvmlDeviceGetHandleByUUID(name.as_ptr() => *const c_char, &mut device => *mut usize));
        check("find the GPU", found?)?;
        let status = call!(nvmlDeviceGetGpuFabricInfoV(device => usize, &mut answer => *mut VersionedFabricInfo))
            .or_else(|_| call!(nvmlDeviceGetGpuFabricInfo(device => usize, &mut answer.info => *mut FabricInfo)))?;
        if status == ERROR_NOT_SUPPORTED { Ok(()) } else { check("read the fabric's state", status) }
    };
    let asked = ask();
    // NVML counts initialisations, so this shutdown does not disturb the application's own use.
    let _ = call!(nvmlShutdown());
    asked.map(|()| answer.info)
}
