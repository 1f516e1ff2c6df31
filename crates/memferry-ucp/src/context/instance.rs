//! A `ucp_context_h`.

use memferry::WorkerBuilder;
use memferry::diagnostics::{self, Device};

use super::request_layout::RequestLayout;
use super::workers::CoreWorkers;
use crate::abi::*;
use crate::ffi::args::read_name;
use crate::ffi::status::Result;

/// The name by which this library identifies itself in logs and descriptions.
pub(crate) const PRODUCT: &str = concat!("memferry ", env!("CARGO_PKG_VERSION"));

pub(crate) struct Context {
    pub(crate) workers: CoreWorkers,
    request_layout: RequestLayout,
    name: String,
    is_shared_by_threads: bool,
}

impl Context {
    pub(crate) fn new(builder: WorkerBuilder, params: &Fields<ucp_params_t>) -> Result<Self> {
        Ok(Self {
            workers: CoreWorkers::new(builder),
            request_layout: RequestLayout::new(params)?,
            name: read_name(params.name()).unwrap_or_else(|| "memferry".to_owned()),
            is_shared_by_threads: params.mt_workers_shared().get().is_some_and(|is_shared| is_shared != 0),
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn request_layout(&self) -> RequestLayout {
        self.request_layout
    }

    pub(crate) fn is_shared_by_threads(&self) -> bool {
        self.is_shared_by_threads
    }

    /// The text for `ucp_context_print_info`. Open MPI and UCXX parse the `resource` lines, so they have UCX's format.
    pub(crate) fn describe(&self) -> Result<String> {
        let devices = diagnostics::inventory(self.workers.builder())?.devices;
        let line = |(index, Device { transport, name, .. }): (usize, &Device)| {
            format!(
                "#      resource {index:<2} :  md {index:<2} dev {index:<2} flags -- {transport}/{name}\n"
            )
        };
        let usable = devices.iter().filter(|device| device.unavailable.is_none());
        let lines: String = usable.enumerate().map(line).collect();
        Ok(format!("#\n# UCP context '{}', on {PRODUCT}\n#\n{lines}#\n", self.name))
    }
}
