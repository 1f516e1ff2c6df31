//! `memferry._native`: the classes of the Python package, on the public Rust API alone.
//!
//! The code that knows about frameworks, asyncio and `logging` is in the Python files of the package. None of
//! memferry's threads takes the GIL, and no lock here is held while waiting for the GIL.

mod atomics;
mod batch;
mod buffers;
mod compat;
mod delta;
mod endpoint;
mod errors;
mod exchange;
mod fork;
mod inbox;
mod integers;
mod key;
mod logs;
mod memory;
mod message;
mod pins;
mod region;
mod request;
mod streams;
mod strides;
mod tensors;
mod tools;
mod worker;
mod worker_handle;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batch::Batch,
        buffers::{DeviceBuffer, SharedBuffer},
        compat::{BlockList, Node, Peer, Transfer},
        delta::{apply_patch, make_patch},
        endpoint::{Counters, Endpoint},
        exchange::{address_of, read_capsule},
        inbox::Inbox,
        logs::{log_descriptor, take_logs},
        memory::{Attributes, Subscription, advise, report, report_free},
        message::{Envelope, Message},
        region::{Lease, Region, RemoteRegion, View},
        request::{Done, Fetched, Received, Request},
        tensors::{add_tensors, preview},
        tools::{explain, info, main},
        worker::{Listener, Worker},
        worker_handle::close_all,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::fork::count_forks()?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}

/// Looks up a function or class in one of the package's Python modules, and caches it.
macro_rules! python {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, concat!("memferry.", $module), $name)
    }};
}
pub(crate) use python;

/// Finds the choice with this name. The error lists the valid names.
pub(crate) fn named<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(known, _)| *known == name).map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(known, _)| format!("'{known}'")).collect();
        errors::invalid(format!("the {what} is '{name}', but must be one of {}", names.join(", ")))
    })
}
