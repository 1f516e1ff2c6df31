//! Staging over RDMA. It is `staging` with slots on each side: one that is packed is written to the peer's, ahead of the
//! frame that announces it.

use memferry_verbs::{Access, Operation, Registration, Work};

use super::{Engine, Peer};
use crate::Error;
use crate::error::Result;
use crate::memory::mapped::Mapped;
use crate::mover::staged::{AREA_SIZE, SLOT_SIZE, SLOTS, Staging};
use crate::protocol::frame::Frame;
use crate::sys::memfd::{self, Mapping};

pub(super) struct Slots {
    /// Of the outgoing area and of the incoming one. They go before their memory.
    registrations: [Registration; 2],
    address: u64,
    pub(super) staging: Staging,
}

impl Engine {
    /// They are made for the first job that needs them, which the peer has a part in too.
    pub(super) fn open_slots(&mut self, peer: Peer) -> Result<()> {
        let connection = &mut self.connections[peer];
        let domain = connection.tcp().and_then(|link| Some(link.channel.as_ref()?.domain.clone()));
        let (Some(rdma), Some(domain)) =
            (connection.rdma.as_deref_mut().filter(|rdma| rdma.slots.is_none()), domain)
        else {
            return Ok(());
        };
        let mapping = Mapping::new(&memfd::create("memferry-rdma-slots", 2 * AREA_SIZE)?, 0, 2 * AREA_SIZE)?;
        let (address, incoming) = (mapping.address(), mapping.address() + AREA_SIZE);
        // SAFETY: the mapping is dropped after the registrations, and what the peer writes is only ever copied.
        let register = |start: u64, remote_write| unsafe {
            domain
                .register(&(start..start + AREA_SIZE), Access { remote_write, ..Access::default() })
                .map_err(Error::verbs)
        };
        let registrations = [register(address, false)?, register(incoming, true)?];
        let (key, staging) = (registrations[1].remote_key(), Staging::new(Mapped::new(mapping), 0, 1));
        let staging = if rdma.peers_slots.is_some() { staging } else { staging.closed() };
        rdma.slots = Some(Slots { registrations, address, staging });
        self.post(peer, &Frame::Slots { address: incoming, key });
        Ok(())
    }

    pub(super) fn on_slots(&mut self, peer: Peer, address: u64, key: u32) {
        if self.working_rdma(peer).is_some_and(|rdma| rdma.peers_slots.replace((address, key)).is_none()) {
            (0..SLOTS).for_each(|slot| self.on_slot_free(peer, slot));
        }
    }

    /// With shared memory there is nothing to do.
    pub(super) fn write_slot(&mut self, peer: Peer, slot: u8, length: u64) {
        let (connection, offset) = (&mut self.connections[peer], u64::from(slot) * SLOT_SIZE);
        let work = connection.rdma.as_ref().and_then(|rdma| {
            let (ours, (theirs, key)) = rdma.slots.as_ref().zip(rdma.peers_slots)?;
            let operation = Operation::Write(theirs.wrapping_add(offset), key);
            Some(Work {
                operation,
                address: ours.address + offset,
                length: length as u32,
                key: ours.registrations[0].local_key(),
            })
        });
        if let Some((work, channel)) = work.zip(connection.tcp().and_then(|link| link.channel.as_mut())) {
            // SAFETY: the slot is not packed again until the peer has freed it.
            unsafe { channel.post(work) };
        }
    }
}
