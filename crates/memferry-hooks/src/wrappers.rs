//! Wrappers that report each call of the driver's allocation and free functions.
//!
//! A module's globals are not reported: no call announces when they are freed, so a cached record of one could
//! go stale.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::events::{allocated, freeing};
use crate::lookup::{Hook, substitute};

const SUCCESS: c_int = 0;
const NOT_INITIALIZED: c_int = 3;

/// Defines the wrappers and `HOOKS`. `before` runs ahead of the driver's call, and `after` once it has succeeded.
macro_rules! wrappers {
    ($(
        $name:ident($($argument:ident: $type:ty),*)
        $(before $before:ident($($b:expr),*))? $(after $after:ident($($a:expr),*))?;
    )*) => {
        $(
            mod $name {
                pub(super) static HOOK: super::Hook =
                    super::Hook::new(concat!(stringify!($name), "\0"), || super::$name as *mut _);
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
                // SAFETY: the real function has this signature, and the caller's arguments suit it. After a
                // success, its output arguments can be read.
                unsafe {
                    type Real = Option<unsafe extern "C" fn($($type),*) -> c_int>;
                    let Some(real) = std::mem::transmute::<*mut c_void, Real>($name::HOOK.real()) else {
                        return NOT_INITIALIZED;
                    };
                    $($before(stringify!($name), $($b),*);)?
                    let status = real($($argument),*);
                    if status == SUCCESS {
                        $($after(stringify!($name), $($a),*);)?
                    }
                    status
                }
            }
        )*

        pub(crate) static HOOKS: &[&Hook] = &[$(&$name::HOOK),*];
    };
}

wrappers! {
    cuMemAlloc_v2(address: *mut u64, size: u64) after allocated(*address, size);
    cuMemAllocPitch_v2(address: *mut u64, pitch: *mut u64, width: u64, height: u64, element: c_uint)
        after allocated(*address, *pitch * height);
    cuMemAllocManaged(address: *mut u64, size: u64, flags: c_uint) after allocated(*address, size);
    cuMemFree_v2(address: u64) before freeing(address, 0);

    cuMemAllocAsync(address: *mut u64, size: u64, stream: usize) after allocated(*address, size);
    cuMemAllocAsync_ptsz(address: *mut u64, size: u64, stream: usize) after allocated(*address, size);
    cuMemAllocFromPoolAsync(address: *mut u64, size: u64, pool: usize, stream: usize) after allocated(*address, size);
    cuMemAllocFromPoolAsync_ptsz(address: *mut u64, size: u64, pool: usize, stream: usize)
        after allocated(*address, size);
    cuMemFreeAsync(address: u64, stream: usize) before freeing(address, 0);
    cuMemFreeAsync_ptsz(address: u64, stream: usize) before freeing(address, 0);

    cuMemMap(address: u64, size: u64, offset: u64, chunk: u64, flags: u64) after allocated(address, size);
    cuMemUnmap(address: u64, size: u64) before freeing(address, size);

    cuMemAllocHost_v2(address: *mut u64, size: u64) after allocated(*address, size);
    cuMemHostAlloc(address: *mut u64, size: u64, flags: c_uint) after allocated(*address, size);
    cuMemFreeHost(address: u64) before freeing(address, 0);
    cuMemHostRegister_v2(address: u64, size: u64, flags: c_uint) after allocated(address, size);
    cuMemHostUnregister(address: u64) before freeing(address, 0);

    cuGetProcAddress(name: *const c_char, function: *mut *mut c_void, version: c_int, flags: u64)
        after substitute_with(name, function, flags);
    cuGetProcAddress_v2(name: *const c_char, function: *mut *mut c_void, version: c_int, flags: u64, found: *mut c_int)
        after substitute_with(name, function, flags);
}

/// # Safety
///
/// The arguments must be those of a `cuGetProcAddress` that has just succeeded.
unsafe fn substitute_with(wrapper: &str, name: *const c_char, function: *mut *mut c_void, flags: u64) {
    type GetProcAddress = unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64) -> c_int;
    type GetProcAddressV2 =
        unsafe extern "C" fn(*const c_char, *mut *mut c_void, c_int, u64, *mut c_int) -> c_int;
    let look_up = |version, flags| {
        let mut found = std::ptr::null_mut();
        // SAFETY: the real function of this wrapper has just been called, and has this signature.
        unsafe {
            if wrapper.ends_with("_v2") {
                let real =
                    std::mem::transmute::<*mut c_void, GetProcAddressV2>(cuGetProcAddress_v2::HOOK.real());
                real(name, &mut found, version, flags, std::ptr::null_mut());
            } else {
                std::mem::transmute::<*mut c_void, GetProcAddress>(cuGetProcAddress::HOOK.real())(
                    name, &mut found, version, flags,
                );
            }
        }
        found
    };
    // SAFETY: the name is a C string, and the driver has just written the function.
    unsafe { *function = substitute(std::ffi::CStr::from_ptr(name), *function, flags, look_up) };
}
