//! The store of Open MPI and of `srun --mpi=pmix`, through the system's `libpmix`, which is loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null;

use anyhow::{Context, Result, ensure};
use libloading::Library;

const LIBRARY: &str = "libpmix.so.2";
const KEY: &CStr = c"memferry.check";
const TYPE_STRING: u16 = 3;
const SCOPE_GLOBAL: u8 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// A `pmix_value_t` that holds a string.
#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
    rest_of_union: [usize; 2],
}

/// An array of `pmix_info_t` or `pmix_proc_t`. Ours are all empty.
type Array = *const c_void;

pub(super) fn broadcast(address: Option<String>) -> Result<String> {
    // SAFETY: libpmix does nothing until it is initialised.
    let library =
        unsafe { Library::new(LIBRARY) }.ok().with_context(|| format!("{LIBRARY} cannot be loaded"))?;
    // It starts threads, so it is never unloaded.
    let library = Box::leak(Box::new(library));
    let address = address.map(CString::new).transpose()?;

    // SAFETY: the signatures are those of pmix.h, and every pointer outlives its call. `PMIx_Put` copies its value. The
    // value from `PMIx_Get` is left allocated, because how to free it depends on the version.
    unsafe {
        let init = library.get::<unsafe extern "C" fn(*mut Process, Array, usize) -> c_int>("PMIx_Init")?;
        let put = library.get::<unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int>("PMIx_Put")?;
        let commit = library.get::<unsafe extern "C" fn() -> c_int>("PMIx_Commit")?;
        let fence = library.get::<unsafe extern "C" fn(Array, usize, Array, usize) -> c_int>("PMIx_Fence")?;
        let get = library.get::<unsafe extern "C" fn(
            &Process,
            *const c_char,
            Array,
            usize,
            *mut *const Value,
        ) -> c_int>("PMIx_Get")?;
        let finalize = library.get::<unsafe extern "C" fn(Array, usize) -> c_int>("PMIx_Finalize")?;

        let mut process = Process { namespace: [0; 256], rank: 0 };
        check("PMIx_Init", init(&mut process, null(), 0))?;
        let exchange = || {
            if let Some(address) = &address {
                let mut value = Value { kind: TYPE_STRING, string: address.as_ptr(), rest_of_union: [0; 2] };
                check("PMIx_Put", put(SCOPE_GLOBAL, KEY.as_ptr(), &mut value))?;
            }
            check("PMIx_Commit", commit())?;
            check("PMIx_Fence", fence(null(), 0, null(), 0))?;
            let mut value = null();
            let got =
                check("PMIx_Get", get(&Process { rank: 0, ..process }, KEY.as_ptr(), null(), 0, &mut value));
            // Rank 0 must stay until every rank has fetched its value.
            check("PMIx_Fence", fence(null(), 0, null(), 0)).and(got)?;
            let value = value.as_ref().filter(|value| value.kind == TYPE_STRING && !value.string.is_null());
            Ok(CStr::from_ptr(value.context("PMIx_Get gave no string")?.string).to_str()?.to_owned())
        };
        let result = exchange();
        finalize(null(), 0);
        result
    }
}

fn check(call: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, "{call} failed with status {status}");
    Ok(())
}
