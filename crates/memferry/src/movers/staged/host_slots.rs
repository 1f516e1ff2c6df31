//! Slots in host memory, a fixed set each way for every connection.
//!
//! On one host they are in the link's shared memory. Over RDMA each side has its own, and a slot that has been packed is
//! written to the peer's, ahead of the frame that announces it.

use std::ops::Range;
use std::sync::Arc;

use super::{Notice, Slot, Slots, User};
use crate::cx::Cx;
use crate::device::GPU_THREAD;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, Pending};
use crate::link::{RDMA_SLOTS, SLOT_SIZE, SLOTS, StagingAreas};
use crate::memory::Mapped;
use crate::movers::packer::Packer;
use crate::nic::{Access, Domain, Operation, Registration, Work};
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::frame::{Frame, JobError, JobLabel};
use crate::protocol::select::PathKind;
use crate::sys::blocking::{HOST_THREAD, MayBlock};
use crate::sys::memfd::Mapping;

const RDMA_AREA_SIZE: u64 = RDMA_SLOTS as u64 * SLOT_SIZE;
/// Without copy threads, more slots than this would only take more of the cache.
const SLOTS_FOR_ONE_THREAD: u8 = 8;
/// From this size on, a GPU packs two adjoining slots at once for the copy threads. Starting a launch and seeing it end
/// take longer than the bus needs for one slot.
const WORTH_DOUBLE_SLOTS: u64 = 32 << 20;
const UNBLOCKED: Event = Event::MoverUnblocked(HostSlots::KIND, 0);

/// Our staging areas for one RDMA connection.
struct RegisteredAreas {
    /// These two are declared first, so that they are dropped before their memory.
    outgoing: Registration,
    incoming: Registration,
    areas: StagingAreas,
}

impl RegisteredAreas {
    fn new(domain: &dyn Domain, may_block: &MayBlock) -> Result<Self> {
        let mapping = Mapping::zeroed("memferry-rdma-slots", 2 * RDMA_AREA_SIZE, may_block)?;
        let areas =
            StagingAreas { memory: Arc::new(Mapped::new(mapping)), outgoing: 0, incoming: RDMA_AREA_SIZE };
        let register = |offset: u64, remote_write| {
            let start = areas.memory.address() + offset;
            let access = Access { remote_write, ..Access::default() };
            // SAFETY: the memory is dropped after the registrations, and what the peer writes is only ever copied.
            unsafe { domain.register(&(start..start + RDMA_AREA_SIZE), None, access, may_block) }
        };
        Ok(Self {
            outgoing: register(areas.outgoing, false)?,
            incoming: register(areas.incoming, true)?,
            areas,
        })
    }
}

#[derive(Default)]
struct PeerSlots {
    /// The staging areas, which are known once a job has been prepared.
    areas: Option<StagingAreas>,
    /// A bit for each of our slots that is being packed, or is with the peer.
    taken: u32,
    /// A bit for each of those whose bytes run on into the next slot.
    doubled: u32,
    pinning: Option<Pending<Result<()>>>,
    registering: Option<Pending<Result<RegisteredAreas>>>,
    registered: Option<RegisteredAreas>,
    /// Over RDMA, the address and key of the area to which we write our slots.
    peers_area: Option<(u64, u32)>,
}

impl PeerSlots {
    /// Our side of the staging areas. Over RDMA they are made for the first job, which the peer has a part in too.
    fn find_areas(&mut self, peer: PeerIndex, cx: &mut Cx) -> Result<Option<StagingAreas>, JobError> {
        if let Some(link) = cx.links[peer].shm() {
            return Ok(Some(link.staging.clone()));
        }
        let Some(registering) = &self.registering else {
            let channel = cx.links[peer].tcp().and_then(|link| link.rdma.as_ref());
            let domain = channel.ok_or(JobError::Refused(None))?.domain.clone();
            let register = move |may_block: &MayBlock| RegisteredAreas::new(&*domain, may_block);
            self.registering = Some(cx.events.run_blocking(&HOST_THREAD, UNBLOCKED, register));
            return Ok(None);
        };
        let Some(registered) = registering.take() else { return Ok(None) };
        self.registering = None;
        let registered = self.registered.insert(registered.map_err(JobError::refused)?);
        let address = registered.areas.memory.address() + registered.areas.incoming;
        cx.post(peer, &Frame::Slots { address, key: registered.incoming.remote_key });
        Ok(Some(registered.areas.clone()))
    }

    fn free(&mut self, index: u8) {
        let bit = 1 << (index % SLOTS);
        self.taken &= !(bit | (self.doubled & bit) << 1);
        self.doubled &= !bit;
    }

    /// Where a user finds the first bytes of a slot, in the outgoing area or the incoming one.
    fn ranges(&self, user: User, is_outgoing: bool, slot: &HostSlot) -> Result<Vec<Range<u64>>, JobError> {
        let areas = self.areas.as_ref().ok_or(JobError::Refused(None))?;
        let unpinned = || JobError::Failed(Error::new(ErrorKind::Cuda, "the GPU's context has gone"));
        let area = areas.memory.address_for(user.gpu).ok_or_else(unpinned)?
            + if is_outgoing { areas.outgoing } else { areas.incoming };
        let start = area + slot.offset();
        Ok(std::iter::once(start..start + slot.length).collect())
    }
}

/// A slot's index, and how many bytes it has. Those may run on into the next slot.
pub(in crate::movers) struct HostSlot {
    index: u8,
    length: u64,
}

impl HostSlot {
    fn offset(&self) -> u64 {
        u64::from(self.index) * SLOT_SIZE
    }
}

/// How many slots a connection has each way.
fn slot_count(peer: PeerIndex, cx: &Cx) -> u8 {
    if cx.links[peer].placement.over_tcp { RDMA_SLOTS } else { SLOTS }
}

#[derive(Default)]
pub(in crate::movers) struct HostSlots(PeerTable<PeerSlots>);

impl Slots for HostSlots {
    const KIND: PathKind = PathKind::Staged;
    const IS_ON_HOST: bool = true;
    type Pool = PeerIndex;
    type Outgoing = HostSlot;
    type Incoming = HostSlot;

    fn pool_of(&self, user: User, _cx: &Cx) -> PeerIndex {
        user.peer
    }

    fn prepare(&mut self, user: User, cx: &mut Cx) -> Result<bool, JobError> {
        let state = &mut self.0[user.peer];
        if state.areas.is_none() {
            state.areas = state.find_areas(user.peer, cx)?;
        }
        let Some(areas) = &state.areas else { return Ok(false) };
        if let Some(pinned) = state.pinning.as_ref().and_then(Pending::take) {
            state.pinning = None;
            pinned.map_err(JobError::Failed)?;
        }
        let Some(gpu) = user.gpu.filter(|&gpu| areas.memory.device_address(gpu).is_none()) else {
            return Ok(true);
        };
        if state.pinning.is_none() {
            let memory = areas.memory.clone();
            state.pinning =
                Some(cx.events.run_blocking(&GPU_THREAD, UNBLOCKED, move |may| memory.pin(gpu, may)));
        }
        Ok(false)
    }

    fn acquire(
        &mut self,
        user: User,
        packer: &Packer,
        cx: &mut Cx,
    ) -> Result<Option<Slot<HostSlot>>, JobError> {
        let useful = if cx.copy_threads.count() > 0 { SLOTS } else { SLOTS_FOR_ONE_THREAD };
        let count = slot_count(user.peer, cx).min(useful);
        let state = &mut self.0[user.peer];
        let index = state.taken.trailing_ones() as u8;
        if index >= count || (state.registered.is_some() && state.peers_area.is_none()) {
            return Ok(None);
        }
        let bit = 1 << index;
        let wants_two = user.gpu.is_some() && count == SLOTS && packer.total() >= WORTH_DOUBLE_SLOTS;
        let is_next_free = index + 1 < count && state.taken & bit << 1 == 0;
        let room = if wants_two && is_next_free { 2 * SLOT_SIZE } else { SLOT_SIZE };
        let handle = HostSlot { index, length: packer.next_length(room) };
        let ranges = state.ranges(user, true, &handle)?;
        state.taken |= bit;
        if handle.length > SLOT_SIZE {
            state.taken |= bit << 1;
            state.doubled |= bit;
        }
        Ok(Some(Slot { handle, ranges }))
    }

    fn publish(&mut self, peer: PeerIndex, slot: HostSlot, label: JobLabel, cx: &mut Cx) {
        if let PeerSlots { registered: Some(ours), peers_area: Some((theirs, key)), .. } = &self.0[peer]
            && let Some(channel) = cx.links[peer].tcp().and_then(|link| link.rdma.as_mut())
        {
            let write = Work {
                operation: Operation::Write(theirs.wrapping_add(slot.offset()), *key),
                address: ours.areas.memory.address() + ours.areas.outgoing + slot.offset(),
                length: slot.length as u32,
                key: ours.outgoing.local_key,
            };
            // SAFETY: the slot is not packed again until the peer has freed it.
            unsafe { channel.post(write) };
        }
        cx.post(peer, &Frame::SlotFilled { label, slot: slot.index, length: slot.length });
    }

    fn recycle(&mut self, peer: PeerIndex, slot: HostSlot, _cx: &mut Cx) {
        self.0[peer].free(slot.index);
    }

    fn open(
        &mut self,
        user: User,
        slot: &mut HostSlot,
        _cx: &mut Cx,
    ) -> Result<Option<Vec<Range<u64>>>, JobError> {
        self.0[user.peer].ranges(user, false, slot).map(Some)
    }

    fn release(&mut self, peer: PeerIndex, slot: HostSlot, cx: &mut Cx) {
        cx.post(peer, &Frame::SlotFree { slot: slot.index });
    }

    fn handle_frame(&mut self, peer: PeerIndex, frame: Frame, cx: &mut Cx) -> Result<Notice<Self>> {
        Ok(match frame {
            Frame::SlotFilled { label, slot: index, length }
                if (1..=2 * SLOT_SIZE).contains(&length)
                    && u64::from(index) + length.div_ceil(SLOT_SIZE) <= slot_count(peer, cx).into() =>
            {
                Notice::Filled(label, HostSlot { index, length }, length)
            }
            Frame::SlotFilled { .. } => return Err(Error::protocol("a staged chunk does not fit its slot")),
            Frame::SlotFree { slot } => {
                self.0[peer].free(slot);
                Notice::Freed(peer)
            }
            Frame::Slots { address, key } if cx.links[peer].placement.over_rdma => {
                self.0[peer].peers_area.get_or_insert((address, key));
                Notice::Freed(peer)
            }
            _ => Notice::Nothing,
        })
    }

    fn remove_peer(&mut self, peer: PeerIndex, _cx: &mut Cx) -> Vec<PeerIndex> {
        let state = self.0.remove(peer);
        if state.registered.is_some() || state.registering.is_some() {
            HOST_THREAD.run(|_| drop(state));
        }
        Vec::new()
    }
}
