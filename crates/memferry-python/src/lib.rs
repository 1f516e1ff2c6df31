//! `memferry._native`: the classes of the Python package, on the public Rust API alone.
//!
//! What knows about frameworks, asyncio and `logging` is in Python, beside this module. No thread of memferry's
//! takes the GIL, and no lock here is held while the GIL is waited for.

mod atomics;
mod batch;
mod buffers;
mod endpoint;
mod errors;
mod exchange;
mod fork;
mod home;
mod inbox;
mod integers;
mod key;
mod logs;
mod memory;
mod message;
mod region;
mod request;
mod streams;
mod strides;
mod tools;
mod worker;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batch::Batch,
        buffers::{DeviceBuffer, SharedBuffer},
        endpoint::{Counters, Endpoint},
        exchange::{address_of, read_capsule},
        home::close_all,
        inbox::Inbox,
        logs::{log_descriptor, take_logs},
        memory::{Attributes, Subscription, advise, report, report_free},
        message::{Envelope, Message},
        region::{Lease, Region, RemoteRegion, View},
        request::{Done, Fetched, Received, Request},
        tools::{explain, info, main},
        worker::{Listener, Worker},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::fork::watch()?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}

/// A function of the package's Python half.
macro_rules! python {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, concat!("memferry.", $module), $name)
    }};
}
pub(crate) use python;

/// Finds the value with this name, or says which there are.
pub(crate) fn named<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(known, _)| *known == name).map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(known, _)| format!("'{known}'")).collect();
        errors::invalid(format!("the {what} is '{name}', but must be one of {}", names.join(", ")))
    })
}
