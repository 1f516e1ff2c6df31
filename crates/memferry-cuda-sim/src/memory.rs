//! The unified address space: allocators, page-locked host memory, and pointer attributes.
//!
//! Device memory is a memfd that the simulator maps for itself. The address that the application sees is
//! in a reservation with no access rights, so touching it from the CPU faults.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::ptr;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::Out;
use crate::machine::Machine;
use crate::status::{
    HOST_MEMORY_ALREADY_REGISTERED, HOST_MEMORY_NOT_REGISTERED, INVALID_VALUE, OUT_OF_MEMORY, Status, require,
};

const ARENA_SIZE: u64 = 256 << 30;
/// Allocations start on multiples of this, with a gap between them, so that an overrun faults.
const GRANULE: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Plain,
    Pool,
    Vmm,
    Managed,
    Imported { opens: u32 },
    Pinned,
    Registered,
}

/// The bytes behind an allocation.
pub(crate) struct Backing {
    pub(crate) file: OwnedFd,
    address: u64,
    size: u64,
}

impl Backing {
    fn create(size: u64) -> Status<Self> {
        require(size > 0, INVALID_VALUE)?;
        require(size < ARENA_SIZE, OUT_OF_MEMORY)?;
        let file = memfd_create("simulated-gpu", MemfdFlags::CLOEXEC).or(Err(OUT_OF_MEMORY))?;
        ftruncate(&file, size).or(Err(OUT_OF_MEMORY))?;
        Self::map(file, size)
    }

    pub(crate) fn map(file: OwnedFd, size: u64) -> Status<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let address = unsafe { mmap(ptr::null_mut(), size as usize, rights, MapFlags::SHARED, &file, 0) };
        Ok(Self { file, address: address.or(Err(OUT_OF_MEMORY))? as u64, size })
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: this is our mapping.
        let _ = unsafe { munmap(self.address as *mut c_void, self.size as usize) };
    }
}

pub(crate) struct Range {
    pub(crate) kind: Kind,
    pub(crate) size: u64,
    pub(crate) context: u64,
    pub(crate) buffer_id: u64,
    pub(crate) backing: Option<Backing>,
}

#[derive(Default)]
pub(crate) struct AddressSpace {
    arena: u64,
    pub(crate) ranges: BTreeMap<u64, Range>,
}

impl AddressSpace {
    pub(crate) fn containing(&self, address: u64) -> Option<(u64, &Range)> {
        let (&base, range) = self.ranges.range(..=address).next_back()?;
        (address - base < range.size).then_some((base, range))
    }

    /// Where the CPU finds a range that the GPU can reach.
    pub(crate) fn translate(&self, address: u64, length: u64) -> Option<*mut u8> {
        let (base, range) = self.containing(address)?;
        let start = range.backing.as_ref().map_or(base, |backing| backing.address) + (address - base);
        (length <= range.size - (address - base)).then_some(start as *mut u8)
    }

    /// Whether the driver takes this for ordinary host memory.
    pub(crate) fn is_pageable(&self, address: u64) -> bool {
        let in_arena = self.arena != 0 && (self.arena..self.arena + ARENA_SIZE).contains(&address);
        !in_arena && self.containing(address).is_none()
    }

    /// The lowest free address, so that one just freed comes back.
    fn first_fit(&mut self, size: u64) -> Status<u64> {
        if self.arena == 0 {
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            // SAFETY: a new mapping at an address of the kernel's choice.
            let arena =
                unsafe { mmap_anonymous(ptr::null_mut(), ARENA_SIZE as usize, ProtFlags::empty(), flags) };
            self.arena = arena.or(Err(OUT_OF_MEMORY))? as u64;
        }
        let (mut start, end) = (self.arena, self.arena + ARENA_SIZE);
        for (&base, range) in self.ranges.range(self.arena..end) {
            if start + size < base {
                break;
            }
            start = (base + range.size + 1).next_multiple_of(GRANULE);
        }
        require(start + size <= end, OUT_OF_MEMORY).map(|()| start)
    }
}

impl Machine {
    pub(crate) fn place(&mut self, kind: Kind, backing: Backing) -> Status<u64> {
        let (context, buffer_id, size) = (self.current()?, self.fresh_id(), backing.size);
        let address = match kind {
            Kind::Managed | Kind::Pinned => backing.address,
            _ => self.memory.first_fit(size)?,
        };
        self.memory.ranges.insert(address, Range { kind, size, context, buffer_id, backing: Some(backing) });
        Ok(address)
    }

    fn allocate(&mut self, kind: Kind, size: u64, address: &Out<u64>) -> Status {
        address.set(self.place(kind, Backing::create(size)?)?)
    }

    /// Like the real calls, this waits for all work on the device.
    fn release(&mut self, address: u64, kinds: &[Kind], otherwise: i32) -> Status {
        self.current()?;
        require(
            self.memory.ranges.get(&address).is_some_and(|range| kinds.contains(&range.kind)),
            otherwise,
        )?;
        self.finish_all_streams();
        self.memory.ranges.remove(&address);
        Ok(())
    }

    fn require_vmm(&self, address: u64) -> Status {
        require(
            self.memory.containing(address).is_some_and(|(_, range)| range.kind == Kind::Vmm),
            INVALID_VALUE,
        )
    }

    fn attribute(&self, attribute: i32, address: u64) -> Status<Attribute> {
        use Attribute::{Long, Word};
        let found = self.memory.containing(address);
        let or_zero = |read: fn(u64, &Range) -> u64| found.map_or(0, |(base, range)| read(base, range));
        Ok(match attribute {
            1 => Long(or_zero(
                |_, range| if matches!(range.kind, Kind::Pool | Kind::Vmm) { 0 } else { range.context },
            )),
            2 => Word(or_zero(
                |_, range| if matches!(range.kind, Kind::Pinned | Kind::Registered) { 1 } else { 2 },
            )),
            7 => Long(or_zero(|_, range| range.buffer_id)),
            8 => Word(or_zero(|_, range| (range.kind == Kind::Managed).into())),
            9 => Word(found.map_or(Ok(-2i64 as usize), |(_, range)| self.ordinal_of(range.context))? as u64),
            10 => Word(or_zero(|_, range| (range.kind == Kind::Plain).into())),
            11 => Long(or_zero(|base, _| base)),
            12 => Long(or_zero(|_, range| range.size)),
            _ => return Err(INVALID_VALUE),
        })
    }
}

enum Attribute {
    Word(u64),
    Long(u64),
}

entry_points! {
    fn cuMemAlloc_v2(machine, address: Out<u64>, size: u64) {
        machine.allocate(Kind::Plain, size, &address)
    }

    fn cuMemAllocManaged(machine, address: Out<u64>, size: u64, _flags: u32) {
        machine.allocate(Kind::Managed, size, &address)
    }

    fn cuMemAllocAsync(machine, address: Out<u64>, size: u64, _stream: u64) {
        machine.allocate(Kind::Pool, size, &address)
    }

    fn cuMemFree_v2(machine, address: u64) {
        machine.release(address, &[Kind::Plain, Kind::Pool, Kind::Managed], INVALID_VALUE)
    }

    // A VMM reservation is backed as a whole from the start: its chunks are not modelled.
    fn cuMemAddressReserve(machine, address: Out<u64>, size: u64, _alignment: u64, _hint: u64, _flags: u64) {
        machine.allocate(Kind::Vmm, size, &address)
    }

    fn cuMemAddressFree(machine, address: u64, _size: u64) {
        machine.release(address, &[Kind::Vmm], INVALID_VALUE)
    }

    fn cuMemCreate(machine, chunk: Out<u64>, _size: u64, _properties: *const c_void, _flags: u64) {
        chunk.set(machine.fresh_id())
    }

    fn cuMemRelease(_, chunk: u64) {
        require(chunk != 0, INVALID_VALUE)
    }

    fn cuMemMap(machine, address: u64, _size: u64, _offset: u64, _chunk: u64, _flags: u64) {
        machine.require_vmm(address)
    }

    fn cuMemUnmap(machine, address: u64, _size: u64) {
        machine.require_vmm(address)
    }

    fn cuMemSetAccess(machine, address: u64, _size: u64, _rights: *const c_void, _count: u64) {
        machine.require_vmm(address)
    }

    fn cuMemHostAlloc(machine, address: Out<u64>, size: u64, _flags: u32) {
        machine.allocate(Kind::Pinned, size, &address)
    }

    fn cuMemFreeHost(machine, address: u64) {
        machine.release(address, &[Kind::Pinned], INVALID_VALUE)
    }

    fn cuMemHostRegister_v2(machine, address: u64, size: u64, _flags: u32) {
        let (context, buffer_id) = (machine.current()?, machine.fresh_id());
        require(size > 0, INVALID_VALUE)?;
        let before_end = machine.memory.ranges.range(..address + size).next_back();
        require(before_end.is_none_or(|(base, range)| base + range.size <= address), HOST_MEMORY_ALREADY_REGISTERED)?;
        machine.memory.ranges.insert(address, Range { kind: Kind::Registered, size, context, buffer_id, backing: None });
        Ok(())
    }

    fn cuMemHostUnregister(machine, address: u64) {
        machine.release(address, &[Kind::Registered], HOST_MEMORY_NOT_REGISTERED)
    }

    fn cuMemHostGetDevicePointer_v2(machine, device_address: Out<u64>, address: u64, _flags: u32) {
        machine.current()?;
        let (_, range) = machine.memory.containing(address).ok_or(INVALID_VALUE)?;
        require(matches!(range.kind, Kind::Pinned | Kind::Registered), INVALID_VALUE)?;
        device_address.set(address)
    }

    fn cuPointerGetAttributes(machine, count: u32, attributes: *const i32, values: *const *mut c_void, address: u64) {
        for index in 0..count as usize {
            // SAFETY: the caller passes `count` attributes, and as many places for their values.
            let (attribute, place) = unsafe { (*attributes.add(index), *values.add(index)) };
            match machine.attribute(attribute, address)? {
                Attribute::Word(value) => Out(place.cast()).set(value as u32)?,
                Attribute::Long(value) => Out(place.cast()).set(value)?,
            }
        }
        Ok(())
    }
}
