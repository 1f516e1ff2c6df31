//! Returns wrappers when a program looks up the driver's functions.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::wrappers::HOOKS;

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`, and its opposite.
const PER_THREAD_STREAM: u64 = 2;
const LEGACY_STREAM: u64 = 1;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// A wrapper, and the driver's function behind it.
pub(crate) struct Hook {
    /// The symbol's name, with a terminating NUL.
    name: &'static str,
    wrapper: fn() -> *mut c_void,
    real: AtomicPtr<c_void>,
}

impl Hook {
    pub(crate) const fn new(name: &'static str, wrapper: fn() -> *mut c_void) -> Self {
        Self { name, wrapper, real: AtomicPtr::new(std::ptr::null_mut()) }
    }

    fn symbol(&self) -> &'static str {
        self.name.trim_end_matches('\0')
    }

    /// The driver's function, or null if no driver is loaded.
    pub(crate) fn real(&self) -> *mut c_void {
        if self.real.load(Acquire).is_null() {
            // No lookup has given us the function, so the caller was linked to the driver. If the caller is a
            // plug-in, the driver is loaded but not in the global scope.
            // SAFETY: the names are C strings, and nothing new is loaded.
            unsafe {
                let (name, next) = (self.name.as_ptr().cast(), real_dlsym());
                let mut real = next(libc::RTLD_NEXT, name);
                if real.is_null() {
                    let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
                    real = if driver.is_null() { driver } else { next(driver, name) };
                }
                self.wrap(real);
            }
        }
        self.real.load(Acquire)
    }

    /// Remembers `real` and returns the wrapper. Only the first function is kept, so a library that wraps our
    /// wrapper cannot cause endless recursion.
    fn wrap(&self, real: *mut c_void) -> *mut c_void {
        let wrapper = (self.wrapper)();
        if real.is_null() || real == wrapper {
            return real;
        }
        let _ = self.real.compare_exchange(std::ptr::null_mut(), real, Release, Acquire);
        wrapper
    }
}

/// The function to return in place of `found`, which `cuGetProcAddress` gave for `name`. `look_up` repeats that
/// query with another version and flags.
///
/// The function behind a name depends on the version asked for. Only the one that driver 12.0 would give has
/// the signature that we know, so an older or newer one is returned unwrapped.
pub(crate) fn substitute(
    name: &CStr,
    found: *mut c_void,
    flags: u64,
    look_up: impl Fn(c_int, u64) -> *mut c_void,
) -> *mut c_void {
    let hook = |suffix: &str| {
        HOOKS.iter().find(|hook| {
            hook.symbol().strip_suffix(suffix).is_some_and(|stem| stem.as_bytes() == name.to_bytes())
        })
    };
    let candidates = [
        (hook("_v2"), 12000, flags),
        (hook(""), if name == c"cuGetProcAddress" { 11030 } else { 12000 }, LEGACY_STREAM),
        (hook("_ptsz"), 12000, PER_THREAD_STREAM),
    ];
    let if_same_function = |(hook, version, flags): (Option<&&'static Hook>, _, _)| {
        hook.copied().filter(|_| look_up(version, flags) == found)
    };
    candidates.into_iter().find_map(if_same_function).map_or(found, |hook| hook.wrap(found))
}

fn real_dlsym() -> Dlsym {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    // A race needs no lock here, since both threads would store the same function.
    for version in [c"GLIBC_2.34", c"GLIBC_2.17", c"GLIBC_2.2.5"] {
        if REAL.load(Acquire).is_null() {
            // SAFETY: the names are C strings.
            REAL.store(
                unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()) },
                Release,
            );
        }
    }
    // SAFETY: the pointer is null, or glibc's `dlsym`.
    unsafe { std::mem::transmute::<*mut c_void, Option<Dlsym>>(REAL.load(Acquire)) }.unwrap_or(nothing_found)
}

extern "C" fn nothing_found(_: *mut c_void, _: *const c_char) -> *mut c_void {
    std::ptr::null_mut()
}

/// # Safety
///
/// `name` must be a C string.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller vouches for the name.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    HOOKS.iter().copied().find(|hook| name.starts_with(b"cu") && hook.symbol().as_bytes() == name)
}

unsafe extern "C" fn wrapping_dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are those of a call to `dlsym`.
    unsafe {
        let found = real_dlsym()(library, name);
        hook_named(name).map_or(found, |hook| hook.wrap(found))
    }
}

/// Picks the `dlsym` to jump to. Only a lookup in a named library needs wrapping, since a search of the global
/// scope finds our wrappers anyway.
unsafe extern "C" fn choose_dlsym(library: *mut c_void, name: *const c_char) -> Dlsym {
    let names_a_library = library != libc::RTLD_DEFAULT && library != libc::RTLD_NEXT;
    // SAFETY: the arguments are those of a call to `dlsym`.
    if names_a_library && unsafe { hook_named(name) }.is_some() { wrapping_dlsym } else { real_dlsym() }
}

/// Interposes on `dlsym`. The real one reads its caller from the return address, and its result depends on the
/// caller, so this jumps to it instead of calling it.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rax", "call {choose}", "pop rsi", "pop rsi", "pop rdi", "jmp rax",
        choose = sym choose_dlsym,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x29, x30, [sp, #-32]!", "stp x0, x1, [sp, #16]", "bl {choose}", "mov x16, x0",
        "ldp x0, x1, [sp, #16]", "ldp x29, x30, [sp], #32", "br x16",
        choose = sym choose_dlsym,
    );
}
