//! The slots through which GPU memory, and host memory that is cast, enter or leave one connection's lanes in one
//! direction. Each holds one segment. A connection has its own, so a stopped peer keeps nothing from the others.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::segment::{MAX_SEGMENT, SHORT_JOB};
use crate::cx::Cx;
use crate::device::{GPU_THREAD, Gpu};
use crate::error::Result;
use crate::events::{Event, Pending};
use crate::memory::Mapped;
use crate::peer_id::PeerIndex;
use crate::protocol::fair_queue::Flow;
use crate::protocol::select::PathKind;
use crate::sys::blocking::{MAPPING_THREAD, MayBlock};
use crate::sys::memfd::Mapping;

/// The slots that every connection has for long jobs.
const SLOTS: u64 = 12;
/// I/O threads drain those faster than a shared GPU gives launches their turns. So a connection that has this many bytes
/// under way gets extra slots, for longer launches.
const BYTES_FOR_EXTRA_SLOTS: u64 = 32 << 20;
const EXTRA_SLOTS: u64 = 52;
/// How many sets of extra slots a worker has at most. With more busy connections, their own slots keep the threads busy.
const MAX_EXTRA_SETS: usize = 8;
/// These further slots are kept for the jobs that must be able to pass the others.
const RESERVED_SLOTS: usize = 2;

/// A slot, named by the address at which the processor finds it.
pub(super) type Slot = u64;

/// Which slots are in use.
#[derive(Default)]
pub(super) struct SlotPool {
    free: Vec<Slot>,
    /// The slots in use, each with the priority of its job.
    taken: Vec<(Slot, i8)>,
}

impl SlotPool {
    pub(super) fn capacity(&self) -> usize {
        self.free.len() + self.taken.len()
    }

    pub(super) fn add(&mut self, slots: Vec<Slot>) {
        self.free.extend(slots);
    }

    /// Whether this job may take the reserved slots.
    pub(super) fn may_pass(&self, flow: Flow) -> bool {
        flow.bytes <= SHORT_JOB || self.taken.iter().any(|&(_, holder)| holder < flow.priority)
    }

    /// How many slots this job may take now.
    pub(super) fn available(&self, flow: Flow) -> usize {
        self.free.len().saturating_sub(if self.may_pass(flow) { 0 } else { RESERVED_SLOTS })
    }

    pub(super) fn take(&mut self, flow: Flow) -> Option<Slot> {
        let slot = (self.available(flow) > 0).then(|| self.free.pop()).flatten()?;
        self.taken.push((slot, flow.priority));
        Some(slot)
    }

    pub(super) fn give_back(&mut self, slot: Slot) {
        self.taken.retain(|&(taken, _)| taken != slot);
        self.free.push(slot);
    }
}

/// Counts a worker's sets of extra slots: each connection that has a set holds a clone of the `Arc`.
#[derive(Clone, Default)]
pub(super) struct ExtraSets(Arc<()>);

/// The memory of the slots, which is made when jobs first need it.
#[derive(Default)]
pub(super) struct SlotMemory {
    /// The mapping of the connection's own slots, and then that of any extra ones.
    mappings: Vec<Arc<Mapped>>,
    /// The mappings that the mapping thread is making, in the same order.
    being_mapped: VecDeque<Pending<Result<Mapped>>>,
    extra_set: Option<ExtraSets>,
    pinning: Option<Pending<Result<()>>>,
}

impl SlotMemory {
    pub(super) fn exists(&self) -> bool {
        !self.mappings.is_empty() || !self.being_mapped.is_empty()
    }

    /// Begins to make the slots that a connection with this many bytes under way still lacks. `Event::MoverUnblocked`
    /// follows with `peer` as its token. `extra_sets` is `None` where extra slots would be of no use.
    pub(super) fn grow(&mut self, bytes: u64, extra_sets: Option<&ExtraSets>, peer: PeerIndex, cx: &mut Cx) {
        if !self.exists() {
            self.begin_mapping(SLOTS + RESERVED_SLOTS as u64, peer, cx);
        }
        if let Some(sets) = extra_sets.filter(|sets| Arc::strong_count(&sets.0) <= MAX_EXTRA_SETS)
            && bytes >= BYTES_FOR_EXTRA_SLOTS
            && self.extra_set.is_none()
        {
            self.extra_set = Some(sets.clone());
            self.begin_mapping(EXTRA_SLOTS, peer, cx);
        }
    }

    fn begin_mapping(&mut self, slots: u64, peer: PeerIndex, cx: &mut Cx) {
        let map = move |may_block: &MayBlock| {
            Mapping::zeroed("memferry-slots", slots * MAX_SEGMENT, may_block).map(Mapped::new)
        };
        self.being_mapped.push_back(cx.events.run_blocking(&MAPPING_THREAD, unblocked(peer), map));
    }

    /// The slots that have been made since the last call. After an error there are none, and none are being made.
    pub(super) fn take_new_slots(&mut self) -> Result<Vec<Slot>> {
        let mut slots = Vec::new();
        while let Some(outcome) = self.being_mapped.front().and_then(Pending::take) {
            self.being_mapped.pop_front();
            match outcome {
                Ok(mapped) => {
                    let count = mapped.length() / MAX_SEGMENT;
                    slots.extend((0..count).rev().map(|index| mapped.address() + index * MAX_SEGMENT));
                    self.mappings.push(Arc::new(mapped));
                }
                Err(error) if self.mappings.is_empty() => {
                    *self = Self::default();
                    return Err(error);
                }
                // Without the extra slots, the connection is only slower.
                Err(_) => {}
            }
        }
        Ok(slots)
    }

    /// Where this GPU, or the processor if there is none, finds the slots. It is `None` while they are being made or
    /// pinned, at whose end `Event::MoverUnblocked` follows with `peer` as its token.
    pub(super) fn addresses(
        &mut self,
        gpu: Option<Gpu>,
        peer: PeerIndex,
        cx: &mut Cx,
    ) -> Result<Option<SlotAddresses>> {
        if self.mappings.is_empty() {
            return Ok(None);
        }
        if let Some(pinned) = self.pinning.as_ref().filter(|_| gpu.is_some()).and_then(Pending::take) {
            self.pinning = None;
            pinned?;
        }
        let locate = |mapped: &Arc<Mapped>| {
            Some((mapped.address()..mapped.address() + mapped.length(), mapped.address_for(gpu)?))
        };
        let addresses: Option<Vec<_>> = self.mappings.iter().map(locate).collect();
        if let (Some(gpu), None, None) = (gpu, &addresses, &self.pinning) {
            let mappings = self.mappings.clone();
            let pin =
                move |may_block: &MayBlock| mappings.iter().try_for_each(|mapped| mapped.pin(gpu, may_block));
            self.pinning = Some(cx.events.run_blocking(&GPU_THREAD, unblocked(peer), pin));
        }
        Ok(addresses.map(SlotAddresses))
    }
}

fn unblocked(peer: PeerIndex) -> Event {
    Event::MoverUnblocked(PathKind::Tcp, peer as u64)
}

/// For each mapping, the slots in it and the address at which some GPU, or the processor, finds the first.
pub(super) struct SlotAddresses(Vec<(Range<Slot>, u64)>);

impl SlotAddresses {
    pub(super) fn of(&self, slot: Slot) -> u64 {
        let mapping = self.0.iter().find(|(slots, _)| slots.contains(&slot));
        mapping.map(|(slots, first)| first + (slot - slots.start)).expect("a slot is in one of the mappings")
    }
}

#[cfg(test)]
mod tests {
    use memferry_testkit::wait_for;

    use super::*;
    use crate::cx::fixture::new_cx;

    fn grow(memory: &mut SlotMemory, bytes: u64, extra_sets: Option<&ExtraSets>) -> Vec<Slot> {
        memory.grow(bytes, extra_sets, 0, &mut new_cx(&[]));
        wait_for(|| memory.being_mapped.iter().all(Pending::is_ready).then_some(()));
        memory.take_new_slots().unwrap()
    }

    #[test]
    fn a_long_job_leaves_slots_for_short_ones_and_for_a_higher_priority() {
        let (mut memory, mut pool) = (SlotMemory::default(), SlotPool::default());
        pool.add(grow(&mut memory, 1 << 30, None));
        let flow = |priority, bytes| Flow { peer: 0, priority, bytes };
        assert_eq!(std::iter::from_fn(|| pool.take(flow(0, 1 << 30))).count(), SLOTS as usize);
        let available = [flow(0, 1 << 30), flow(-1, 1 << 30), flow(1, 1 << 30), flow(0, SHORT_JOB)];
        assert_eq!(available.map(|flow| pool.available(flow)), [0, 0, RESERVED_SLOTS, RESERVED_SLOTS]);
    }

    #[test]
    fn only_a_few_busy_connections_have_extra_slots_at_a_time() {
        let sets = ExtraSets::default();
        let grow = |memory: &mut SlotMemory, bytes| grow(memory, bytes, Some(&sets)).len() as u64;
        let mut memories: [SlotMemory; MAX_EXTRA_SETS + 1] = Default::default();
        assert!(memories.iter_mut().all(|memory| grow(memory, 1 << 20) == SLOTS + RESERVED_SLOTS as u64));
        let extra = memories.each_mut().map(|memory| grow(memory, 1 << 30));
        assert_eq!(extra.split_last(), Some((&0, &[EXTRA_SLOTS; MAX_EXTRA_SETS][..])));
        memories[0] = SlotMemory::default();
        assert_eq!(grow(&mut memories[MAX_EXTRA_SETS], 1 << 30), EXTRA_SLOTS);
    }
}
