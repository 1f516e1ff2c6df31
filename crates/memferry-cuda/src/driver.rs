//! The table of driver functions.
//!
//! Names carry their version suffix, because the meaning of a bare name changes between releases. Every
//! function but `cuMemcpyBatchAsync` exists in drivers 12.0 to 13. Status codes stay integers, because a newer
//! driver may add more.

use std::ffi::{CStr, OsString, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

use crate::bus::CopyBatch;
use crate::ipc::IpcHandle;
use crate::pool::PoolPointer;
use crate::{Error, Result, status};

/// The environment variable that names a driver to load instead of `libcuda.so.1`.
pub const LIBRARY_VARIABLE: &str = "MEMFERRY_CUDA_LIBRARY";

/// A context, stream, event, module or function. The driver's pointers are opaque and not tied to a thread.
pub(crate) type Handle = usize;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    pub(crate) kind: c_int,
    pub(crate) id: c_int,
}

impl Location {
    pub(crate) fn gpu(ordinal: i32) -> Self {
        Self { kind: 1, id: ordinal }
    }
}

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(crate) const HANDLE_DESCRIPTOR: c_int = 1;
/// `CU_MEM_HANDLE_TYPE_FABRIC`.
pub(crate) const HANDLE_FABRIC: c_int = 8;

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct ChunkProperties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    unused: [u64; 2],
}

impl ChunkProperties {
    pub(crate) fn on_gpu(ordinal: i32, handle_types: c_int) -> Self {
        const PINNED: c_int = 1;
        Self { kind: PINNED, handle_types, location: Location::gpu(ordinal), unused: [0; 2] }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct AccessRights {
    location: Location,
    flags: c_int,
}

impl AccessRights {
    pub(crate) fn read_write(ordinal: i32) -> Self {
        Self { location: Location::gpu(ordinal), flags: 3 }
    }
}

macro_rules! driver_functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The loaded driver.
        #[allow(non_snake_case)]
        pub struct Driver {
            pub(crate) library: Library,
            /// `None` before driver 12.8.
            pub(crate) copy_batch: Option<CopyBatch>,
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            fn resolve(library: Library) -> std::result::Result<Self, String> {
                Ok(Self {
                    // SAFETY: the signature is the one that cuda.h declares for this name.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| {
                        format!("it lacks {}; memferry needs driver 12.0 or newer", stringify!($name))
                    })?,)*
                    // SAFETY: as above.
                    copy_batch: unsafe { library.get("cuMemcpyBatchAsync") }.ok().map(|symbol| *symbol),
                    library,
                })
            }

            $(
                /// Calls the driver function of this name.
                ///
                /// # Safety
                ///
                /// The arguments must be what cuda.h asks for.
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    // SAFETY: the caller vouches for the arguments.
                    self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
                }
            )*
        }
    };
}

driver_functions! {
    cuInit(flags: c_uint);
    cuGetErrorName(status: c_int, name: *mut *const c_char);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, capacity: c_int, device: c_int);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    cuDeviceGetPCIBusId(name: *mut c_char, capacity: c_int, device: c_int);
    cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);
    cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxEnablePeerAccess(peer: Handle, flags: c_uint);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxGetId(context: Handle, id: *mut u64);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuPointerGetAttribute(value: *mut c_void, attribute: c_int, address: u64);
    cuPointerGetAttributes(count: c_uint, attributes: *const c_int, values: *const *mut c_void, address: u64);
    cuMemAlloc_v2(address: *mut u64, size: usize);
    cuMemAllocManaged(address: *mut u64, size: usize, flags: c_uint);
    cuMemAllocAsync(address: *mut u64, size: usize, stream: Handle);
    cuMemFree_v2(address: u64);
    cuMemFreeAsync(address: u64, stream: Handle);
    cuMemAddressReserve(address: *mut u64, size: usize, alignment: usize, hint: u64, flags: u64);
    cuMemAddressFree(address: u64, size: usize);
    cuMemCreate(chunk: *mut u64, size: usize, properties: *const ChunkProperties, flags: u64);
    cuMemRelease(chunk: u64);
    cuMemMap(address: u64, size: usize, offset: usize, chunk: u64, flags: u64);
    cuMemUnmap(address: u64, size: usize);
    cuMemSetAccess(address: u64, size: usize, rights: *const AccessRights, count: usize);
    cuMemGetAccess(flags: *mut u64, location: *const Location, address: u64);
    cuMemRetainAllocationHandle(chunk: *mut u64, address: u64);
    cuMemExportToShareableHandle(shareable: *mut c_void, chunk: u64, kind: c_int, flags: u64);
    cuMemImportFromShareableHandle(chunk: *mut u64, shareable: usize, kind: c_int);
    cuMemPoolExportToShareableHandle(shareable: *mut c_void, pool: Handle, kind: c_int, flags: u64);
    cuMemPoolImportFromShareableHandle(pool: *mut Handle, shareable: usize, kind: c_int, flags: u64);
    cuMemPoolExportPointer(pointer: *mut PoolPointer, address: u64);
    cuMemPoolImportPointer(address: *mut u64, pool: Handle, pointer: *mut PoolPointer);
    cuMemPoolSetAccess(pool: Handle, rights: *const AccessRights, count: usize);
    cuMemPoolDestroy(pool: Handle);
    cuMemAdvise(address: u64, size: usize, advice: c_int, device: c_int);
    cuMemPrefetchAsync(address: u64, size: usize, device: c_int, stream: Handle);
    cuMemHostAlloc(address: *mut u64, size: usize, flags: c_uint);
    cuMemFreeHost(address: u64);
    cuMemHostRegister_v2(address: u64, size: usize, flags: c_uint);
    cuMemHostUnregister(address: u64);
    cuMemHostGetDevicePointer_v2(device_address: *mut u64, address: u64, flags: c_uint);
    cuIpcGetMemHandle(handle: *mut IpcHandle, base: u64);
    cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: u64);
    cuMemcpyAsync(destination: u64, source: u64, size: usize, stream: Handle);
    cuMemsetD8Async(address: u64, value: u8, size: usize, stream: Handle);
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamGetCtx(stream: Handle, context: *mut Handle);
    cuStreamGetId(stream: Handle, id: *mut u64);
    cuStreamIsCapturing(stream: Handle, status: *mut c_int);
    cuStreamQuery(stream: Handle);
    cuStreamWaitValue32_v2(stream: Handle, address: u64, value: u32, flags: c_uint);
    cuStreamWriteValue32_v2(stream: Handle, address: u64, value: u32, flags: c_uint);
    cuStreamSynchronize(stream: Handle);
    cuStreamDestroy_v2(stream: Handle);
    cuMemGetHandleForAddressRange(handle: *mut c_int, address: u64, size: usize, kind: c_int, flags: u64);
    cuPointerSetAttribute(value: *const c_uint, attribute: c_int, address: u64);
    cuFlushGPUDirectRDMAWrites(target: c_int, scope: c_int);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventDestroy_v2(event: Handle);
    cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphExecDestroy(executable: Handle);
    cuGraphDestroy(graph: Handle);
    cuModuleLoadData(module: *mut Handle, image: *const c_void);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: Handle, parameters: *const *const c_void, extra: *const *const c_void
    );
}

impl Driver {
    fn load() -> Result<Self> {
        let name = std::env::var_os(LIBRARY_VARIABLE).filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| OsString::from("libcuda.so.1"));
        let unusable = |why: String| Error::NoDriver(format!("cannot load {}: {why}", name.display()));
        // SAFETY: loading a CUDA driver runs only its own constructors; it does nothing until cuInit.
        let library = unsafe { Library::new(&name) }.map_err(|error| {
            unusable(std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
        })?;
        Self::resolve(library).map_err(unusable)
    }

    #[inline]
    pub(crate) fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == status::SUCCESS { Ok(()) } else { Err(self.failure(call, status)) }
    }

    #[cold]
    fn failure(&self, call: &'static str, status: c_int) -> Error {
        let mut text = ptr::null();
        // SAFETY: `text` is writable, and the driver's names are static C strings.
        let name = unsafe {
            ((self.cuGetErrorName)(status, &mut text) == status::SUCCESS && !text.is_null())
                .then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        Error::Call { call, status, name: name.unwrap_or_else(|| format!("CUDA error {status}")) }
    }

    /// Whether an event has completed, by `cuEventQuery`.
    ///
    /// # Safety
    ///
    /// The event must exist.
    pub(crate) unsafe fn event_is_done(&self, event: Handle) -> Result<bool> {
        // SAFETY: the caller passes a live event.
        self.is_done("cuEventQuery", unsafe { (self.cuEventQuery)(event) })
    }

    /// Whether a stream has no work left, by `cuStreamQuery`.
    ///
    /// # Safety
    ///
    /// The stream must exist.
    pub(crate) unsafe fn stream_is_done(&self, stream: Handle) -> Result<bool> {
        // SAFETY: the caller passes a live stream.
        self.is_done("cuStreamQuery", unsafe { (self.cuStreamQuery)(stream) })
    }

    /// Interprets a query's status, without building an error value for work that is merely still running.
    fn is_done(&self, call: &'static str, status: c_int) -> Result<bool> {
        match status {
            status::SUCCESS => Ok(true),
            status::NOT_READY => Ok(false),
            status => Err(self.failure(call, status)),
        }
    }

    /// Calls `cuPointerGetAttributes`. Returns false if CUDA is not initialised, in which case no GPU memory
    /// exists.
    ///
    /// # Safety
    ///
    /// For each attribute, `values` must have a writable pointer with room for that attribute's type.
    pub(crate) unsafe fn query_pointer(
        &self,
        attributes: &[c_int],
        values: &[*mut c_void],
        address: u64,
    ) -> Result<bool> {
        // SAFETY: the caller passes a value of the right type for each attribute.
        match unsafe {
            (self.cuPointerGetAttributes)(
                attributes.len() as c_uint,
                attributes.as_ptr(),
                values.as_ptr(),
                address,
            )
        } {
            status::SUCCESS => Ok(true),
            status::NOT_INITIALIZED | status::STUB_LIBRARY | status::NO_DEVICE => Ok(false),
            status => Err(self.failure("cuPointerGetAttributes", status)),
        }
    }
}

#[inline]
pub(crate) fn loaded() -> &'static Result<Driver> {
    static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
    DRIVER.get_or_init(Driver::load)
}

/// Whether the driver can be loaded. Without it, all memory is host memory.
#[inline]
pub fn has_driver() -> bool {
    loaded().is_ok()
}

/// The driver, loaded on the first call. Loading does not initialise CUDA.
pub fn driver() -> Result<&'static Driver> {
    loaded().as_ref().map_err(Clone::clone)
}
