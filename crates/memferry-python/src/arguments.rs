//! Errors that name the argument. PyO3 puts the name only in a note, which `str(error)` and most logs leave out.

use pyo3::exceptions::{PyException, PyOverflowError};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::exit;

/// An argument that may be any Python object.
pub(crate) type Any<'a, 'py> = &'a Bound<'py, PyAny>;

pub(crate) trait InArgument<T> {
    /// Puts the argument's name before the error's message. The class and the traceback stay as they are.
    fn in_argument(self, name: &str) -> PyResult<T>;
}

impl<T> InArgument<T> for PyResult<T> {
    fn in_argument(self, name: &str) -> PyResult<T> {
        self.map_err(|error| prefixed(error, &format!("argument '{name}'")))
    }
}

/// Puts a subject before the error's message. Ctrl-C, and an exception that holds more than a message, pass unchanged.
#[cold]
pub(crate) fn prefixed(error: PyErr, subject: &str) -> PyErr {
    Python::attach(|py| {
        let value = error.value(py);
        if value.is_instance_of::<PyException>()
            && let Ok((message,)) = value.getattr("args").and_then(|args| args.extract::<(String,)>())
        {
            // If this fails, the error is still the one to raise.
            let _ = value.setattr("args", (format!("{subject}: {message}"),));
        }
    });
    error
}

fn extract<'a, 'py, T: FromPyObject<'a, 'py>>(name: &str, object: &'a Bound<'py, PyAny>) -> PyResult<T> {
    exit::protect_thread();
    let explain = |error: T::Error| match error.into() {
        error if error.is_instance_of::<PyOverflowError>(object.py()) && object.is_instance_of::<PyInt>() => {
            let number =
                object.extract::<i128>().map_or("the number".to_owned(), |number| number.to_string());
            PyOverflowError::new_err(format!("{number} is out of range"))
        }
        error => error,
    };
    object.extract().map_err(explain).in_argument(name)
}

macro_rules! arguments {
    ($($name:ident),* $(,)?) => {
        /// For each name of an argument, the function to give to `from_py_with`.
        pub(crate) mod arg {
            use pyo3::prelude::*;
            $(
                pub(crate) fn $name<'a, 'py, T: FromPyObject<'a, 'py>>(object: &'a Bound<'py, PyAny>) -> PyResult<T> {
                    super::extract(stringify!($name), object)
                }
            )*
        }
    };
}

arguments![
    access,
    address,
    after_signal,
    attributes,
    batch,
    block_size,
    block_stride,
    checksums,
    destination,
    expected,
    export,
    gpu,
    hint,
    id,
    item_size,
    kind,
    length,
    local,
    mask,
    offset,
    operation,
    part,
    peer,
    peer_clique,
    peer_has_imex,
    pin,
    placement,
    priority,
    registrable,
    request,
    row_size,
    row_stride,
    signal,
    size,
    source,
    stream,
    tag,
    then_signal,
    timeout,
    token,
    value
];
