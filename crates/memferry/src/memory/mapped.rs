//! Host memory that both processes map.

use memferry_cuda::{Context, Registration};
use parking_lot::Mutex;

use crate::Error;
use crate::error::Result;
use crate::sys::memfd::Mapping;

/// A mapping that is page-locked the first time a GPU needs it.
pub(crate) struct Mapped {
    /// Declared first, so that it is dropped while the memory is still mapped.
    registration: Mutex<Option<Registration>>,
    mapping: Mapping,
}

impl Mapped {
    pub(crate) fn new(mapping: Mapping) -> Self {
        Self { registration: Mutex::new(None), mapping }
    }

    pub(crate) fn length(&self) -> u64 {
        self.mapping.length()
    }

    /// The first byte, for the CPU or for kernels of a context.
    pub(crate) fn address_for(&self, context: Option<&'static Context>) -> Result<u64> {
        let Some(context) = context else { return Ok(self.mapping.address()) };
        let mut registration = self.registration.lock();
        let registration = match &mut *registration {
            Some(registration) => registration,
            none => {
                // SAFETY: the registration is dropped before the mapping.
                let new =
                    unsafe { Registration::new(context, self.mapping.address(), self.length() as usize) };
                none.insert(new.map_err(Error::cuda)?)
            }
        };
        registration.device_address(context).map_err(Error::cuda)
    }
}
