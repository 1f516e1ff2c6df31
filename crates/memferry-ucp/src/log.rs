//! Lines on standard error, in the form of the core's own. A status alone would lose the cause.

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
        if $crate::log::prints($crate::log::Level::$level) {
            $crate::log::print($crate::log::Level::$level, format_args!($($message)*))
        }
    };
}

/// Takes a value of the setting `log_level` that the core has accepted.
pub(crate) fn set_level(name: &str) {
    let level = match &name.to_lowercase()[..] {
        "off" | "none" => 0,
        "error" | "fatal" => Level::Error as u8,
        "warn" | "warning" | "diag" => Level::Warn as u8,
        _ => Level::Info as u8,
    };
    LEVEL.store(level, Relaxed);
}

pub(crate) fn prints(level: Level) -> bool {
    level as u8 <= LEVEL.load(Relaxed)
}

/// In one write, so that the lines of several processes do not mix.
#[cold]
pub(crate) fn print(level: Level, message: fmt::Arguments<'_>) {
    let name = ["ERROR", "WARN", "INFO"][level as usize - 1];
    let line = format!("memferry[{}] {name}: {message}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}
