//! Wrappers for the bodies of exported functions, so that no panic unwinds into C.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::status::{Result, Status, StatusPointer};
use crate::abi::UCS_ERR_IO_ERROR;

/// The return type of an exported function, with the value that reports a failure in that type.
pub(crate) trait ReturnValue {
    fn failure(status: Status) -> Self;
}

macro_rules! return_values {
    ($($type:ty: |$status:pat_param| $failure:expr;)*) => {$(
        impl ReturnValue for $type {
            fn failure($status: Status) -> Self {
                $failure
            }
        }
    )*};
}

return_values! {
    Status: |status| status;
    StatusPointer: |status| status.into();
    isize: |status| status.0.into();
    u32: |_| 0;
    *mut c_void: |_| std::ptr::null_mut();
    (): |_| {};
}

/// Runs the body of an exported function, and turns an error or a panic into the function's failure value.
#[inline(always)]
pub(crate) fn guard<T: ReturnValue>(body: impl FnOnce() -> Result<T>) -> T {
    let result = catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(T::failure)));
    result.unwrap_or_else(|_| T::failure(Status(UCS_ERR_IO_ERROR)))
}

/// [`guard`] for a function that returns `UCS_OK` when it succeeds.
#[inline]
pub(crate) fn guard_status(body: impl FnOnce() -> Result<()>) -> Status {
    guard(|| body().map(|()| Status::OK))
}

/// [`guard`] for a function that has no way to report a failure.
#[inline]
pub(crate) fn guard_void(body: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(body));
}
