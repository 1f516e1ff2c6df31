//! Logging to standard error, in the same format as the core. A UCP status is one byte, so only the log can give a cause.

use std::fmt;
use std::io::Write;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy)]
pub(crate) enum Level {
    Error = 1,
    Warn,
    Info,
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);

macro_rules! log {
    ($level:ident, $($message:tt)*) => {
        if $crate::ffi::log::is_enabled($crate::ffi::log::Level::$level) {
            $crate::ffi::log::print($crate::ffi::log::Level::$level, format_args!($($message)*))
        }
    };
}

pub(crate) use log;

/// Sets the level from a value of the `log_level` setting that the core has already validated.
pub(crate) fn set_level(name: &str) {
    let level = match &name.to_lowercase()[..] {
        "off" | "none" => 0,
        "error" | "fatal" => Level::Error as u8,
        "warn" | "warning" | "diag" => Level::Warn as u8,
        _ => Level::Info as u8,
    };
    LEVEL.store(level, Relaxed);
}

pub(crate) fn is_enabled(level: Level) -> bool {
    level as u8 <= LEVEL.load(Relaxed)
}

/// Prints a line with one write, so that the lines of several processes do not mix.
#[cold]
pub(crate) fn print(level: Level, message: fmt::Arguments<'_>) {
    let name = ["ERROR", "WARN", "INFO"][level as usize - 1];
    let line = format!("memferry[{}] {name}: {message}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}
