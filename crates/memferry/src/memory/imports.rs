//! The mappings of other processes' GPU memory: one cache for all workers, endpoints and threads.
//!
//! A hit takes the read lock alone. Opening and closing take hundreds of microseconds, so they are
//! serialised by a lock of their own, and hold the write lock only to change the table.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use memferry_cuda::{
    Chunk, Context, FabricHandle, IpcHandle, IpcMapping, LARGE_PAGE, PoolMapping, PoolPointer, Reservation,
    Shareable, Uuid, any_stream_waits, status, when_no_stream_waits,
};
use parking_lot::{Mutex, RwLock};

use crate::protocol::export::{Exported, Extent, Handle};
use crate::sys::fork::PerProcess;

/// An address is no name: it comes back after a free. The context also stands for its GPU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    exporter: u64,
    extent: u64,
    context: u64,
    /// The reservation that a chunk is mapped in.
    window: (u64, u64),
}

enum Mapping {
    Ipc(IpcMapping),
    Pool(PoolMapping),
    Chunk(Chunk),
}

struct Entry {
    name: Name,
    /// In the exporter's address space.
    range: Range<u64>,
    address: u64,
    /// Taken when the entry leaves the table, so that it is closed before anything takes its place.
    mapping: Mutex<Option<Mapping>>,
    /// It leaves 0 only under the table's lock, so an entry that is idle under the write lock stays idle.
    users: AtomicU64,
    last_used: AtomicU64,
    /// It closes as soon as it is idle: its exporter has asked for it back, or it is of a pool.
    transient: AtomicBool,
}

/// A local GPU, a peer's, and a kind of handle: one kind may fail where another works.
type Crossing = (Uuid, Uuid, Discriminant<Handle>);

static TABLE: PerProcess<RwLock<BTreeMap<Name, Arc<Entry>>>> = PerProcess::new();
/// Each with the driver's word for why.
static UNREACHABLE: RwLock<Vec<(Crossing, String)>> = RwLock::new(Vec::new());
static CHANGING: PerProcess<Mutex<()>> = PerProcess::new();
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// Signed, because two threads' updates may land in either order.
static IDLE_COUNT: AtomicI64 = AtomicI64::new(0);
static IDLE_BYTES: AtomicI64 = AtomicI64::new(0);
static MAX_IDLE_COUNT: AtomicI64 = AtomicI64::new(4096);
static MAX_IDLE_BYTES: AtomicI64 = AtomicI64::new(16 << 30);

/// The count and bytes of the mappings whose closing waits for a stream. The same limits bound them.
static CLOSING: Mutex<(i64, i64)> = Mutex::new((0, 0));

/// A mapping in use, which is not closed before this is dropped.
pub(crate) struct Import(Arc<Entry>);

impl Entry {
    fn count_as_idle(&self, change: i64) {
        IDLE_COUNT.fetch_add(change, Relaxed);
        IDLE_BYTES.fetch_add(change.wrapping_mul((self.range.end - self.range.start) as i64), Relaxed);
    }

    fn is_idle(&self) -> bool {
        self.users.load(SeqCst) == 0
    }

    fn is_by_handle(&self) -> bool {
        matches!(*self.mapping.lock(), Some(Mapping::Ipc(_)))
    }

    fn overlaps(&self, range: &Range<u64>) -> bool {
        self.range.start < range.end && range.start < self.range.end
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

    /// Whether it has so many small pages that random access misses the GPU's address cache.
    pub(crate) fn has_small_pages(&self) -> bool {
        let size = self.0.range.end - self.0.range.start;
        size > 64 << 20 && !size.is_multiple_of(LARGE_PAGE as u64) && self.0.is_by_handle()
    }

    pub(crate) fn context_id(&self) -> u64 {
        self.0.name.context
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if self.0.users.fetch_sub(1, SeqCst) == 1 {
            self.0.last_used.store(CLOCK.fetch_add(1, Relaxed), Relaxed);
            self.0.count_as_idle(1);
            if self.0.transient.load(SeqCst) {
                let _changing = CHANGING.lock();
                close_if_idle(self.0.name);
            }
            trim();
        }
    }
}

/// One extent of a peer's buffer, and where it is wanted.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a> {
    pub(crate) exporter: u64,
    pub(crate) exported: &'a Exported,
    pub(crate) index: usize,
    pub(crate) context: &'static Context,
}

impl Wanted<'_> {
    /// Finds it, if it is mapped already.
    pub(crate) fn find(self) -> Option<Import> {
        TABLE.read().get(&self.name()).filter(|entry| entry.range == self.extent().range()).map(Import::of)
    }

    /// Finds it mapped, or maps it. `None` means that this takes its descriptor. The error is the cause in words.
    pub(crate) fn open(self, descriptor: Option<BorrowedFd<'_>>) -> Result<Option<Import>, String> {
        let (name, range) = (self.name(), self.extent().range());
        if let Some(import) = self.find() {
            return Ok(Some(import));
        }
        let crossing = (self.context.gpu().uuid, self.exported.gpu, discriminant(&self.exported.handle));
        if let Some((_, cause)) = UNREACHABLE.read().iter().find(|(known, _)| *known == crossing) {
            return Err(cause.clone());
        }
        let fabric_handle = self.exported.fabric_handles.get(self.index).map(|handle| FabricHandle(**handle));
        let shareable =
            fabric_handle.as_ref().map(Shareable::Fabric).or(descriptor.map(Shareable::Descriptor));
        if shareable.is_none() && !matches!(self.exported.handle, Handle::Ipc(_)) {
            return Ok(None);
        }

        let _changing = CHANGING.lock();
        if TABLE.read().contains_key(&name) {
            return self
                .find()
                .map(Some)
                .ok_or_else(|| "the peer describes one allocation in two ways".to_owned());
        }
        let neighbours = self.make_room()?;
        let Some(mapping) = self.map(shareable, &neighbours).map_err(|error| {
            // Any other failure may be this allocation's or this moment's alone.
            if matches!(error.status(), Some(status::PEER_ACCESS_UNSUPPORTED | status::INVALID_DEVICE))
                && crossing.0 != crossing.1
            {
                UNREACHABLE.write().push((crossing, error.to_string()));
            }
            error.to_string()
        })?
        else {
            return Ok(None);
        };
        let address = match &mapping {
            Mapping::Ipc(mapping) => mapping.address(),
            Mapping::Pool(mapping) => mapping.address(),
            Mapping::Chunk(chunk) => chunk.address(),
        };
        // The driver crashes in later copies if a pool's owner frees what we still have mapped.
        let transient = matches!(mapping, Mapping::Pool(_)).into();
        let (mapping, users, last_used) = (Some(mapping).into(), 1.into(), 0.into());
        let entry = Arc::new(Entry { name, range, address, mapping, users, last_used, transient });
        TABLE.write().insert(name, entry.clone());
        Ok(Some(Import(entry)))
    }

    fn extent(&self) -> &Extent {
        &self.exported.extents[self.index]
    }

    fn name(&self) -> Name {
        let window = match &self.exported.handle {
            Handle::Chunks { window } => (window.start, window.end),
            _ => (0, 0),
        };
        Name { exporter: self.exporter, extent: self.extent().name, context: self.context.id(), window }
    }

    /// Closes what the exporter has freed at these addresses, and returns the rest of what we have of its.
    fn make_room(&self) -> Result<Vec<Arc<Entry>>, String> {
        let (range, is_pool) = (self.extent().range(), matches!(self.exported.handle, Handle::Pool(_)));
        let (count, bytes) = *CLOSING.lock();
        if matches!(self.exported.handle, Handle::Ipc(_)) && exceeds_limits(count, bytes) {
            return Err(
                "too many mappings cannot be closed, because streams keep waiting for requests".to_owned()
            );
        }
        let mut entries = entries_of(self.exporter);
        // The driver maps a place in a pool once for the whole process, whatever the context.
        let is_in_the_way =
            |entry: &Entry| entry.overlaps(&range) && (is_pool || entry.name.extent != self.extent().name);
        for entry in entries.extract_if(.., |entry| is_in_the_way(entry)) {
            entry.transient.store(true, SeqCst);
            if !close_if_idle(entry.name) && !matches!(self.exported.handle, Handle::Ipc(_)) {
                return Err("another mapping of the same addresses is in use".to_owned());
            }
        }
        Ok(entries)
    }

    /// Only one context on a GPU may have handles of another process's GPU open, so another's may have to go.
    fn open_handle(&self, handle: IpcHandle, neighbours: &[Arc<Entry>]) -> memferry_cuda::Result<IpcMapping> {
        match IpcMapping::open(self.context, handle) {
            Err(error) if error.status() == Some(status::INVALID_HANDLE) => {
                let elsewhere = neighbours.iter().filter(|entry| entry.name.context != self.context.id());
                for entry in elsewhere.filter(|entry| entry.is_by_handle()) {
                    close_if_idle(entry.name);
                }
                IpcMapping::open(self.context, handle)
            }
            opened => opened,
        }
    }

    fn map(
        &self,
        shareable: Option<Shareable<'_>>,
        neighbours: &[Arc<Entry>],
    ) -> memferry_cuda::Result<Option<Mapping>> {
        Ok(Some(match (&self.exported.handle, shareable) {
            (Handle::Ipc(handle), _) => Mapping::Ipc(self.open_handle(IpcHandle(*handle), neighbours)?),
            (Handle::Pool(pointer), Some(pool)) => {
                Mapping::Pool(PoolMapping::open(self.context, pool, PoolPointer(*pointer))?)
            }
            (Handle::Chunks { window }, Some(chunk)) => {
                let name = self.name();
                let shared = neighbours.iter().find_map(|entry| match &*entry.mapping.lock() {
                    Some(Mapping::Chunk(chunk))
                        if (entry.name.context, entry.name.window) == (name.context, name.window) =>
                    {
                        Some(chunk.reservation().clone())
                    }
                    _ => None,
                });
                let reserve = || Reservation::new(self.context, (window.end - window.start) as usize);
                let (offset, size) = (self.extent().base - window.start, self.extent().size as usize);
                Mapping::Chunk(shared.map_or_else(reserve, Ok)?.import(offset, size, chunk)?)
            }
            (_, None) => return Ok(None),
        }))
    }
}

/// Closes an exporter's mappings of the chosen extents: now, or as soon as nothing uses them.
pub(crate) fn evict(exporter: u64, chosen: impl Fn(u64) -> bool) {
    let _changing = CHANGING.lock();
    for entry in entries_of(exporter).iter().filter(|entry| chosen(entry.name.extent)) {
        entry.transient.store(true, SeqCst);
        close_if_idle(entry.name);
    }
}

pub(crate) fn limit_idle(count: Option<u64>, bytes: Option<u64>) {
    for (limit, value) in [(&MAX_IDLE_COUNT, count), (&MAX_IDLE_BYTES, bytes)] {
        value.into_iter().for_each(|value| limit.store(value.try_into().unwrap_or(i64::MAX), Relaxed));
    }
    trim();
}

/// Whether a mapping must be closed before its exporter hears that the transfer is over.
pub(crate) fn closes_before_completion() -> bool {
    MAX_IDLE_COUNT.load(Relaxed) == 0 || MAX_IDLE_BYTES.load(Relaxed) == 0
}

fn exceeds_limits(count: i64, bytes: i64) -> bool {
    count > MAX_IDLE_COUNT.load(Relaxed) || bytes > MAX_IDLE_BYTES.load(Relaxed)
}

fn trim() {
    let over = || exceeds_limits(IDLE_COUNT.load(Relaxed), IDLE_BYTES.load(Relaxed));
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
        close_if_idle(oldest);
    }
}

fn entries_of(exporter: u64) -> Vec<Arc<Entry>> {
    let bound = |bound| Name { exporter, extent: bound, context: bound, window: (bound, bound) };
    TABLE.read().range(bound(0)..=bound(u64::MAX)).map(|(_, entry)| entry.clone()).collect()
}

/// Says whether it is gone. The caller holds `CHANGING`.
fn close_if_idle(name: Name) -> bool {
    let mut table = TABLE.write();
    if table.get(&name).is_some_and(|entry| !entry.is_idle()) {
        return false;
    }
    let removed = table.remove(&name);
    drop(table);
    if let Some(entry) = removed {
        entry.count_as_idle(-1);
        if entry.is_by_handle() && any_stream_waits() {
            let size = (entry.range.end - entry.range.start) as i64;
            let count = move |change: i64| {
                let (count, bytes) = &mut *CLOSING.lock();
                (*count, *bytes) = (*count + change, bytes.wrapping_add(change.wrapping_mul(size)));
            };
            count(1);
            when_no_stream_waits(move || count(-1));
        }
        entry.mapping.lock().take();
    }
    true
}
