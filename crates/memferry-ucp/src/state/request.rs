//! The requests that programs hold, and the pool that they come from.
//!
//! Our header lies just before a request's pointer, and the program's own bytes follow it. Open MPI keeps its whole MPI
//! request there, so those bytes are left untouched when a request is reused.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::mem::transmute;
use std::ptr::NonNull;
use std::sync::atomic::AtomicI8;
use std::sync::atomic::Ordering::{Acquire, Release};

use memferry::{Path, ReceiveId};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::call::Call;
use super::completion::{Completion, ResultKind};
use super::token::Token;
use crate::abi::*;
use crate::context::request_layout::{HEADER_SPACE, RequestLayout};
use crate::ffi::status::{Status, StatusPointer};

/// The space that a program must leave before a request that it allocates itself.
pub(crate) const HEADER_SIZE: usize = size_of::<Header>();
const _: () = assert!(HEADER_SIZE <= HEADER_SPACE);

/// The guard of a worker's lock. `None` if threads do not share the worker, which then has no lock.
pub(crate) type WorkerGuard<'a> = Option<ReentrantMutexGuard<'a, ()>>;

/// Who still uses a pooled request. It returns to the pool when neither the program nor its operation does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum UsedBy {
    Both,
    /// The program has freed the request, and the operation is still running.
    Operation,
    /// The operation has completed, and the program has not freed the request.
    Program,
    Nobody,
}

/// What `ucp_request_cancel` has to stop. Only a tag receive can be cancelled.
#[derive(Clone, Copy)]
pub(crate) enum Cancellable {
    No,
    /// A receive into contiguous memory.
    Posted(ReceiveId),
    Operation(Token),
}

/// Our part of a request. It needs no more than a pointer's alignment, which is all that a program's own request has.
///
/// `status` is read without the worker's lock, and so are `info` and `path` once `status` is final.
#[repr(C)]
struct Header {
    status: AtomicI8,
    used_by: Cell<UsedBy>,
    result_kind: ResultKind,
    path: Cell<Option<Path>>,
    /// Null if the program allocated the request itself.
    pool: *const RequestPool,
    callback: Cell<Option<Callback>>,
    user_data: Pointer,
    info: Cell<ucp_tag_recv_info_t>,
    cancellable: Cell<Cancellable>,
    /// The operation's buffer, whose memory type `ucp_request_query` reports.
    buffer: Cell<Pointer>,
}

/// A worker's requests, and the worker's lock.
///
/// A program may free a request after destroying its worker, which takes the lock. So the pool can outlive the worker.
pub(crate) struct RequestPool {
    /// Reentrant, because callbacks run under the lock, as in UCX, and may call back in.
    lock: Option<ReentrantMutex<()>>,
    layout: RequestLayout,
    free: RefCell<Vec<Request>>,
    all: RefCell<Vec<Request>>,
}

impl RequestPool {
    /// The pool is boxed because its requests point to it.
    pub(super) fn new(layout: RequestLayout, is_shared_by_threads: bool) -> Box<Self> {
        Box::new(Self {
            lock: is_shared_by_threads.then(ReentrantMutex::default),
            layout,
            free: RefCell::default(),
            all: RefCell::default(),
        })
    }

    #[inline]
    pub(super) fn lock(&self) -> WorkerGuard<'_> {
        self.lock.as_ref().map(ReentrantMutex::lock)
    }

    /// Makes a pending request for a call, in the memory that the program provided or else from the pool.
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
            used_by: UsedBy::Both.into(),
            result_kind: call.result_kind,
            pool,
            callback: call.callback.into(),
            user_data: call.user_data,
            info: ucp_tag_recv_info_t { sender_tag: 0, length: 0 }.into(),
            path: None.into(),
            cancellable: Cancellable::No.into(),
            buffer: Cell::default(),
        };
        // SAFETY: both kinds of request have room for the header, and nobody else is using this one.
        unsafe { request.header_pointer().write(header) };
        request
    }

    /// The address of the request that the next [`request_for`](Self::request_for) makes for this call.
    ///
    /// A receive is posted under that address, and needs no request at all if its message is already there.
    #[inline(always)]
    pub(crate) fn next_address(&self, call: &Call) -> u64 {
        let next = NonNull::new(call.request).map(Request).or_else(|| self.free.borrow().last().copied());
        let add_spare = || {
            let spare = self.grow();
            self.free.borrow_mut().push(spare);
            spare
        };
        next.unwrap_or_else(add_spare).address()
    }

    #[cold]
    fn grow(&self) -> Request {
        let request = Request(self.layout.allocate());
        self.all.borrow_mut().push(request);
        request
    }

    /// Frees the pool of a destroyed worker, whose operations must all be gone.
    ///
    /// Requests that the program still holds are cancelled without a callback, and keep the pool allocated for good.
    pub(super) fn destroy(self: Box<Self>) {
        let mut is_in_use = false;
        for request in self.all.take() {
            if let UsedBy::Both | UsedBy::Program = request.header().used_by.get() {
                is_in_use = true;
                if request.status() == Status::IN_PROGRESS {
                    request.drop_callback();
                    request.complete(Status::CANCELLED.into());
                }
            } else {
                // SAFETY: `grow` allocated the request, and neither the program nor an operation has it any more.
                unsafe { self.layout.free(request.0) };
            }
        }
        if is_in_use {
            Box::leak(self);
        }
    }
}

/// A request, as the pointer that the program has.
///
/// Its header stays valid until the operation has completed and the program has freed the request.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Request(NonNull<c_void>);

impl Request {
    /// The request that an operation returned, or `None` if it returned a status.
    ///
    /// # Safety
    ///
    /// If the pointer is a request, that request must not have been freed.
    pub(crate) unsafe fn at(pointer: StatusPointer) -> Option<Self> {
        NonNull::new(pointer.0).filter(|_| pointer.status() == Status::IN_PROGRESS).map(Self)
    }

    /// The core reports a posted receive under this number.
    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    /// # Safety
    ///
    /// The address must be that of a request which has not completed.
    #[inline(always)]
    pub(super) unsafe fn at_address(address: u64) -> Self {
        // SAFETY: no request is null.
        Self(unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(address as usize)) })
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
        // SAFETY: `request_for` wrote the header, which stays valid while the program or the operation has the request.
        unsafe { &*self.header_pointer() }
    }

    #[inline]
    fn pool(&self) -> Option<&RequestPool> {
        // SAFETY: a pool outlives its requests.
        unsafe { self.header().pool.as_ref() }
    }

    /// Takes the lock of the request's worker, if the request is pooled and the worker has a lock.
    pub(crate) fn lock(&self) -> WorkerGuard<'_> {
        self.pool().and_then(RequestPool::lock)
    }

    #[inline]
    pub(crate) fn status(self) -> Status {
        Status(self.header().status.load(Acquire))
    }

    /// Returns the status, after passing the tag and length to `report` if the operation has completed.
    #[inline]
    pub(crate) fn test(self, report: impl FnOnce(ucp_tag_recv_info_t)) -> Status {
        let status = self.status();
        if status != Status::IN_PROGRESS {
            report(self.header().info.get());
        }
        status
    }

    #[inline]
    pub(crate) fn is_tag_receive(self) -> bool {
        matches!(self.header().result_kind, ResultKind::TagAndLength)
    }

    pub(crate) fn path(self) -> Option<Path> {
        self.header().path.get()
    }

    pub(crate) fn buffer(self) -> Pointer {
        self.header().buffer.get()
    }

    pub(crate) fn cancellable(self) -> Cancellable {
        if self.status() == Status::IN_PROGRESS { self.header().cancellable.get() } else { Cancellable::No }
    }

    /// Records what `ucp_request_cancel` and `ucp_request_query` need to know about the operation.
    #[inline]
    pub(crate) fn set_operation(self, cancellable: Cancellable, buffer: Pointer) {
        self.header().cancellable.set(cancellable);
        self.header().buffer.set(buffer);
    }

    #[inline]
    pub(crate) fn drop_callback(self) {
        self.header().callback.set(None);
    }

    /// Publishes the result and calls the request's callback, which may free the request.
    #[inline(always)]
    pub(crate) fn complete(self, Completion { status, info, path }: Completion) {
        let header = self.header();
        let (callback, result_kind, user_data) =
            (header.callback.get(), header.result_kind, header.user_data);
        let was_freed = header.used_by.get() == UsedBy::Operation;
        if !was_freed {
            header.used_by.set(UsedBy::Program);
        }
        header.info.set(info);
        header.path.set(path);
        // This is the last access to a header that the program holds: it may lie on the stack of a polling thread.
        header.status.store(status.0, Release);

        if let Some(callback) = callback {
            type Plain = unsafe extern "C" fn(Request, Status, Pointer);
            type WithInfo = unsafe extern "C" fn(Request, Status, &ucp_tag_recv_info_t, Pointer);
            type WithLength = unsafe extern "C" fn(Request, Status, usize, Pointer);
            // SAFETY: the callback has the signature that goes with its operation's kind of result.
            unsafe {
                match result_kind {
                    ResultKind::StatusOnly => transmute::<Callback, Plain>(callback)(self, status, user_data),
                    ResultKind::TagAndLength => {
                        transmute::<Callback, WithInfo>(callback)(self, status, &info, user_data)
                    }
                    ResultKind::Length => {
                        transmute::<Callback, WithLength>(callback)(self, status, info.length, user_data)
                    }
                }
            }
        }
        if was_freed {
            self.recycle();
        }
    }

    /// Returns a request that nobody uses any more to its pool.
    #[inline]
    pub(crate) fn recycle(self) {
        if let Some(pool) = self.pool() {
            self.header().used_by.set(UsedBy::Nobody);
            pool.free.borrow_mut().push(self);
        }
    }

    /// Gives up the program's use of the request, as `ucp_request_free` does. The operation runs on without a callback.
    #[inline]
    pub(crate) fn free(self) {
        self.give_up(false);
    }

    /// Like [`free`](Self::free), but the callback is still called, as after `ucp_request_release`.
    #[inline]
    pub(crate) fn release(self) {
        self.give_up(true);
    }

    #[inline(always)]
    fn give_up(self, keeps_callback: bool) {
        let Some(pool) = self.pool() else { return };
        let _lock = pool.lock();
        let used_by = self.header().used_by.get();
        if used_by == UsedBy::Program {
            self.recycle();
        } else if used_by == UsedBy::Both {
            self.header().used_by.set(UsedBy::Operation);
        }
        if !keeps_callback {
            self.drop_callback();
        }
    }
}
