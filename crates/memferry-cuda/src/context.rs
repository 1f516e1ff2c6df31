//! GPUs and their contexts.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;

use parking_lot::{Mutex, RwLock};

use crate::driver::Handle;
use crate::{Driver, Error, Result, driver};

const ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
const CAPTURE_MODE_RELAXED: c_int = 2;
const STREAM_NON_BLOCKING: u32 = 1;
const PTX: &str = concat!(include_str!("../kernel/copy.ptx"), "\0");

/// Names a GPU in every process, whatever `CUDA_VISIBLE_DEVICES` says.
pub type Uuid = [u8; 16];

/// A GPU that this process can see.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its number in this process.
    pub ordinal: i32,
    /// Its name everywhere.
    pub uuid: Uuid,
    /// Its model.
    pub name: String,
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
}

impl Gpu {
    fn describe(driver: &Driver, ordinal: i32) -> Result<Self> {
        let (mut device, mut uuid, mut name, mut multiprocessors) = (0, [0; 16], [0u8; 256], 0);
        // SAFETY: every pointer is to a local of the size that the call fills.
        unsafe {
            driver.cuDeviceGet(&mut device, ordinal)?;
            driver.cuDeviceGetUuid_v2(&mut uuid, device)?;
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
            driver.cuDeviceGetAttribute(&mut multiprocessors, ATTRIBUTE_MULTIPROCESSOR_COUNT, device)?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { ordinal, uuid, name, multiprocessors: multiprocessors as u32 })
    }
}

/// Initialises CUDA and lists the GPUs. It creates no context.
pub fn gpus() -> Result<Vec<Gpu>> {
    let (driver, mut count) = (driver()?, 0);
    // SAFETY: `count` is writable.
    unsafe {
        driver.cuInit(0)?;
        driver.cuDeviceGetCount(&mut count)?;
    }
    (0..count).map(|ordinal| Gpu::describe(driver, ordinal)).collect()
}

/// A CUDA context that memferry has met. There is one record for each, and it is never freed.
pub struct Context {
    pub(crate) driver: &'static Driver,
    handle: Handle,
    id: u64,
    gpu: Gpu,
    kernel: Mutex<Option<Handle>>,
    blocking_stream: Mutex<Option<Handle>>,
}

static CONTEXTS: RwLock<Vec<&'static Context>> = RwLock::new(Vec::new());

impl Context {
    /// The primary context of a GPU, which this creates if need be.
    pub fn primary(ordinal: i32) -> Result<&'static Self> {
        let driver = driver()?;
        // SAFETY: cuInit takes no pointer.
        unsafe { driver.cuInit(0)? };
        with_primary(driver, ordinal, |handle| Self::adopt(driver, handle, ordinal))
    }

    /// A context for memory that names none. It never creates one.
    pub(crate) fn active_on(driver: &'static Driver, ordinal: i32) -> Result<&'static Self> {
        if primary_is_active(driver, ordinal)? {
            return with_primary(driver, ordinal, |handle| Self::adopt(driver, handle, ordinal));
        }
        let (mut current, mut device) = (0, -1);
        // SAFETY: both pointers are to locals.
        unsafe {
            driver.cuCtxGetCurrent(&mut current)?;
            if current != 0 {
                driver.cuCtxGetDevice(&mut device)?;
            }
        }
        if device == ordinal { Self::adopt(driver, current, ordinal) } else { Err(Error::NoContext) }
    }

    /// The record of a live context. Handles are reused, so records go by the context's id.
    pub(crate) fn adopt(driver: &'static Driver, handle: Handle, ordinal: i32) -> Result<&'static Self> {
        let mut id = 0;
        // SAFETY: the driver has just reported this handle.
        unsafe { driver.cuCtxGetId(handle, &mut id)? };
        let find = |contexts: &[&'static Self]| contexts.iter().copied().find(|context| context.id == id);
        if let Some(context) = find(&CONTEXTS.read()) {
            return Ok(context);
        }
        let mut contexts = CONTEXTS.write();
        if let Some(context) = find(&contexts) {
            return Ok(context);
        }
        let gpu = Gpu::describe(driver, ordinal)?;
        if primary_is_active(driver, ordinal)? && with_primary(driver, ordinal, Ok)? == handle {
            // Our streams live in it, so it must outlast the application's last release.
            // SAFETY: the pointer is to a temporary.
            unsafe { driver.cuDevicePrimaryCtxRetain(&mut 0, ordinal)? };
        }
        let (kernel, blocking_stream) = Default::default();
        let context = Box::leak(Box::new(Self { driver, handle, id, gpu, kernel, blocking_stream }));
        contexts.push(context);
        Ok(context)
    }

    /// Unique for the life of the process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Makes the context current until the guard is dropped.
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the driver validates the handle.
        unsafe { self.driver.cuCtxPushCurrent_v2(self.handle)? };
        let mut entered = Entered { driver: self.driver, capture_mode: None, _on_this_thread: PhantomData };
        let (mut id, mut mode) = (0, CAPTURE_MODE_RELAXED);
        // SAFETY: the pointers are to locals.
        unsafe {
            if self.driver.cuCtxGetId(self.handle, &mut id).is_err() || id != self.id {
                return Err(Error::NoContext);
            }
            // In the default mode, our calls would invalidate a graph that any thread is capturing.
            self.driver.cuThreadExchangeStreamCaptureMode(&mut mode)?;
        }
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    /// Compiles and loads the copy kernel, so that the first batch need not.
    pub fn load_kernel(&self) -> Result<()> {
        self.kernel().map(drop)
    }

    pub(crate) fn kernel(&self) -> Result<Handle> {
        let mut kernel = self.kernel.lock();
        if let Some(function) = *kernel {
            return Ok(function);
        }
        let _entered = self.enter()?;
        let (mut module, mut function) = (0, 0);
        // SAFETY: the PTX and the name end in NUL, and the other pointers are to locals.
        unsafe {
            self.driver.cuModuleLoadData(&mut module, PTX.as_ptr().cast())?;
            self.driver.cuModuleGetFunction(&mut function, module, c"memferry_copy".as_ptr())?;
        }
        Ok(*kernel.insert(function))
    }

    pub(crate) fn create_stream(&self, _entered: &Entered) -> Result<Handle> {
        let mut stream = 0;
        // SAFETY: `stream` is writable.
        unsafe { self.driver.cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)? };
        Ok(stream)
    }

    /// Queues work on a stream of ours and waits for it, which stalls none of the application's streams.
    pub(crate) fn run_blocking(&self, work: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
        let entered = self.enter()?;
        let stream = match &mut *self.blocking_stream.lock() {
            Some(stream) => *stream,
            none => *none.insert(self.create_stream(&entered)?),
        };
        let queued = work(stream);
        // SAFETY: the stream is never destroyed.
        queued.and(unsafe { self.driver.cuStreamSynchronize(stream) })
    }

    /// Copies between any two kinds of memory, and waits for it.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid, and nothing else may write them meanwhile.
    pub unsafe fn copy(&self, source: u64, destination: u64, length: u64) -> Result<()> {
        if length == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges, and the copy ends before we return.
        self.run_blocking(|stream| unsafe {
            self.driver.cuMemcpyAsync(destination, source, length as usize, stream)
        })
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "context {} on GPU {}", self.id, self.gpu.ordinal)
    }
}

/// Proof that a context is current. Dropping it restores the thread's own.
pub struct Entered {
    driver: &'static Driver,
    capture_mode: Option<c_int>,
    _on_this_thread: PhantomData<*mut ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes, on the same thread, what `enter` did.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                let _ = self.driver.cuThreadExchangeStreamCaptureMode(mode);
            }
            let _ = self.driver.cuCtxPopCurrent_v2(&mut 0);
        }
    }
}

fn primary_is_active(driver: &Driver, ordinal: i32) -> Result<bool> {
    let mut active = 0;
    // SAFETY: both pointers are writable.
    unsafe { driver.cuDevicePrimaryCtxGetState(ordinal, &mut 0, &mut active)? };
    Ok(active != 0)
}

fn with_primary<T>(driver: &Driver, ordinal: i32, work: impl FnOnce(Handle) -> Result<T>) -> Result<T> {
    let mut handle = 0;
    // SAFETY: `handle` is writable.
    unsafe { driver.cuDevicePrimaryCtxRetain(&mut handle, ordinal)? };
    let result = work(handle);
    // SAFETY: this balances the retain above.
    unsafe { driver.cuDevicePrimaryCtxRelease_v2(ordinal)? };
    result
}
