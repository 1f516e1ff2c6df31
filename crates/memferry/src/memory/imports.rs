//! The mappings of other processes' GPU memory: one cache for all workers, endpoints and threads.
//!
//! A hit takes the read lock alone. Opening and closing take hundreds of microseconds, so they are
//! serialised by a lock of their own, and hold the write lock only to change the table.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI64, AtomicU64};

use memferry_cuda::{Context, IpcHandle, IpcMapping, LARGE_PAGE, Uuid, status};
use parking_lot::{Mutex, RwLock};

use crate::protocol::frame::Export;

/// An address is no name: it comes back after a free. The context also stands for its GPU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    exporter: u64,
    buffer_id: u64,
    context: u64,
}

struct Entry {
    name: Name,
    /// In the exporter's address space.
    range: Range<u64>,
    mapping: IpcMapping,
    /// It leaves 0 only under the table's lock, so an entry that is idle under the write lock stays idle.
    users: AtomicU64,
    last_used: AtomicU64,
}

/// A local GPU that cannot reach a peer's, and the driver's word for why.
struct Unreachable {
    gpus: (Uuid, Uuid),
    cause: String,
}

static TABLE: RwLock<BTreeMap<Name, Arc<Entry>>> = RwLock::new(BTreeMap::new());
static UNREACHABLE: RwLock<Vec<Unreachable>> = RwLock::new(Vec::new());
static CHANGING: Mutex<()> = Mutex::new(());
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// Signed, because two threads' updates may land in either order.
static IDLE_COUNT: AtomicI64 = AtomicI64::new(0);
static IDLE_BYTES: AtomicI64 = AtomicI64::new(0);
static MAX_IDLE_COUNT: AtomicI64 = AtomicI64::new(512);
static MAX_IDLE_BYTES: AtomicI64 = AtomicI64::new(16 << 30);

/// A mapping in use, which is not closed before this is dropped.
pub(crate) struct Import(Arc<Entry>);

impl Entry {
    fn count_as_idle(&self, change: i64) {
        IDLE_COUNT.fetch_add(change, Relaxed);
        IDLE_BYTES.fetch_add(change.wrapping_mul((self.range.end - self.range.start) as i64), Relaxed);
    }

    fn is_idle(&self) -> bool {
        self.users.load(Acquire) == 0
    }
}

impl Import {
    fn of(entry: &Arc<Entry>) -> Self {
        if entry.users.fetch_add(1, AcqRel) == 0 {
            entry.count_as_idle(-1);
        }
        Self(entry.clone())
    }

    pub(crate) fn address(&self) -> u64 {
        self.0.mapping.address()
    }

    /// Whether it has so many small pages that random access misses the GPU's address cache.
    pub(crate) fn has_small_pages(&self) -> bool {
        let size = self.0.range.end - self.0.range.start;
        size > 64 << 20 && !size.is_multiple_of(LARGE_PAGE as u64)
    }

    pub(crate) fn context_id(&self) -> u64 {
        self.0.name.context
    }
}

impl Clone for Import {
    fn clone(&self) -> Self {
        Self::of(&self.0)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if self.0.users.fetch_sub(1, AcqRel) == 1 {
            self.0.last_used.store(CLOCK.fetch_add(1, Relaxed), Relaxed);
            self.0.count_as_idle(1);
            trim();
        }
    }
}

/// Maps a peer's allocation into a context, or finds it mapped. The error is the cause in words.
pub(crate) fn open(exporter: u64, export: &Export, context: &'static Context) -> Result<Import, String> {
    let name = Name { exporter, buffer_id: export.buffer_id, context: context.id() };
    let range = export.base..export.base.saturating_add(export.size);
    let cached = || TABLE.read().get(&name).map(Import::of);
    let checked = |import: Import| match import.0.range == range {
        true => Ok(import),
        false => Err("the peer describes one allocation in two ways".to_owned()),
    };
    if let Some(import) = cached() {
        return checked(import);
    }
    let gpus = (context.gpu().uuid, export.gpu);
    if let Some(known) = UNREACHABLE.read().iter().find(|known| known.gpus == gpus) {
        return Err(known.cause.clone());
    }

    let changing = CHANGING.lock();
    if let Some(import) = cached() {
        drop(changing);
        return checked(import);
    }
    // What lay at these addresses has been freed, and only our mapping keeps its memory from coming back.
    close_idle(exporter, |entry| {
        entry.name.buffer_id != name.buffer_id
            && entry.range.start < range.end
            && range.start < entry.range.end
    });
    let mapping = IpcMapping::open(context, IpcHandle(export.handle)).map_err(|error| {
        // Any other failure may be this allocation's or this moment's alone.
        if matches!(error.status(), Some(status::PEER_ACCESS_UNSUPPORTED | status::INVALID_DEVICE))
            && gpus.0 != gpus.1
        {
            UNREACHABLE.write().push(Unreachable { gpus, cause: error.to_string() });
        }
        error.to_string()
    })?;
    let entry =
        Arc::new(Entry { name, range, mapping, users: AtomicU64::new(1), last_used: AtomicU64::new(0) });
    TABLE.write().insert(name, entry.clone());
    Ok(Import(entry))
}

/// Closes an exporter's mappings of the chosen allocations, apart from those that something still uses.
pub(crate) fn evict(exporter: u64, chosen: impl Fn(u64) -> bool) {
    let _changing = CHANGING.lock();
    close_idle(exporter, |entry| chosen(entry.name.buffer_id));
}

pub(crate) fn limit_idle(count: usize, bytes: u64) {
    MAX_IDLE_COUNT.store(count.try_into().unwrap_or(i64::MAX), Relaxed);
    MAX_IDLE_BYTES.store(bytes.try_into().unwrap_or(i64::MAX), Relaxed);
    trim();
}

fn trim() {
    let over = || {
        IDLE_COUNT.load(Relaxed) > MAX_IDLE_COUNT.load(Relaxed)
            || IDLE_BYTES.load(Relaxed) > MAX_IDLE_BYTES.load(Relaxed)
    };
    if !over() {
        return;
    }
    let _changing = CHANGING.lock();
    while over() {
        let table = TABLE.read();
        let idle = table.values().filter(|entry| entry.is_idle());
        let Some(oldest) = idle.min_by_key(|entry| entry.last_used.load(Relaxed)).map(|entry| entry.name)
        else {
            return;
        };
        drop(table);
        close_idle(oldest.exporter, |entry| entry.name == oldest);
    }
}

fn close_idle(exporter: u64, chosen: impl Fn(&Entry) -> bool) {
    let [first, last] = [0, u64::MAX].map(|bound| Name { exporter, buffer_id: bound, context: bound });
    let names: Vec<_> =
        TABLE.read().range(first..=last).filter(|(_, entry)| chosen(entry)).map(|(name, _)| *name).collect();
    for name in names {
        let mut table = TABLE.write();
        let removed =
            table.get(&name).is_some_and(|entry| entry.is_idle()).then(|| table.remove(&name)).flatten();
        drop(table);
        if let Some(entry) = removed {
            entry.count_as_idle(-1);
        }
    }
}
