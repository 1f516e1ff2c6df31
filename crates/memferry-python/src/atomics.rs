//! The arguments of an atomic.

use memferry::Atomic;
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::named;

/// Converts an operand to the atomic's word type. A negative number stands for its two's complement.
fn word<W: TryFrom<i128>>(name: &str, value: i128) -> PyResult<W> {
    let bits = 8 * size_of::<W>();
    let unsigned = if (-(1 << (bits - 1))..0).contains(&value) { value + (1 << bits) } else { value };
    W::try_from(unsigned)
        .map_err(|_| invalid(format!("{name} is {value}, which does not fit in {bits} bits")))
}

pub(crate) fn atomic<W: Copy + TryFrom<i128>>(
    operation: &str,
    value: i128,
    expected: Option<i128>,
) -> PyResult<Atomic<W>> {
    let value = word("value", value)?;
    let choices = [
        ("add", Some(Atomic::Add(value))),
        ("and", Some(Atomic::And(value))),
        ("or", Some(Atomic::Or(value))),
        ("xor", Some(Atomic::Xor(value))),
        ("swap", Some(Atomic::Swap(value))),
        ("compare_swap", None),
    ];
    match (named("operation", operation, &choices)?, expected) {
        (Some(atomic), None) => Ok(atomic),
        (None, Some(expected)) => {
            Ok(Atomic::CompareSwap { expected: word("expected", expected)?, new: value })
        }
        _ => Err(invalid("'compare_swap' takes `expected`, and no other operation does")),
    }
}
