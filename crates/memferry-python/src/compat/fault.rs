//! Errors that arise under a lock or without the GIL, where no Python exception may be made.

use pyo3::PyErr;

use super::table::AddressRange;
use crate::errors::{from_error, invalid, raise};

pub(super) enum Fault {
    /// No range of ours covers these bytes.
    NotRegistered(AddressRange),
    /// No range of the peer's is known to cover these bytes.
    NotRegisteredAtPeer(AddressRange),
    Invalid(String),
    Library(memferry::Error),
}

impl From<memferry::Error> for Fault {
    fn from(error: memferry::Error) -> Self {
        Self::Library(error)
    }
}

impl From<Fault> for PyErr {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::NotRegistered(range) => {
                raise("OutOfBoundsError", format!("{range} are not within a range that is registered here"))
            }
            // The stand-in for Mooncake tells this from the above, to ask the peer for its ranges again.
            Fault::NotRegisteredAtPeer(range) => {
                raise("InvalidKeyError", format!("{range} are not within a range that the peer registered"))
            }
            Fault::Invalid(message) => invalid(message),
            Fault::Library(error) => from_error(&error),
        }
    }
}
