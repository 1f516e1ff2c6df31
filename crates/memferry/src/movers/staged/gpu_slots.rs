//! Slots in a staging pool on the sender's GPU, which the receiver maps. All peers share a context's pool.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::pool::{PoolRange, StagingPool};
use super::{Notice, Slot, Slots, User};
use crate::cx::Cx;
use crate::device::{self, Device, any_stream_waits};
use crate::error::Result;
use crate::events::{Event, Wakeup};
use crate::memory::{Imported, Remote};
use crate::movers::packer::Packer;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::{BufferInfo, Frame, JobError, JobLabel};
use crate::protocol::select::PathKind;

/// A pool that has been idle for this long is freed. If stalled peers still hold all of it, other peers' jobs are
/// refused instead, and take another route.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const UNBLOCKED: Event = Event::MoverUnblocked(GpuSlots::KIND, 0);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::movers) struct PoolId {
    context: u64,
    /// The pool is for peers on other hosts.
    on_fabric: bool,
}

/// Some ranges of one of our pools.
struct GpuSlot {
    pool: PoolId,
    ranges: Vec<PoolRange>,
    is_published: bool,
}

/// Some ranges of the peer's pool.
pub(in crate::movers) struct IncomingGpuSlot {
    number: u64,
    ranges: Vec<Remote>,
    /// The number of the import that is mapping them.
    import: Option<u64>,
    mapped: Vec<Imported>,
}

#[derive(Default)]
pub(in crate::movers) struct GpuSlots {
    /// The pools, each with the time at which one of its slots was last taken or given back.
    pools: FxHashMap<PoolId, (StagingPool, Instant)>,
    /// The slots that are taken for each peer, by their numbers.
    taken: PeerTable<FxHashMap<u64, GpuSlot>>,
}

impl GpuSlots {
    fn free(&mut self, peer: PeerIndex, number: u64, now: Instant) -> Option<PoolId> {
        let slot = self.taken[peer].remove(&number)?;
        let (pool, last_use) = self.pools.get_mut(&slot.pool)?;
        slot.ranges.into_iter().for_each(|range| pool.give_back(peer, range));
        *last_use = now;
        Some(slot.pool)
    }
}

impl Slots for GpuSlots {
    const KIND: PathKind = PathKind::GpuStaged;
    const IS_ON_HOST: bool = false;
    type Pool = PoolId;
    type Outgoing = u64;
    type Incoming = IncomingGpuSlot;

    fn pool_of(&self, user: User, cx: &Cx) -> PoolId {
        PoolId {
            context: user.gpu.map_or(0, Device::id),
            on_fabric: !cx.links[user.peer].placement.is_on_one_host(),
        }
    }

    fn prepare(&mut self, _user: User, _cx: &mut Cx) -> Result<bool, JobError> {
        Ok(true)
    }

    fn acquire(&mut self, user: User, packer: &Packer, cx: &mut Cx) -> Result<Option<Slot<u64>>, JobError> {
        let id = self.pool_of(user, cx);
        let gpu = user.gpu.ok_or(JobError::Refused(None))?;
        let now = cx.now();
        let new_pool = || (StagingPool::new(gpu, id.on_fabric, cx.settings.gpu_staging), now);
        let (pool, last_use) = self.pools.entry(id).or_insert_with(new_pool);
        cx.events.request(Wakeup::Sweep);
        let taken =
            pool.take(user.peer, packer.left(), UNBLOCKED, &mut cx.events).map_err(JobError::refused)?;
        if taken.is_empty() {
            return Ok(None);
        }
        *last_use = now;
        let number = cx.fresh_id();
        let ranges = taken.iter().map(PoolRange::addresses).collect();
        self.taken[user.peer].insert(number, GpuSlot { pool: id, ranges: taken, is_published: false });
        Ok(Some(Slot { handle: number, ranges }))
    }

    fn publish(&mut self, peer: PeerIndex, number: u64, label: JobLabel, cx: &mut Cx) {
        let Some(slot) = self.taken[peer].get_mut(&number) else { return };
        slot.is_published = true;
        let (pool, _) = &self.pools[&slot.pool];
        let describe = |range: &PoolRange| {
            let Range { start, end } = range.addresses();
            BufferInfo { address: start, length: end - start, ..cx.describe(peer, pool.slab_of(range)) }
        };
        let ranges = slot.ranges.iter().map(describe).collect();
        cx.post(peer, &Frame::GpuSlotFilled { label, slot: number, ranges });
    }

    fn recycle(&mut self, peer: PeerIndex, number: u64, cx: &mut Cx) {
        self.free(peer, number, cx.now());
    }

    fn open(
        &mut self,
        user: User,
        slot: &mut IncomingGpuSlot,
        cx: &mut Cx,
    ) -> Result<Option<Vec<Range<u64>>>, JobError> {
        let gpu = user.gpu.ok_or(JobError::Refused(None))?;
        let exporter = cx.links[user.peer].incarnation();
        if slot.import.is_some_and(|import| !cx.mappings.is_import_over(import)) {
            return Ok(None);
        }
        let imports = slot.import.take().map(|import| cx.mappings.finish_import(import));
        let imports = imports.transpose().map_err(JobError::refused)?;
        match slot.ranges.iter().map(|range| range.imported(exporter, gpu)).collect() {
            Some(mapped) => slot.mapped = mapped,
            None if imports.is_some() => {
                return Err(JobError::refused("the peer's pool did not stay mapped"));
            }
            None => {
                let buffers: Option<_> =
                    slot.ranges.iter().map(|range| range.gpu_backing().map(Arc::clone)).collect();
                let buffers = buffers.ok_or(JobError::refused("the peer's pool cannot be exported"))?;
                let import = *slot.import.insert(cx.fresh_id());
                cx.mappings.start_import(
                    import,
                    (user.peer, gpu),
                    buffers,
                    UNBLOCKED,
                    &cx.links,
                    &mut cx.events,
                );
                return Ok(None);
            }
        }
        let place = |(mapped, range): (&Imported, &Remote)| mapped.address..mapped.address + range.length;
        Ok(Some(slot.mapped.iter().zip(&slot.ranges).map(place).collect()))
    }

    fn release(&mut self, peer: PeerIndex, slot: IncomingGpuSlot, cx: &mut Cx) {
        drop((slot.import.map(|import| cx.mappings.finish_import(import)), slot.mapped));
        cx.post(peer, &Frame::GpuSlotFree { slot: slot.number });
    }

    fn handle_frame(&mut self, peer: PeerIndex, frame: Frame, cx: &mut Cx) -> Result<Notice<Self>> {
        match frame {
            Frame::GpuSlotFilled { label, slot: number, ranges } => {
                let length = ranges.iter().fold(0u64, |length, range| length.saturating_add(range.length));
                let ranges =
                    ranges.into_iter().map(|range| cx.resolve(peer, range)).collect::<Result<_>>()?;
                Ok(Notice::Filled(
                    label,
                    IncomingGpuSlot { number, ranges, import: None, mapped: Vec::new() },
                    length,
                ))
            }
            Frame::GpuSlotFree { slot: number }
                if let Some(slot) = self.taken[peer].get(&number).filter(|slot| slot.is_published) =>
            {
                let (pool, _) = &self.pools[&slot.pool];
                slot.ranges.iter().for_each(|range| cx.watch_for_free(peer, pool.slab_of(range)));
                Ok(self.free(peer, number, cx.now()).map_or(Notice::Nothing, Notice::Freed))
            }
            _ => Ok(Notice::Nothing),
        }
    }

    fn remove_peer(&mut self, peer: PeerIndex, cx: &mut Cx) -> Vec<PoolId> {
        let numbers: Vec<_> = self.taken[peer].keys().copied().collect();
        numbers.into_iter().filter_map(|number| self.free(peer, number, cx.now())).collect()
    }

    fn is_starved(&self, user: User, cx: &Cx) -> bool {
        let is_stuck = |(pool, last_use): &(StagingPool, Instant)| {
            !pool.is_growing() && cx.now() - *last_use >= IDLE_TIMEOUT
        };
        self.pools.get(&self.pool_of(user, cx)).is_some_and(is_stuck) && self.taken[user.peer].is_empty()
    }

    fn sweep(&mut self, cx: &mut Cx) -> bool {
        // While a stream waits the free would be postponed, and the next transfer would allocate a second pool.
        if !self.pools.is_empty() && !any_stream_waits() {
            let is_idle = |_: &PoolId, (pool, last_use): &mut (StagingPool, Instant)| {
                cx.now() - *last_use >= IDLE_TIMEOUT && pool.is_unused()
            };
            self.pools.extract_if(is_idle).for_each(device::drop_when_idle);
        }
        !self.pools.is_empty()
    }

    fn shut_down(&mut self) {
        self.pools.drain().for_each(device::drop_when_idle);
    }
}
