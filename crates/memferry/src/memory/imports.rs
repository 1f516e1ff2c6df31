//! The mappings of other processes' GPU memory: one cache for all workers, endpoints and threads.
//!
//! Finding a mapping takes the table's read lock, and is safe under a worker's lock. Opening and closing can block for
//! as long as a kernel runs, so only the GPU thread does them, and it holds the write lock only to change the table.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::ops::{Range, RangeInclusive};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use parking_lot::{Mutex, RwLock};

use crate::device::{
    self, Device, GPU_THREAD, Gpu, ImportError, ImportedMemory, LARGE_PAGE, Uuid, any_stream_waits,
    when_no_stream_waits,
};
use crate::protocol::export::{Exported, Extent, Handle};
use crate::sys::blocking::MayBlock;
use crate::sys::fork::PerProcess;

/// Identifies a mapping. An address would not do, because it is reused after a free.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    exporter: u64,
    extent: u64,
    context: u64,
    /// For a chunk, the exporter's reservation that it lies in.
    window: (u64, u64),
}

/// Some of an exporter's extents.
pub(crate) enum Extents {
    All,
    Named(Vec<u64>),
}

impl Extents {
    fn entries<'a>(
        &'a self,
        exporter: u64,
        table: &'a BTreeMap<Key, Arc<Entry>>,
    ) -> impl Iterator<Item = &'a Arc<Entry>> {
        let (all, names) = match self {
            Self::All => (Some(0..=u64::MAX), &[][..]),
            Self::Named(names) => (None, &names[..]),
        };
        let names = all.into_iter().chain(names.iter().map(|&name| name..=name));
        names.flat_map(move |names| table.range(keys_of(exporter, names))).map(|(_, entry)| entry)
    }
}

struct Entry {
    key: Key,
    /// The addresses in the exporter's address space.
    range: Range<u64>,
    /// Where the first byte is mapped.
    address: u64,
    is_ipc: bool,
    /// Taken and closed as soon as the entry leaves the table, so that the mapping is gone before another replaces it.
    memory: Mutex<Option<ImportedMemory>>,
    /// The number of `Import`s. It rises from 0 only under the table's lock, so an entry that is idle under the write
    /// lock stays idle.
    users: AtomicU64,
    last_used: AtomicU64,
    /// Close the mapping as soon as it is idle, because its exporter has asked for it back or it is pool memory.
    transient: AtomicBool,
}

/// A GPU of ours, a peer's, and a kind of handle. One kind may fail between two GPUs where another works.
type GpuPair = (Uuid, Uuid, Discriminant<Handle>);

static TABLE: PerProcess<RwLock<BTreeMap<Key, Arc<Entry>>>> = PerProcess::new();
/// The pairs that have no peer access, each with the driver's error text.
static UNREACHABLE: RwLock<Vec<(GpuPair, String)>> = RwLock::new(Vec::new());
/// A logical clock for `Entry::last_used`.
static USES: AtomicU64 = AtomicU64::new(0);
/// How many closes `Import::drop` has queued that the GPU thread has not finished.
static QUEUED_CLOSES: AtomicU64 = AtomicU64::new(0);

/// The idle mappings' count and bytes. Both are signed, because two threads' updates may land in either order.
static IDLE_COUNT: AtomicI64 = AtomicI64::new(0);
static IDLE_BYTES: AtomicI64 = AtomicI64::new(0);
static MAX_IDLE_COUNT: AtomicI64 = AtomicI64::new(4096);
static MAX_IDLE_BYTES: AtomicI64 = AtomicI64::new(16 << 30);

/// The count and bytes of the mappings that cannot be closed while a stream waits. The idle limits bound them too.
static POSTPONED: Mutex<(i64, i64)> = Mutex::new((0, 0));

/// A mapping in use, which is not closed before this is dropped. Dropping it never blocks.
pub(crate) struct Import(Arc<Entry>);

impl Entry {
    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn count_as_idle(&self, change: i64) {
        IDLE_COUNT.fetch_add(change, Relaxed);
        IDLE_BYTES.fetch_add(change.wrapping_mul(self.size() as i64), Relaxed);
    }

    fn is_idle(&self) -> bool {
        self.users.load(SeqCst) == 0
    }

    fn overlaps(&self, range: &Range<u64>) -> bool {
        self.range.start < range.end && range.start < self.range.end
    }

    /// Closes the mapping now, or else as soon as it is idle. Returns whether it is gone.
    fn evict(&self, may_block: &MayBlock) -> bool {
        self.transient.store(true, SeqCst);
        close_if_idle(self.key, may_block)
    }
}

impl Import {
    fn of(entry: &Arc<Entry>) -> Self {
        if entry.users.fetch_add(1, SeqCst) == 0 {
            entry.count_as_idle(-1);
        }
        Self(entry.clone())
    }

    /// Where one of the exporter's addresses is mapped.
    pub(crate) fn translate(&self, address: u64) -> u64 {
        self.0.address + (address - self.0.range.start)
    }

    /// True if the mapping has so many small pages that random access misses the GPU's TLB.
    pub(crate) fn has_small_pages(&self) -> bool {
        self.0.is_ipc && self.0.size() > 64 << 20 && !self.0.size().is_multiple_of(LARGE_PAGE as u64)
    }

    /// Whether the mapping may stay open after the exporter has its buffer back.
    pub(crate) fn may_stay_open(&self) -> bool {
        !self.0.transient.load(SeqCst) && !closes_before_completion()
    }

    pub(crate) fn context_id(&self) -> u64 {
        self.0.key.context
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if self.0.users.fetch_sub(1, SeqCst) > 1 {
            return;
        }
        self.0.last_used.store(USES.fetch_add(1, Relaxed), Relaxed);
        self.0.count_as_idle(1);
        let transient = self.0.transient.load(SeqCst).then_some(self.0.key);
        if transient.is_some() || has_too_many_idle() {
            QUEUED_CLOSES.fetch_add(1, SeqCst);
            GPU_THREAD.run(move |may_block| {
                if let Some(key) = transient {
                    close_if_idle(key, may_block);
                }
                trim(may_block);
                QUEUED_CLOSES.fetch_sub(1, SeqCst);
            });
        }
    }
}

/// One extent of a peer's buffer, and the GPU on which to map it.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    /// The incarnation of the peer's process.
    pub(crate) exporter: u64,
    pub(crate) exported: &'a Exported,
    pub(crate) index: usize,
    pub(crate) gpu: Gpu,
}

impl Wanted<'_> {
    /// The mapping, if it is open already.
    pub(crate) fn find(self) -> Option<Import> {
        TABLE.read().get(&self.key()).filter(|entry| entry.range == self.extent().range()).map(Import::of)
    }

    /// Finds the mapping, or opens it. Returns `None` if opening it needs a descriptor and none was given. The error is
    /// a cause to show the user.
    pub(crate) fn open(
        self,
        descriptor: Option<BorrowedFd<'_>>,
        may_block: &MayBlock,
    ) -> Result<Option<Import>, String> {
        if let Some(import) = self.find() {
            return Ok(Some(import));
        }
        let pair = (self.gpu.uuid(), self.exported.gpu, discriminant(&self.exported.handle));
        if let Some((_, cause)) = UNREACHABLE.read().iter().find(|(known, _)| *known == pair) {
            return Err(cause.clone());
        }
        if !self.is_ipc() && self.exported.fabric_handles.is_empty() && descriptor.is_none() {
            return Ok(None);
        }
        if TABLE.read().contains_key(&self.key()) {
            return Err("the peer describes one allocation in two ways".to_owned());
        }
        let opened =
            if self.is_ipc() { self.open_ipc(may_block) } else { self.open_shareable(descriptor, may_block) };
        match opened {
            Ok(memory) => Ok(Some(self.insert(memory))),
            // Only a lack of peer access is remembered. Any other failure may be temporary, or specific to this
            // allocation.
            Err(ImportError::NoPeerAccess(cause)) if pair.0 != pair.1 => {
                UNREACHABLE.write().push((pair, cause.clone()));
                Err(cause)
            }
            Err(error) => Err(error.into_cause()),
        }
    }

    fn is_ipc(&self) -> bool {
        matches!(self.exported.handle, Handle::Ipc(_))
    }

    fn is_pool(&self) -> bool {
        matches!(self.exported.handle, Handle::Pool(_))
    }

    fn extent(&self) -> &Extent {
        &self.exported.extents[self.index]
    }

    fn key(&self) -> Key {
        let window = match &self.exported.handle {
            Handle::Chunks { window } => (window.start, window.end),
            _ => (0, 0),
        };
        Key { exporter: self.exporter, extent: self.extent().name, context: self.gpu.id(), window }
    }

    /// True if an entry must be closed to make way for this mapping: it maps older memory at the same addresses, which
    /// the exporter must have freed. The driver maps pool memory once for the whole process, so there another context's
    /// mapping is in the way too.
    fn displaces(&self, entry: &Entry) -> bool {
        entry.overlaps(&self.extent().range()) && (self.is_pool() || entry.key.extent != self.extent().name)
    }

    fn open_ipc(&self, may_block: &MayBlock) -> Result<ImportedMemory, ImportError> {
        let (count, bytes) = *POSTPONED.lock();
        if exceeds_limits(count, bytes) {
            let cause = "too many mappings cannot be closed, because streams keep waiting for requests";
            return Err(ImportError::Other(cause.to_owned()));
        }
        let import = || self.gpu.import(self.exported, self.index, None, None, may_block);
        let (freed, others): (Vec<_>, Vec<_>) =
            entries_of(self.exporter, &Extents::All).into_iter().partition(|entry| self.displaces(entry));
        // Closing the stale mappings now would stall a busy application, and the driver can map the new memory beside
        // them.
        if !freed.is_empty()
            && device::is_any_gpu_busy(may_block)
            && let Ok(memory) = import()
        {
            device::when_idle(move |may_block| freed.iter().for_each(|entry| _ = entry.evict(may_block)));
            return Ok(memory);
        }
        for entry in freed {
            entry.evict(may_block);
        }
        match import() {
            // Only one context on a GPU may have an exporter's handles open, so close the other contexts' mappings and
            // retry.
            Err(ImportError::HandleRefused(_)) => {
                for entry in others.iter().filter(|entry| entry.is_ipc && entry.key.context != self.gpu.id())
                {
                    close_if_idle(entry.key, may_block);
                }
                import()
            }
            opened => opened,
        }
    }

    /// Maps a VMM chunk or pool memory.
    fn open_shareable(
        &self,
        descriptor: Option<BorrowedFd<'_>>,
        may_block: &MayBlock,
    ) -> Result<ImportedMemory, ImportError> {
        let mut entries = entries_of(self.exporter, &Extents::All);
        for entry in entries.extract_if(.., |entry| self.displaces(entry)) {
            if !entry.evict(may_block) {
                return Err(ImportError::Other("another mapping of the same addresses is in use".to_owned()));
            }
        }
        let key = self.key();
        let sibling =
            entries.iter().find(|entry| (entry.key.context, entry.key.window) == (key.context, key.window));
        let sibling = sibling.map(|entry| entry.memory.lock());
        let sibling = sibling.as_ref().and_then(|memory| memory.as_ref());
        self.gpu.import(self.exported, self.index, descriptor, sibling, may_block)
    }

    fn insert(&self, memory: ImportedMemory) -> Import {
        let entry = Arc::new(Entry {
            key: self.key(),
            range: self.extent().range(),
            address: memory.address(),
            is_ipc: self.is_ipc(),
            memory: Mutex::new(Some(memory)),
            users: AtomicU64::new(1),
            last_used: AtomicU64::new(0),
            // The driver crashes in later copies if a pool's owner frees what we still have mapped.
            transient: AtomicBool::new(self.is_pool()),
        });
        TABLE.write().insert(entry.key, entry.clone());
        Import(entry)
    }
}

/// Closes an exporter's mappings of the chosen extents: now, or as soon as nothing uses them.
pub(crate) fn evict(exporter: u64, extents: &Extents, may_block: &MayBlock) {
    for entry in entries_of(exporter, extents) {
        entry.evict(may_block);
    }
}

/// Whether [`evict`] would find anything.
pub(crate) fn has_any(exporter: u64, extents: &Extents) -> bool {
    extents.entries(exporter, &TABLE.read()).next().is_some()
}

/// Whether dropping an [`Import`] has left a mapping for the GPU thread to close.
pub(crate) fn has_queued_closes() -> bool {
    QUEUED_CLOSES.load(SeqCst) > 0
}

pub(crate) fn limit_idle(count: Option<u64>, bytes: Option<u64>, may_block: &MayBlock) {
    for (limit, value) in [(&MAX_IDLE_COUNT, count), (&MAX_IDLE_BYTES, bytes)] {
        if let Some(value) = value {
            limit.store(value.try_into().unwrap_or(i64::MAX), Relaxed);
        }
    }
    if has_too_many_idle() {
        GPU_THREAD.run(trim);
        GPU_THREAD.wait_until_idle(std::time::Duration::from_secs(1), may_block);
    }
}

/// Whether every mapping must be closed before its exporter hears that the transfer is over, because the limits allow
/// no idle one.
pub(crate) fn closes_before_completion() -> bool {
    MAX_IDLE_COUNT.load(Relaxed) == 0 || MAX_IDLE_BYTES.load(Relaxed) == 0
}

fn exceeds_limits(count: i64, bytes: i64) -> bool {
    count > MAX_IDLE_COUNT.load(Relaxed) || bytes > MAX_IDLE_BYTES.load(Relaxed)
}

fn has_too_many_idle() -> bool {
    exceeds_limits(IDLE_COUNT.load(Relaxed), IDLE_BYTES.load(Relaxed))
}

/// Closes idle mappings, the least recently used first, until the rest are within the limits.
fn trim(may_block: &MayBlock) {
    while has_too_many_idle() {
        let table = TABLE.read();
        let idle = table.values().filter(|entry| entry.is_idle());
        let Some(oldest) = idle.min_by_key(|entry| entry.last_used.load(Relaxed)).map(|entry| entry.key)
        else {
            return;
        };
        drop(table);
        close_if_idle(oldest, may_block);
    }
}

fn keys_of(exporter: u64, extents: RangeInclusive<u64>) -> RangeInclusive<Key> {
    let key = |extent, bound| Key { exporter, extent, context: bound, window: (bound, bound) };
    key(*extents.start(), 0)..=key(*extents.end(), u64::MAX)
}

/// How much of one process's GPU memory is mapped in this one.
pub(crate) fn mapped_bytes(exporter: u64) -> u64 {
    Extents::All.entries(exporter, &TABLE.read()).map(|entry| entry.size()).sum()
}

fn entries_of(exporter: u64, extents: &Extents) -> Vec<Arc<Entry>> {
    extents.entries(exporter, &TABLE.read()).cloned().collect()
}

/// Returns whether the mapping is gone.
fn close_if_idle(key: Key, _: &MayBlock) -> bool {
    let mut table = TABLE.write();
    if table.get(&key).is_some_and(|entry| !entry.is_idle()) {
        return false;
    }
    let Some(entry) = table.remove(&key) else { return true };
    drop(table);
    entry.count_as_idle(-1);
    if entry.is_ipc && any_stream_waits() {
        let size = entry.size() as i64;
        let count_as_postponed = move |change: i64| {
            let (count, bytes) = &mut *POSTPONED.lock();
            (*count, *bytes) = (*count + change, bytes.wrapping_add(change.wrapping_mul(size)));
        };
        count_as_postponed(1);
        when_no_stream_waits(move || count_as_postponed(-1));
    }
    entry.memory.lock().take();
    true
}
