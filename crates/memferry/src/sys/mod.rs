//! The system calls that memferry makes.

pub(crate) mod blocking;
pub(crate) mod copy;
pub(crate) mod fork;
pub(crate) mod lock;
pub(crate) mod memfd;
pub(crate) mod poll;
pub(crate) mod process;
pub(crate) mod socket;
pub(crate) mod socket_file;
pub(crate) mod sysfs;
pub(crate) mod tcp;

use rustix::io::{Errno, retry_on_intr};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::Error;
use crate::error::Result;

/// 128 bits that cannot be guessed.
pub(crate) fn random() -> Result<u128> {
    random_bytes().map(u128::from_ne_bytes)
}

pub(crate) fn random_bytes() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    // The kernel fills a request of up to 256 bytes whole.
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(bytes)
}

fn last_error() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Runs a loop with AVX2 where the processor has it. The baseline has no unsigned maximum and no 64-bit comparison.
#[inline]
pub(crate) fn with_wide_vectors<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn inlined<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has the feature.
        return unsafe { inlined(work) };
    }
    work()
}
