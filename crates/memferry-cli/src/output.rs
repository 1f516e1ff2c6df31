//! Writing results.

use std::fmt;
use std::io::{ErrorKind, Write};

use anyhow::Result;

/// The reader of standard output, such as `head`, closed the pipe. The command then exits with success.
#[derive(Debug)]
pub(crate) struct OutputClosed;

impl fmt::Display for OutputClosed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output was closed")
    }
}

/// A failure that the user has been told of. The command exits with a status of 1, and says no more.
#[derive(Debug)]
pub(crate) struct AlreadyReported;

impl fmt::Display for AlreadyReported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the failure has been reported")
    }
}

/// Uses a single write, so that the lines of a job's ranks do not mix.
pub(crate) fn print_error(text: &str) {
    let _ = std::io::stderr().write_all(format!("memferry: {text}\n").as_bytes());
}

pub(crate) fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(anyhow::Error::msg(OutputClosed)),
        written => Ok(written?),
    }
}

/// Formats a size in the largest unit that divides it.
pub(crate) fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift));
    let (shift, unit) = unit.unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

/// Formats a value to three significant digits, in the largest unit that fits. Each unit is a thousand times
/// the one before.
pub(crate) fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1e3, unit + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}{}", units[unit])
}

/// Formats a time to three significant digits.
pub(crate) fn time(microseconds: f64) -> String {
    scaled(microseconds * 1e3, &[" ns", " us", " ms", " s"])
}

/// Whether a GPU of this name is the simulated driver's, so that the output must say that its timings mean nothing.
pub(crate) fn is_simulated(gpu_name: &str) -> bool {
    gpu_name.contains("simulated")
}
