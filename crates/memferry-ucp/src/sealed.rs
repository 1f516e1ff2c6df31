//! Addresses and packed keys. UCP passes them without a length, so each starts with its own.
//!
//! The prefix is a zero, four letters, the length and 0xff. Real UCX aborts on an address that it cannot parse, and takes
//! this for one with no devices.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::abi::*;
use crate::ffi::quietly;
use crate::status::{Result, Status};

const PREFIX: usize = 10;
/// More than any that we make.
const MAX_LENGTH: usize = 1 << 20;

pub(crate) struct Seal {
    /// The last letter is the version.
    magic: [u8; 5],
    name: &'static str,
    refusal: ucs_status_t,
    /// Why one may not be ours.
    if_foreign: &'static str,
}

pub(crate) const ADDRESS: Seal = Seal {
    magic: *b"\0MFA1",
    name: "worker address",
    refusal: UCS_ERR_UNREACHABLE,
    if_foreign: "the peer probably runs real UCX, which memferry cannot talk to; start every process with `memferry run`",
};
pub(crate) const KEY: Seal = Seal {
    magic: *b"\0MFK1",
    name: "remote key",
    refusal: UCS_ERR_INVALID_PARAM,
    if_foreign: "these bytes did not come from the peer's ucp_rkey_pack",
};

impl Seal {
    /// The program gives it back to `release`.
    pub(crate) fn apply(&self, body: &impl Serialize) -> Result<(Pointer, usize)> {
        let body = postcard::to_stdvec(body).map_err(Status::invalid)?;
        let bytes = [&self.magic[..], &(body.len() as u32).to_le_bytes(), &[0xff], &body].concat();
        // SAFETY: the allocation is checked, and has room for the bytes.
        unsafe {
            let copy =
                std::ptr::NonNull::new(libc::malloc(bytes.len())).ok_or(Status(UCS_ERR_NO_MEMORY))?.as_ptr();
            bytes.as_ptr().copy_to(copy.cast(), bytes.len());
            Ok((copy, bytes.len()))
        }
    }

    /// # Safety
    ///
    /// The pointer must be null, or to the whole of what some libucp made.
    pub(crate) unsafe fn open<T: DeserializeOwned>(&self, sealed: *const u8) -> Result<T> {
        let (name, refuse) = (self.name, |cause: String| Status::because(self.refusal, cause));
        // SAFETY: a byte is read only if those before it are ours, and ours are longer.
        let ours =
            (0..5).take_while(|&at| !sealed.is_null() && unsafe { sealed.add(at).read() } == self.magic[at]);
        match ours.count() {
            5 => {}
            4 => {
                return Err(refuse(format!(
                    "the {name} is from another release of memferry; use one on both sides"
                )));
            }
            _ => return Err(refuse(format!("the {name} is not memferry's: {}", self.if_foreign))),
        }
        // SAFETY: ours has its length there.
        let length = u32::from_le_bytes(unsafe { sealed.add(5).cast::<[u8; 4]>().read() }) as usize;
        // SAFETY: and that many bytes after it.
        let body =
            (length <= MAX_LENGTH).then(|| unsafe { std::slice::from_raw_parts(sealed.add(PREFIX), length) });
        body.and_then(|body| postcard::from_bytes(body).ok())
            .ok_or_else(|| refuse(format!("the {name} is damaged")))
    }
}

fn release(sealed: Pointer) {
    // SAFETY: it is null, or `apply` allocated it.
    quietly(|| unsafe { libc::free(sealed) });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_worker: Pointer, address: Pointer) {
    release(address);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_buffer_release(key: Pointer, _params: Pointer) {
    release(key);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(key: Pointer) {
    release(key);
}
