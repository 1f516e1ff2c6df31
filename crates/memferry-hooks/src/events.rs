//! Reports allocations and frees to listeners and to the log file.

use std::fs::OpenOptions;
use std::io::Write;
use std::sync::{LazyLock, OnceLock};

use memferry_cuda::Pointee;

/// A callback for allocation events. A free is reported before the driver's call, and an allocation after it. A
/// free of size 0 covers the whole allocation.
type Listener = extern "C" fn(is_allocation: bool, address: u64, size: u64);

/// One listener for each copy of memferry in the process, which must stay loaded. Reading the slots takes no
/// lock.
static LISTENERS: [OnceLock<Listener>; 16] = [const { OnceLock::new() }; 16];

/// Adds a listener. If every slot is taken it gets no events, which is safe: memferry then asks the driver each
/// time.
#[unsafe(no_mangle)]
extern "C" fn memferry_hooks_listen_v1(listener: Listener) {
    LISTENERS.iter().find(|slot| slot.set(listener).is_ok());
}

pub(crate) fn allocated(function: &str, address: u64, size: u64) {
    report(function, true, address, size);
}

pub(crate) fn freeing(function: &str, address: u64, size: u64) {
    report(function, false, address, size);
}

fn report(function: &str, is_allocation: bool, address: u64, size: u64) {
    if address != 0 {
        LISTENERS.iter().map_while(OnceLock::get).for_each(|listener| listener(is_allocation, address, size));
        log(function, is_allocation, address, size);
    }
}

fn log(function: &str, is_allocation: bool, address: u64, size: u64) {
    static LOG: LazyLock<Option<std::fs::File>> = LazyLock::new(|| {
        let path = std::env::var_os("MEMFERRY_HOOKS_LOG").filter(|path| !path.is_empty())?;
        let file = OpenOptions::new().append(true).create(true).open(&path);
        let warn = |error: &std::io::Error| {
            let _ = writeln!(std::io::stderr(), "memferry: cannot open {}: {error}", path.display());
        };
        file.inspect_err(warn).ok()
    });
    let Some(mut file) = LOG.as_ref() else { return };
    let (kind, whole) = match Pointee::at(address) {
        Ok(Pointee::Device(memory)) => (format!("{} gpu={}", memory.allocator, memory.ordinal), memory.range),
        Ok(Pointee::Pinned(range, _)) => ("pinned".to_owned(), range),
        _ => ("unknown".to_owned(), 0..0),
    };
    let event = if is_allocation { "allocate" } else { "free" };
    let size = if size == 0 { whole.end - whole.start } else { size };
    // Write the line in one call, so that the lines of several threads and processes do not mix.
    let _ = file.write_all(
        format!("{} {event} {address:#x} {size} {kind} {function}\n", std::process::id()).as_bytes(),
    );
}
