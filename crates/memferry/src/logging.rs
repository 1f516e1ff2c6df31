//! Logs go to `tracing` or, in a program that has no subscriber, to standard error.

use std::fmt;
use std::io::Write;

use parking_lot::RwLock;
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;

macro_rules! log {
    ($level:ident, $($message:tt)*) => {
        if !$crate::logging::is_unheard() {
            tracing::event!(tracing::Level::$level, $($message)*)
        } else if $crate::logging::prints(tracing::Level::$level) {
            $crate::logging::print(tracing::Level::$level, format_args!($($message)*))
        }
    };
}

/// Logs a warning the first time that this place in the code is reached.
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| log!(WARN, $($message)*));
    }};
}

static LEVEL: RwLock<LevelFilter> = RwLock::new(LevelFilter::WARN);

pub(crate) fn set_level(level: LevelFilter) {
    *LEVEL.write() = level;
}

pub(crate) fn is_unheard() -> bool {
    tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>())
}

pub(crate) fn prints(level: Level) -> bool {
    level <= *LEVEL.read()
}

/// In one write, so that the lines of several processes do not mix.
pub(crate) fn print(level: Level, message: fmt::Arguments<'_>) {
    let line = format!("memferry[{}] {level}: {message}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// What the user asked to see, whatever the level.
pub(crate) fn announce(message: &str) {
    if is_unheard() {
        print(Level::INFO, format_args!("{message}"))
    } else {
        tracing::info!(target: "memferry::explain", "{message}")
    }
}
