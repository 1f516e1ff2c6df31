//! Telling listeners, and the log, what was allocated and freed.

use std::fs::OpenOptions;
use std::io::Write;
use std::sync::{LazyLock, OnceLock};

use memferry_cuda::Pointee;

/// A free of size 0 is of the whole allocation. It comes before the driver's call, an allocation after.
type Listener = extern "C" fn(is_allocation: bool, address: u64, size: u64);

/// One for each copy of memferry in the process, which must stay loaded. Reading them takes no lock.
static LISTENERS: [OnceLock<Listener>; 16] = [const { OnceLock::new() }; 16];

/// A listener that finds no place hears nothing, and so trusts nothing.
#[unsafe(no_mangle)]
extern "C" fn memferry_hooks_listen_v1(listener: Listener) {
    LISTENERS.iter().find(|place| place.set(listener).is_ok());
}

pub(crate) fn allocated(function: &str, address: u64, size: u64) {
    tell(function, true, address, size);
}

pub(crate) fn freeing(function: &str, address: u64, size: u64) {
    tell(function, false, address, size);
}

fn tell(function: &str, is_allocation: bool, address: u64, size: u64) {
    if address != 0 {
        LISTENERS.iter().map_while(OnceLock::get).for_each(|listener| listener(is_allocation, address, size));
        log(function, is_allocation, address, size);
    }
}

fn log(function: &str, is_allocation: bool, address: u64, size: u64) {
    static LOG: LazyLock<Option<std::fs::File>> = LazyLock::new(|| {
        let path = std::env::var_os("MEMFERRY_HOOKS_LOG").filter(|path| !path.is_empty())?;
        let file = OpenOptions::new().append(true).create(true).open(&path);
        let complain = |error: &std::io::Error| {
            let _ = writeln!(std::io::stderr(), "memferry: cannot open {}: {error}", path.display());
        };
        file.inspect_err(complain).ok()
    });
    let Some(mut file) = LOG.as_ref() else { return };
    let (kind, whole) = match Pointee::at(address) {
        Ok(Pointee::Device(memory)) => (format!("{} gpu={}", memory.allocator, memory.ordinal), memory.range),
        Ok(Pointee::Pinned(range, _)) => ("pinned".to_owned(), range),
        _ => ("unknown".to_owned(), 0..0),
    };
    let (event, size) = (
        if is_allocation { "allocate" } else { "free" },
        if size == 0 { whole.end - whole.start } else { size },
    );
    // One write, so that the lines of several threads and processes do not mix.
    let _ = file.write_all(
        format!("{} {event} {address:#x} {size} {kind} {function}\n", std::process::id()).as_bytes(),
    );
}
