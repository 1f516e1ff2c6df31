//! The arguments that C passes, and the guard that keeps panics from reaching it.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::*;
use crate::status::{Result, Status, StatusPointer};

/// An object of ours that the program holds, and has not destroyed.
#[repr(transparent)]
pub(crate) struct Handle<T>(*const T);

impl<T> Handle<T> {
    /// # Safety
    ///
    /// The pointer must be null, or one that the program was given for such an object.
    #[inline]
    pub(crate) unsafe fn at(pointer: *const c_void) -> Self {
        Self(pointer.cast())
    }

    pub(crate) fn pointer(self) -> *mut c_void {
        self.0.cast_mut().cast()
    }

    /// The program owns the object, until `into_box`.
    pub(crate) fn boxed(object: T) -> Self {
        Self(Box::into_raw(Box::new(object)))
    }

    /// # Safety
    ///
    /// The handle must be from `boxed`, and not be used again.
    pub(crate) unsafe fn into_box(self) -> Option<Box<T>> {
        // SAFETY: the caller vouches for it.
        (!self.0.is_null()).then(|| unsafe { Box::from_raw(self.0.cast_mut()) })
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: a handle that is not null names a live object.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.get().expect("the program passed a null handle")
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

/// Where the program wants a result, or null.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    /// # Safety
    ///
    /// The pointer must be null, or stay writable for as long as this is used.
    pub(crate) unsafe fn at(pointer: *mut c_void) -> Self {
        Self(pointer.cast())
    }

    #[inline]
    pub(crate) fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: it is writable.
            unsafe { self.0.write_unaligned(value) };
        }
    }
}

/// A C string of the program's, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Text(*const c_char);

impl Text {
    /// # Safety
    ///
    /// The pointer must be null, or to a C string that lasts for as long as this is used.
    pub(crate) unsafe fn at(pointer: *const c_char) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(&self) -> Option<Cow<'_, str>> {
        // SAFETY: it is a C string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}

/// An open `FILE`.
#[repr(transparent)]
pub(crate) struct File(*mut libc::FILE);

impl File {
    pub(crate) fn print(&self, text: &str) {
        // SAFETY: the file is open, and the text has that length.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
    }
}

/// As much of the text as fits in a name.
pub(crate) fn name_of(text: &str) -> [c_char; UCP_ENTITY_NAME_MAX] {
    let mut bytes = text.bytes().take(UCP_ENTITY_NAME_MAX - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

/// What an exported function returns, also when it fails.
pub(crate) trait Answer {
    fn failure(status: Status) -> Self;
}

macro_rules! answers {
    ($($type:ty: |$status:pat_param| $failure:expr;)*) => {$(
        impl Answer for $type {
            fn failure($status: Status) -> Self {
                $failure
            }
        }
    )*};
}

answers! {
    Status: |status| status;
    StatusPointer: |status| status.into();
    isize: |status| status.0.into();
    u32: |_| 0;
    *mut c_void: |_| std::ptr::null_mut();
    (): |_| {};
}

/// The body of every exported function.
#[inline(always)]
pub(crate) fn guard<T: Answer>(body: impl FnOnce() -> Result<T>) -> T {
    let answer = catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(T::failure)));
    answer.unwrap_or_else(|_| T::failure(Status(UCS_ERR_IO_ERROR)))
}

/// The same, for a function that returns a status.
#[inline]
pub(crate) fn status_of(body: impl FnOnce() -> Result<()>) -> Status {
    guard(|| body().map(|()| Status::OK))
}

/// The same, for one that returns nothing.
#[inline]
pub(crate) fn quietly(body: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(body));
}
