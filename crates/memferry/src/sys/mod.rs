//! The system calls that memferry makes.

pub(crate) mod memfd;
pub(crate) mod poll;
pub(crate) mod process;
pub(crate) mod socket;

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::Error;
use crate::error::Result;

/// 128 bits that cannot be guessed.
pub(crate) fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    // The kernel fills a request of up to 256 bytes whole.
    retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(u128::from_ne_bytes(bytes))
}
