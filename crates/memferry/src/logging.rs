//! Logs go to `tracing` or, in a program that has no subscriber, to standard error.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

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
        static WARNED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !WARNED.swap(true, std::sync::atomic::Ordering::Relaxed) {
            log!(WARN, $($message)*)
        }
    }};
}

const LEVELS: [Level; 5] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];
/// How many of them are printed. Nothing here takes a lock, which a child of `fork` could find held.
static PRINTED: AtomicUsize = AtomicUsize::new(2);

pub(crate) fn set_level(filter: LevelFilter) {
    PRINTED.store(LEVELS.iter().filter(|&&level| level <= filter).count(), Relaxed);
}

pub(crate) fn is_unheard() -> bool {
    tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>())
}

pub(crate) fn prints(level: Level) -> bool {
    LEVELS[..PRINTED.load(Relaxed)].contains(&level)
}

/// In one write, so that the lines of several processes do not mix.
pub(crate) fn print(level: Level, message: fmt::Arguments<'_>) {
    let line = format!("memferry[{}] {level}: {message}\n", std::process::id());
    let _ = rustix::io::retry_on_intr(|| rustix::io::write(std::io::stderr(), line.as_bytes()));
}

/// What the user asked to see, whatever the level.
pub(crate) fn announce(message: &str) {
    if is_unheard() {
        print(Level::INFO, format_args!("{message}"))
    } else {
        tracing::info!(target: "memferry::explain", "{message}")
    }
}
