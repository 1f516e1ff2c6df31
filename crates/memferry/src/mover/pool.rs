//! GPU memory that peers can map, in which we stage what they cannot.
//!
//! When two processes share a card, each change of turn costs as much as copying 200 MB. So the pool is large,
//! and a transfer takes all it can get at once, for one launch: between two, the card would change turn.

use std::sync::Arc;

use memferry_cuda::{Allocation, Allocator, CHUNK_GRANULARITY, Context, LARGE_PAGE};

use crate::error::Result;
use crate::memory::Local;
use crate::{Error, Memory};

const MAX_SLAB: u64 = 64 << 20;
/// What the kernel copies fastest.
const ALIGNMENT: u64 = 256;

/// It is handed out from front to back, and starts again when all of it has come back.
struct Slab {
    whole: Arc<Local>,
    used: u64,
    rooms: u32,
    _allocation: Allocation,
}

/// Bytes of a slab.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    slab: usize,
    pub(crate) address: u64,
    pub(crate) length: u64,
}

pub(crate) struct Pool {
    context: &'static Context,
    /// Its slabs are mapped by other hosts.
    on_fabric: bool,
    slabs: Vec<Slab>,
    slab_size: u64,
    max_slabs: u64,
}

impl Pool {
    /// It allocates nothing yet, and never more than `limit`.
    pub(crate) fn new(context: &'static Context, on_fabric: bool, limit: u64) -> Self {
        let page = if on_fabric { CHUNK_GRANULARITY } else { LARGE_PAGE } as u64;
        let slab_size = limit.min(MAX_SLAB) / page * page;
        Self {
            context,
            on_fabric,
            slabs: Vec::new(),
            slab_size,
            max_slabs: limit.checked_div(slab_size).unwrap_or(0),
        }
    }

    /// Room for as many of `wanted` bytes as it has, which may be none until some comes back.
    pub(crate) fn take(&mut self, mut wanted: u64) -> Result<Vec<Room>> {
        let mut rooms = Vec::new();
        while wanted > 0
            && let Some(room) = self.take_from_one_slab(wanted)?
        {
            wanted -= room.length;
            rooms.push(room);
        }
        Ok(rooms)
    }

    /// It fails only if there is no slab at all.
    fn take_from_one_slab(&mut self, wanted: u64) -> Result<Option<Room>> {
        let length = wanted.min(self.slab_size);
        let has_room = |slab: &Slab| self.slab_size - slab.used >= length;
        let index = match self.slabs.iter().position(has_room) {
            Some(index) => index,
            None if self.max_slabs == 0 => return Err(Error::invalid("gpu_staging is off")),
            None if self.slabs.len() as u64 == self.max_slabs => return Ok(None),
            None => match self.grow() {
                Ok(()) => self.slabs.len() - 1,
                Err(error) if self.slabs.is_empty() => return Err(error),
                // The card is full. What we have will do.
                Err(_) => {
                    self.max_slabs = self.slabs.len() as u64;
                    return Ok(None);
                }
            },
        };
        let slab = &mut self.slabs[index];
        let address = slab.whole.address + slab.used;
        (slab.used, slab.rooms) = ((slab.used + length).next_multiple_of(ALIGNMENT), slab.rooms + 1);
        Ok(Some(Room { slab: index, address, length }))
    }

    fn grow(&mut self) -> Result<()> {
        let size = self.slab_size as usize;
        let allocation = match self.on_fabric {
            true => Allocation::on_fabric(self.context, size),
            false => Allocation::new(self.context, Allocator::Plain, size),
        };
        let allocation = allocation.map_err(Error::cuda)?;
        let whole = Local::inspect(Memory::new(allocation.address() as *const u8, size))?.into_shared();
        self.slabs.push(Slab { whole, used: 0, rooms: 0, _allocation: allocation });
        Ok(())
    }

    pub(crate) fn slab_of(&self, room: Room) -> Arc<Local> {
        self.slabs[room.slab].whole.clone()
    }

    pub(crate) fn give_back(&mut self, room: Room) {
        let slab = &mut self.slabs[room.slab];
        slab.rooms -= 1;
        if slab.rooms == 0 {
            slab.used = 0;
        }
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.slabs.iter().all(|slab| slab.rooms == 0)
    }
}
