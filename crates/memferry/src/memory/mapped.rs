//! Host memory that both processes map.

use std::sync::Arc;

use memferry_cuda::{Context, Registration, when_no_stream_waits};
use parking_lot::Mutex;

use crate::Error;
use crate::error::Result;
use crate::sys::memfd::Mapping;

/// A mapping that is page-locked the first time a GPU needs it.
pub(crate) struct Mapped {
    registration: Mutex<Option<Registration>>,
    mapping: Arc<Mapping>,
}

impl Mapped {
    pub(crate) fn new(mapping: Mapping) -> Self {
        Self { registration: Mutex::new(None), mapping: Arc::new(mapping) }
    }

    pub(crate) fn address(&self) -> u64 {
        self.mapping.address()
    }

    pub(crate) fn length(&self) -> u64 {
        self.mapping.length()
    }

    /// The first byte, for the CPU or for kernels of a context.
    pub(crate) fn address_for(&self, context: Option<&'static Context>) -> Result<u64> {
        let Some(context) = context else { return Ok(self.mapping.address()) };
        let mut registration = self.registration.lock();
        registration.take_if(|registration| !registration.is_alive());
        let registration = match &mut *registration {
            Some(registration) => registration,
            none => {
                // SAFETY: `drop` keeps the mapping until the registration has been undone.
                let new =
                    unsafe { Registration::new(context, self.mapping.address(), self.length() as usize) };
                none.insert(new.map_err(Error::cuda)?)
            }
        };
        registration.device_address(context).map_err(Error::cuda)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if let Some(registration) = self.registration.get_mut().take() {
            let mapping = self.mapping.clone();
            when_no_stream_waits(move || drop((registration, mapping)));
        }
    }
}
