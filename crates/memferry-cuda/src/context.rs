//! The CUDA contexts that memferry works in. They belong to the application, which may destroy or reset them at
//! any time.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::OnceLock;

use parking_lot::{Mutex, ReentrantMutex, RwLock};

use crate::driver::Handle;
use crate::kernels::Kernels;
use crate::pointer::attribute_at;
use crate::stalls::{StallGuard, Stalls};
use crate::{Driver, Error, Gpu, Result, buffer_id_at, driver, status};

const CAPTURE_MODE_RELAXED: c_int = 2;
const DEVICE_POINTER: c_int = 3;
const STREAM_NON_BLOCKING: u32 = 1;
const LEGACY_STREAM: Handle = 1;

/// A CUDA context that memferry has used. There is one record for each context, and it is never freed.
pub struct Context {
    pub(crate) driver: &'static Driver,
    handle: Handle,
    id: u64,
    gpu: Gpu,
    /// The address and buffer id of a pinned page that we allocate in a non-primary context. Such a context's
    /// handle dangles once it is destroyed, so `is_alive` queries the page instead. `None` for a primary
    /// context.
    probe_page: Option<(u64, u64)>,
    kernels: OnceLock<Kernels>,
    blocking_stream: Mutex<Option<Handle>>,
    stalls: Stalls,
}

static CONTEXTS: RwLock<Vec<&'static Context>> = RwLock::new(Vec::new());
static CREATING_RECORD: ReentrantMutex<()> = ReentrantMutex::new(());

impl Context {
    /// The primary context of a GPU, which this creates if need be.
    pub fn primary(ordinal: i32) -> Result<&'static Self> {
        let is_primary = |context: &Self| context.probe_page.is_none() && context.gpu.ordinal == ordinal;
        let latest = CONTEXTS.read().iter().copied().rfind(|context| is_primary(context));
        if let Some(context) = latest.filter(|context| context.is_alive()) {
            return Ok(context);
        }
        let driver = driver()?;
        // SAFETY: cuInit takes no pointer.
        unsafe { driver.cuInit(0)? };
        with_primary(driver, ordinal, |handle| Self::from_handle(driver, handle))
    }

    /// The primary context of a GPU, if the application has created it.
    pub fn active_primary(ordinal: i32) -> Option<&'static Self> {
        primary_is_active(driver().ok()?, ordinal).ok()?.then(|| Self::primary(ordinal).ok())?
    }

    /// Whether a GPU is known to have no primary context, and so no work on that context's streams. This never
    /// initialises CUDA.
    pub fn lacks_primary(ordinal: i32) -> bool {
        match driver().and_then(|driver| primary_is_active(driver, ordinal)) {
            Ok(is_active) => !is_active,
            Err(error) => error.status() == Some(status::NOT_INITIALIZED),
        }
    }

    /// The calling thread's context, or else any active primary one. This never initialises CUDA.
    pub fn any() -> Option<&'static Self> {
        let driver = driver().ok()?;
        let mut current = 0;
        let mut count = 0;
        // SAFETY: both pointers are to locals.
        unsafe { driver.cuCtxGetCurrent(&mut current).and(driver.cuDeviceGetCount(&mut count)).ok()? };
        match current {
            0 => (0..count).find_map(Self::active_primary),
            handle => Self::from_handle(driver, handle).ok(),
        }
    }

    /// What [`any`](Self::any) finds, or else the first GPU's primary context, which this creates.
    pub fn any_or_first_gpu() -> Result<&'static Self> {
        Self::any().map_or_else(|| Self::primary(0), Ok)
    }

    /// Every context that memferry has used, and that still exists.
    pub fn all() -> Vec<&'static Self> {
        let contexts = CONTEXTS.read().clone();
        contexts.into_iter().filter(|context| context.is_alive()).collect()
    }

    /// The context with this id, if memferry has used it. It may have been destroyed since.
    pub fn with_id(id: u64) -> Option<&'static Self> {
        CONTEXTS.read().iter().copied().rfind(|context| context.id == id)
    }

    /// Like `from_handle`, but it never blocks. Creating the record of a non-primary context would, so its GPU's
    /// primary context stands in for one that has no record yet.
    pub(crate) fn from_handle_at_once(driver: &'static Driver, handle: Handle) -> Option<&'static Self> {
        let (mut id, mut ordinal) = (0, 0);
        // SAFETY: the driver has just reported this handle.
        unsafe { driver.cuCtxGetId(handle, &mut id).ok()? };
        Self::with_id(id).or_else(|| {
            let _entered = Entered::push(driver, handle).ok()?;
            // SAFETY: the pointer is to a local.
            unsafe { driver.cuCtxGetDevice(&mut ordinal).ok()? };
            Self::active_primary(ordinal)
        })
    }

    /// Finds or creates the record for a handle that the driver has just returned. The driver reuses handles,
    /// so records are keyed by context id.
    pub(crate) fn from_handle(driver: &'static Driver, handle: Handle) -> Result<&'static Self> {
        let mut id = 0;
        // SAFETY: the driver has just reported this handle.
        unsafe { driver.cuCtxGetId(handle, &mut id)? };
        let find = || Self::with_id(id);
        if let Some(context) = find() {
            return Ok(context);
        }
        // Allocating the probe page below calls the allocation hooks, whose listener re-enters this function.
        if CREATING_RECORD.is_owned_by_current_thread() {
            return Err(Error::NoContext);
        }
        let _creating = CREATING_RECORD.lock();
        if let Some(context) = find() {
            return Ok(context);
        }
        let _entered = Entered::push(driver, handle)?;
        let mut ordinal = 0;
        let mut page = 0;
        // SAFETY: the pointers are to locals and a temporary.
        let probe_page = unsafe {
            driver.cuCtxGetDevice(&mut ordinal)?;
            if primary_is_active(driver, ordinal)? && with_primary(driver, ordinal, Ok)? == handle {
                // Our streams live in the primary context, so it must outlast the application's last release.
                driver.cuDevicePrimaryCtxRetain(&mut 0, ordinal)?;
                None
            } else {
                driver.cuMemHostAlloc(&mut page, 1, 0)?;
                Some((page, buffer_id_at(page).ok_or(Error::NoContext)?))
            }
        };
        let gpu = Gpu::with_ordinal(ordinal)?;
        let context = Box::leak(Box::new(Self {
            driver,
            handle,
            id,
            gpu,
            probe_page,
            kernels: OnceLock::new(),
            blocking_stream: Mutex::new(None),
            stalls: Stalls::default(),
        }));
        CONTEXTS.write().push(context);
        Ok(context)
    }

    /// False once the context has been destroyed or reset.
    pub fn is_alive(&self) -> bool {
        let mut id = 0;
        match self.probe_page {
            Some((page, buffer_id)) => buffer_id_at(page) == Some(buffer_id),
            // SAFETY: a primary context's handle stays valid, and `id` is writable.
            None => unsafe { self.driver.cuCtxGetId(self.handle, &mut id) }.is_ok() && id == self.id,
        }
    }

    /// The context's id, which is unique for the life of the process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The GPU that the context is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Makes the context current until the guard is dropped.
    pub fn enter(&self) -> Result<Entered> {
        if self.is_alive() { Entered::push(self.driver, self.handle) } else { Err(Error::NoContext) }
    }

    /// Queries an event without making the context current, which the query does not need and a polling loop would pay for.
    ///
    /// # Safety
    ///
    /// The event must have been created in this context, and not be destroyed.
    pub(crate) unsafe fn event_is_done(&self, event: Handle) -> Result<bool> {
        if !self.is_alive() {
            return Err(Error::NoContext);
        }
        let _relaxed = RelaxedCapture::begin(self.driver)?;
        // SAFETY: the caller vouches for the event, and its context still exists.
        unsafe { self.driver.event_is_done(event) }
    }

    /// Compiles and loads the kernels, so that the first batch need not.
    pub fn load_kernel(&self) -> Result<()> {
        self.kernels().map(drop)
    }

    pub(crate) fn has_kernels(&self) -> bool {
        self.kernels.get().is_some()
    }

    pub(crate) fn kernels(&self) -> Result<Kernels> {
        static LOADING: Mutex<()> = Mutex::new(());
        let _loading = (!self.has_kernels()).then(|| LOADING.lock());
        if let Some(loaded) = self.kernels.get() {
            return Ok(*loaded);
        }
        let _entered = self.enter()?;
        let _stall = self.stalls.stall();
        let loaded = Kernels::load(self.driver)?;
        Ok(*self.kernels.get_or_init(|| loaded))
    }

    pub(crate) fn create_stream(&self, _entered: &Entered) -> Result<Handle> {
        let mut stream = 0;
        // SAFETY: `stream` is writable.
        unsafe { self.driver.cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)? };
        Ok(stream)
    }

    /// Queues work on a private stream and waits for it, so that none of the application's streams stalls.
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

    /// Makes a driver call that synchronises the context, such as a free. The call is postponed while any
    /// stream waits for a request. It is skipped if the context is gone by then, since that released the
    /// resource too.
    pub(crate) fn release(&'static self, call: impl FnOnce(&Driver) -> Result<()> + Send + 'static) {
        crate::when_no_stream_waits(move || {
            let _stall = self.stalls.stall();
            let _ = self.enter().and_then(|_entered| call(self.driver));
        });
    }

    /// `None` while a call of ours stalls the context, so that a launch would block. Otherwise no such call begins
    /// until the guard is dropped.
    pub fn unless_stalled(&self) -> Option<StallGuard<'_>> {
        self.stalls.unless_stalled()
    }

    /// Whether the default stream of any context that we have used, or a stream that synchronises with it, has work.
    ///
    /// Work on non-blocking streams does not show. The calls that would see it, `cuCtxSynchronize` and
    /// `cuCtxRecordEvent`, invalidate any graph that another thread is capturing.
    pub fn any_is_busy() -> bool {
        Self::all().into_iter().any(|context| context.default_stream_is_busy().unwrap_or(false))
    }

    fn default_stream_is_busy(&self) -> Result<bool> {
        let _entered = self.enter()?;
        let mut capture = 0;
        // SAFETY: the context is current, so its legacy stream is valid, and `capture` is writable.
        unsafe {
            // This fails harmlessly while a blocking stream captures a graph, which the query would invalidate.
            self.driver.cuStreamIsCapturing(LEGACY_STREAM, &mut capture)?;
            self.driver.stream_is_done(LEGACY_STREAM).map(|is_done| !is_done)
        }
    }

    /// Whether this context's kernels may access an address, as they may another GPU's once peer access is enabled.
    pub fn can_access(&self, address: u64) -> bool {
        self.enter().and_then(|_entered| attribute_at(self.driver, DEVICE_POINTER, address)).is_ok()
    }

    /// Lets this context access the `cudaMalloc` memory of `peer`, for as long as both last. The driver maps every such
    /// allocation, which may wait for the GPU, so nothing is done while a stream waits for a request.
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        let enable = || {
            let (_stall, _entered) = (self.stalls.stall(), self.enter()?);
            if !peer.is_alive() {
                return Err(Error::NoContext);
            }
            // SAFETY: the peer's context exists.
            match unsafe { self.driver.cuCtxEnablePeerAccess(peer.handle, 0) } {
                Err(error) if error.status() == Some(status::PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
                result => result,
            }
        };
        crate::waits::unless_a_stream_waits(enable).unwrap_or(Err(Error::StreamWaits))
    }

    /// Calls `cuMemAdvise`. The advice is about a GPU, or about the host if `gpu` is `None`.
    pub fn advise(&self, address: u64, size: usize, advice: i32, gpu: Option<i32>) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the driver validates the range, whose bytes do not change.
        unsafe { self.driver.cuMemAdvise(address, size, advice, gpu.unwrap_or(-1)) }
    }

    /// Copies between any two kinds of memory, and waits for the copy.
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

/// A guard that keeps a context current. Dropping it restores the thread's previous context and capture mode.
pub struct Entered {
    driver: &'static Driver,
    _relaxed: RelaxedCapture,
}

impl Entered {
    fn push(driver: &'static Driver, context: Handle) -> Result<Self> {
        let relaxed = RelaxedCapture::begin(driver)?;
        // SAFETY: the callers know that the context exists.
        unsafe { driver.cuCtxPushCurrent_v2(context)? };
        Ok(Self { driver, _relaxed: relaxed })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes, on the same thread, what `push` did.
        let _ = unsafe { self.driver.cuCtxPopCurrent_v2(&mut 0) };
    }
}

/// Relaxes the thread's capture mode until it is dropped. In the default mode, our calls would invalidate a graph that any
/// thread is capturing.
struct RelaxedCapture {
    driver: &'static Driver,
    previous_mode: c_int,
    _on_this_thread: PhantomData<*mut ()>,
}

impl RelaxedCapture {
    fn begin(driver: &'static Driver) -> Result<Self> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode)? };
        Ok(Self { driver, previous_mode: mode, _on_this_thread: PhantomData })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        let _ = unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut self.previous_mode) };
    }
}

pub(crate) fn primary_is_active(driver: &Driver, ordinal: i32) -> Result<bool> {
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
