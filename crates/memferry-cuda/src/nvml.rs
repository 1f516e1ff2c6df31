//! Asking NVML, which is loaded at run time, which NVLink domain a GPU is in.

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use libloading::Library;

use crate::{Gpu, Uuid, driver, uuid_text};

const STATE_NOT_SUPPORTED: u8 = 0;
const STATE_COMPLETED: u8 = 3;
const ERROR_NOT_SUPPORTED: c_int = 3;

/// GPUs on different hosts reach each other over NVLink only if both of these are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clique {
    /// Never all zeros.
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

/// A driver that stands in for CUDA's stands in for NVML too.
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
    /// In words.
    pub cause: String,
    /// It is on a fabric, and may yet join it.
    pub may_change: bool,
}

/// Starts NVML for the question, which takes milliseconds.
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
    // NVML counts its users, so the application's own use goes on.
    let _ = call!(nvmlShutdown());
    asked.map(|()| answer.info)
}
