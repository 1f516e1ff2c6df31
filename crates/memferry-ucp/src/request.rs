//! The requests that programs hold. Our header lies just before the pointer, and their own bytes follow it.

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int};
use std::ptr::NonNull;
use std::sync::atomic::AtomicI8;
use std::sync::atomic::Ordering::{Acquire, Release};

use memferry::{Done, Error, Failure, Path};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use crate::abi::*;
use crate::call::{Call, Tells};
use crate::context::PRODUCT;
use crate::ffi::{Out, quietly, status_of};
use crate::memory::memory_type_at;
use crate::operation::Token;
use crate::status::{Result, Status, StatusPointer};

pub(crate) const HEADER_SIZE: usize = size_of::<Header>();
pub(crate) const MAX_DESCRIPTION: usize = 64;

/// How an operation ended.
#[derive(Clone, Copy)]
pub(crate) struct Ending {
    pub(crate) status: Status,
    pub(crate) info: ucp_tag_recv_info_t,
    pub(crate) path: Option<Path>,
}

impl Ending {
    #[inline]
    pub(crate) fn moved(sender_tag: u64, length: u64, path: Option<Path>) -> Self {
        Self { status: Status::OK, info: ucp_tag_recv_info_t { sender_tag, length: length as usize }, path }
    }
}

impl From<Status> for Ending {
    #[inline]
    fn from(status: Status) -> Self {
        Self { status, ..Self::moved(0, 0, None) }
    }
}

impl<B> From<&Done<B>> for Ending {
    #[inline(always)]
    fn from(done: &Done<B>) -> Self {
        Self::moved(0, done.length, Some(done.path))
    }
}

impl From<Error> for Ending {
    #[cold]
    fn from(error: Error) -> Self {
        let (tag, length) = error.truncated().unwrap_or_default();
        Self { status: error.into(), ..Self::moved(tag, length, None) }
    }
}

impl<B> From<Failure<B>> for Ending {
    #[inline(always)]
    fn from(failure: Failure<B>) -> Self {
        failure.error.into()
    }
}

/// Who has a request from a pool.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Both,
    /// The program has let go of it.
    Operation,
    /// The operation has ended.
    Program,
    Pool,
}

/// Only `status` is read without the worker's lock, and the rest of the ending once that is final. The program's own
/// space may be aligned to no more than a pointer.
#[repr(C)]
struct Header {
    status: AtomicI8,
    holder: Cell<Holder>,
    tells: Tells,
    /// Null if the space is the program's.
    pool: *const Pool,
    callback: Cell<Option<Callback>>,
    user_data: Pointer,
    info: Cell<ucp_tag_recv_info_t>,
    path: Cell<Option<Path>>,
    /// Of a posted tag receive, which alone can be cancelled.
    token: Cell<Option<Token>>,
    buffer: Cell<Pointer>,
}

/// What the program wants of each request.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    layout: Layout,
    init: Option<RequestHook>,
    cleanup: Option<RequestHook>,
}

impl Slots {
    const ALIGNMENT: usize = 16;
    /// From the start of a slot to the program's part.
    const OFFSET: usize = HEADER_SIZE.next_multiple_of(Self::ALIGNMENT);

    pub(crate) fn new(params: &Fields<ucp_params_t>) -> Result<Self> {
        let size = params.request_size().get().unwrap_or(0);
        let layout = Layout::from_size_align(size.saturating_add(Self::OFFSET), Self::ALIGNMENT);
        Ok(Self {
            layout: layout
                .map_err(|_| Status::invalid(format_args!("a request_size of {size} is too large")))?,
            init: params.request_init().get().flatten(),
            cleanup: params.request_cleanup().get().flatten(),
        })
    }
}

/// A worker's requests, with its lock. A program may free one after destroying the worker, so this can outlive it.
pub(crate) struct Pool {
    /// Callbacks run under it, as in UCX, and may call back in. Only a worker that threads share has one.
    lock: Option<ReentrantMutex<()>>,
    slots: Slots,
    free: RefCell<Vec<Request>>,
    all: RefCell<Vec<Request>>,
}

impl Pool {
    pub(crate) fn new(slots: Slots, is_shared: bool) -> Self {
        Self {
            lock: is_shared.then(ReentrantMutex::default),
            slots,
            free: RefCell::default(),
            all: RefCell::default(),
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        self.lock.as_ref().map(ReentrantMutex::lock)
    }

    /// A pending request for this call.
    #[inline(always)]
    pub(crate) fn request_for(&self, call: &Call) -> Request {
        let (request, pool) = match NonNull::new(call.request) {
            Some(space) => (Request(space), std::ptr::null()),
            None => {
                let spare = self.free.borrow_mut().pop();
                (spare.unwrap_or_else(|| self.grow()), std::ptr::from_ref(self))
            }
        };
        let header = Header {
            status: UCS_INPROGRESS.into(),
            holder: Holder::Both.into(),
            tells: call.tells,
            pool,
            callback: call.callback.into(),
            user_data: call.user_data,
            info: Ending::from(Status::OK).info.into(),
            path: None.into(),
            token: None.into(),
            buffer: Cell::default(),
        };
        // SAFETY: both kinds of request have room for the header, and nobody else is using this one.
        unsafe { request.header_pointer().write(header) };
        request
    }

    #[cold]
    fn grow(&self) -> Request {
        // SAFETY: the layout is not empty.
        let slot =
            NonNull::new(unsafe { alloc::alloc_zeroed(self.slots.layout) }).expect("memory for a request");
        // SAFETY: the slot is at least that long.
        let request = Request(unsafe { slot.add(Slots::OFFSET) }.cast());
        self.all.borrow_mut().push(request);
        // SAFETY: the program asked for this call on each new request.
        self.slots.init.inspect(|init| unsafe { init(request.pointer().0) });
        request
    }

    /// Every operation has gone, and no callback runs. The pool stays for good if the program still has requests.
    pub(crate) fn retire(self: Box<Self>) {
        let mut is_in_use = false;
        for request in self.all.take() {
            if let Holder::Both | Holder::Program = request.header().holder.get() {
                is_in_use = true;
                if request.status() == Status::IN_PROGRESS {
                    request.drop_callback();
                    request.complete(Status::CANCELLED.into());
                }
                continue;
            }
            // SAFETY: the program asked for this call on each request, whose slot `grow` allocated.
            unsafe {
                self.slots.cleanup.inspect(|cleanup| cleanup(request.pointer().0));
                alloc::dealloc(request.0.as_ptr().byte_sub(Slots::OFFSET).cast(), self.slots.layout);
            }
        }
        if is_in_use {
            Box::leak(self);
        }
    }
}

/// The pointer that the program has. Its header is valid until the program has seen the end, and let go of it.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Request(NonNull<std::ffi::c_void>);

impl Request {
    /// # Safety
    ///
    /// It must be a request that has not been freed.
    pub(crate) unsafe fn at(pointer: StatusPointer) -> Option<Self> {
        NonNull::new(pointer.0).filter(|_| pointer.status() == Status::IN_PROGRESS).map(Self)
    }

    #[inline]
    pub(crate) fn pointer(self) -> StatusPointer {
        StatusPointer(self.0.as_ptr())
    }

    #[inline]
    fn header_pointer(self) -> *mut Header {
        self.0.as_ptr().wrapping_byte_sub(HEADER_SIZE).cast()
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: see the type.
        unsafe { &*self.header_pointer() }
    }

    #[inline]
    fn pool(&self) -> Option<&Pool> {
        // SAFETY: a pool outlives its requests.
        unsafe { self.header().pool.as_ref() }
    }

    #[inline]
    pub(crate) fn status(self) -> Status {
        Status(self.header().status.load(Acquire))
    }

    pub(crate) fn token(self) -> Option<Token> {
        self.header().token.get().filter(|_| self.status() == Status::IN_PROGRESS)
    }

    #[inline]
    pub(crate) fn note(self, token: Option<Token>, buffer: Pointer) {
        self.header().token.set(token);
        self.header().buffer.set(buffer);
    }

    #[inline]
    pub(crate) fn drop_callback(self) {
        self.header().callback.set(None);
    }

    /// Ends it, and calls its callback, which may free it.
    #[inline(always)]
    pub(crate) fn complete(self, Ending { status, info, path }: Ending) {
        let header = self.header();
        let (callback, tells, user_data) = (header.callback.get(), header.tells, header.user_data);
        let is_ours_alone = header.holder.get() == Holder::Operation;
        if !is_ours_alone {
            header.holder.set(Holder::Program);
        }
        header.info.set(info);
        header.path.set(path);
        // From here on, another thread may pop a request off its stack.
        header.status.store(status.0, Release);
        if let Some(callback) = callback {
            type Plain = unsafe extern "C" fn(Request, Status, Pointer);
            type WithInfo = unsafe extern "C" fn(Request, Status, &ucp_tag_recv_info_t, Pointer);
            type WithLength = unsafe extern "C" fn(Request, Status, usize, Pointer);
            use std::mem::transmute;
            // SAFETY: the callback has the type that goes with its operation.
            unsafe {
                match tells {
                    Tells::Nothing => transmute::<Callback, Plain>(callback)(self, status, user_data),
                    Tells::TagAndLength => {
                        transmute::<Callback, WithInfo>(callback)(self, status, &info, user_data)
                    }
                    Tells::Length => {
                        transmute::<Callback, WithLength>(callback)(self, status, info.length, user_data)
                    }
                }
            }
        }
        if is_ours_alone {
            self.recycle();
        }
    }

    /// Nobody has it any more.
    #[inline]
    pub(crate) fn recycle(self) {
        if let Some(pool) = self.pool() {
            self.header().holder.set(Holder::Pool);
            pool.free.borrow_mut().push(self);
        }
    }

    /// The program lets go of it. Its operation runs on.
    #[inline]
    pub(crate) fn release(self, keeps_callback: bool) {
        let Some(pool) = self.pool() else { return };
        let _lock = pool.lock();
        match self.header().holder.get() {
            Holder::Program => self.recycle(),
            Holder::Both => self.header().holder.set(Holder::Operation),
            Holder::Operation | Holder::Pool => {}
        }
        if !keeps_callback {
            self.drop_callback();
        }
    }

    fn test(self, tell: impl FnOnce(ucp_tag_recv_info_t)) -> Status {
        let status = self.status();
        if status != Status::IN_PROGRESS {
            tell(self.header().info.get());
        }
        status
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Option<Request>) {
    quietly(|| request.map_or((), |request| request.release(false)));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Option<Request>) {
    quietly(|| request.map_or((), |request| request.release(true)));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(request: Request) -> Status {
    request.status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Request) -> c_int {
    (request.status() != Status::IN_PROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(request: Request, out: Out<ucp_tag_recv_info_t>) -> Status {
    request.test(|info| out.set(info))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Request, out: Out<ucp_tag_recv_info_t>) -> Status {
    request.test(|info| {
        matches!(request.header().tells, Tells::TagAndLength).then(|| out.set(info)).unwrap_or(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Request, out: Out<usize>) -> Status {
    request.test(|info| out.set(info.length))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Request, attributes: Fields<ucp_request_attr_t>) -> Status {
    status_of(|| {
        let _lock = request.pool().map(Pool::lock);
        attributes.status().set(request.status().0);
        if attributes.mem_type().is_selected() {
            attributes.mem_type().set(memory_type_at(request.header().buffer.get().cast())?);
        }
        if let Some(room) = attributes.debug_string().get() {
            let size = attributes.debug_string_size().get().filter(|&size| size > 0);
            let size =
                size.ok_or_else(|| Status::invalid("a request's description needs the size of its buffer"))?;
            let path = request.header().path.get().map(|path| format!(", by {path}")).unwrap_or_default();
            let mut text: Vec<_> =
                format!("{PRODUCT}{path}").bytes().take(size - 1).map(|byte| byte as c_char).collect();
            text.push(0);
            // SAFETY: the program has that much room there.
            unsafe { text.as_ptr().copy_to(room, text.len()) };
        }
        Ok(())
    })
}
