//! The handlers of active messages, and what becomes of their exceptions.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;

use crate::message::Message;
use crate::worker_handle::WorkerHandle;

/// What the handlers have done so far in this thread's innermost `progress` or `wait`.
#[derive(Default)]
pub(crate) struct Dispatch {
    /// The exception that the call will raise.
    pub(crate) error: Option<PyErr>,
    pub(crate) has_run_handler: bool,
}

thread_local! {
    static DISPATCH: RefCell<Dispatch> = const { RefCell::new(Dispatch { error: None, has_run_handler: false }) };
    /// When that call stops starting handlers.
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Makes a call of the core that may run handlers. The caller has released the GIL.
pub(crate) fn dispatch<T>(deadline: Option<Instant>, call: impl FnOnce() -> T) -> (T, Dispatch) {
    // A handler may itself call a worker, and that call must not raise an earlier handler's exception.
    let (outer, outer_deadline) = (DISPATCH.take(), DEADLINE.replace(deadline));
    let result = call();
    DEADLINE.set(outer_deadline);
    (result, DISPATCH.replace(outer))
}

/// The handlers by id. The `Worker` object owns them and the core does not, so that the garbage collector sees them.
///
/// It is locked only under the GIL, and no Python code runs meanwhile.
#[derive(Default)]
pub(crate) struct Handlers(Mutex<HashMap<u64, Py<PyAny>>>);

impl Handlers {
    /// Stores the handler, and returns the function to give to the core for its id.
    pub(crate) fn insert(
        self: &Arc<Self>,
        handle: &Arc<WorkerHandle>,
        id: u64,
        handler: Py<PyAny>,
    ) -> impl Fn(memferry::Message) + Send + Sync + 'static {
        let replaced = self.0.lock().insert(id, handler);
        drop(replaced);
        let (handlers, handle) = (Arc::downgrade(self), Arc::downgrade(handle));
        move |message| Python::attach(|py| deliver(py, &handlers, &handle, message).unwrap_or_default())
    }

    pub(crate) fn clear(&self, _: Python<'_>) {
        let handlers = std::mem::take(&mut *self.0.lock());
        drop(handlers);
    }

    pub(crate) fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.lock().values().try_for_each(|handler| visit.call(handler))
    }
}

/// Runs the message's handler. It returns `None` if the worker is closing, after which no handler starts.
fn deliver(
    py: Python<'_>,
    handlers: &Weak<Handlers>,
    handle: &Weak<WorkerHandle>,
    message: memferry::Message,
) -> Option<()> {
    let handle = handle.upgrade().filter(|handle| handle.is_open())?;
    let handler = handlers.upgrade()?.0.lock().get(&message.envelope().tag)?.clone_ref(py);
    let outcome = Message::wrap(py, &handle, message).and_then(|message| handler.call1(py, (message,)));
    // `KeyboardInterrupt` and `SystemExit` end the call, and so does whatever a signal handler raises here.
    let (failure, interruption) = match outcome.err() {
        Some(error) if !error.is_instance_of::<PyException>(py) => (None, Some(error)),
        failure => (failure, py.check_signals().err()),
    };
    let is_overdue = DEADLINE.get().is_some_and(|deadline| Instant::now() >= deadline);
    if (interruption.is_some() || is_overdue) && handle.is_open() {
        handle.worker().ok()?.interrupt_handlers();
    }
    let mut errors = [interruption, DISPATCH.take().error, failure].into_iter().flatten();
    let error = errors.next();
    errors.for_each(|other| other.write_unraisable(py, Some(handler.bind(py))));
    DISPATCH.set(Dispatch { error, has_run_handler: true });
    Some(())
}
