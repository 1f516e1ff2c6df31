//! Queues the library's logs for `logging`. They arise under its lock and on its threads, where Python must not run.

use std::fmt;
use std::sync::OnceLock;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::inbox::Mailbox;
use crate::python;

/// Each with its level in `logging`.
static LOGS: OnceLock<Mailbox<(u8, String)>> = OnceLock::new();

struct Collector(&'static Mailbox<(u8, String)>);

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            // The user asked for these, and by default `logging` shows nothing below a warning.
            _ if event.metadata().target() == "memferry::explain" => 30,
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        event.record(&mut |_: &Field, message: &dyn fmt::Debug| self.0.post((level, format!("{message:?}"))));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Starts collecting logs. The descriptor is readable while there are any.
#[pyfunction]
pub(crate) fn log_descriptor() -> PyResult<i32> {
    let new = Mailbox::new()?;
    let logs = LOGS.get_or_init(|| new);
    let _ = tracing::subscriber::set_global_default(Collector(logs));
    Ok(logs.descriptor())
}

#[pyfunction]
pub(crate) fn take_logs() -> Vec<(u8, String)> {
    LOGS.get().map(Mailbox::take).unwrap_or_default()
}

/// So that a call's warnings are out when it returns.
pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    if LOGS.get().is_some_and(|logs| !logs.is_empty()) {
        python!(py, "_logging", "deliver")?.call0()?;
    }
    Ok(())
}
