//! The system calls that memferry makes.

pub(crate) mod memfd;
pub(crate) mod poll;
pub(crate) mod process;
pub(crate) mod socket;
pub(crate) mod socket_file;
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
