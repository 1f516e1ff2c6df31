//! IPC handles. One names the owner's memfd, which the importer opens through `/proc`.

use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, Mode, OFlags, fstat, memfd_create, open};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Out;
use crate::fabric::is_on_this_host;
use crate::machine::Machine;
use crate::memory::{Backing, Kind, Range};
use crate::status::{
    INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY, PEER_ACCESS_UNSUPPORTED, Status, require,
};

/// It also stands for a pool's pointer and, inside a descriptor, for a chunk or a pool.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub(crate) struct Handle {
    pub(crate) process: u64,
    descriptor: u64,
    /// Tells the file from a later one that has the same descriptor.
    inode: u64,
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) gpu: u64,
    pub(crate) pool: u64,
    /// The exporter's cluster and clique.
    pub(crate) fabric: [u32; 2],
}

/// As `/proc` knows it, which differs from `getpid` in a PID namespace.
fn own_process() -> u64 {
    std::fs::read_link("/proc/self").ok().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0)
}

impl Handle {
    /// Of nothing yet, on a physical GPU.
    pub(crate) fn on(gpu: u64) -> Self {
        Self { process: own_process(), gpu, ..Self::new_zeroed() }
    }

    pub(crate) fn of_file(self, file: &OwnedFd, offset: u64, size: u64) -> Status<Self> {
        let inode = fstat(file).or(Err(INVALID_VALUE))?.st_ino;
        Ok(Self { descriptor: file.as_raw_fd() as u64, inode, offset, size, ..self })
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.process == own_process()
    }

    pub(crate) fn open(&self) -> Status<OwnedFd> {
        let path = format!("/proc/{}/fd/{}", self.process, self.descriptor);
        let file = open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).or(Err(INVALID_HANDLE))?;
        require(fstat(&file).is_ok_and(|file| file.st_ino == self.inode), INVALID_HANDLE).map(|()| file)
    }

    pub(crate) fn to_descriptor(self) -> Status<i32> {
        let file = memfd_create("simulated-handle", MemfdFlags::CLOEXEC).or(Err(OUT_OF_MEMORY))?;
        rustix::io::write(&file, self.as_bytes()).or(Err(OUT_OF_MEMORY))?;
        Ok(file.into_raw_fd())
    }

    pub(crate) fn from_descriptor(descriptor: usize) -> Status<Self> {
        let mut handle = Self::new_zeroed();
        // SAFETY: the caller of the driver keeps the descriptor open.
        let read =
            rustix::io::pread(unsafe { BorrowedFd::borrow_raw(descriptor as i32) }, handle.as_mut_bytes(), 0);
        require(read == Ok(size_of::<Self>()), INVALID_VALUE).map(|()| handle)
    }
}

impl Machine {
    pub(crate) fn handle_of(&self, range: &Range) -> Status<Handle> {
        let backing = range.backing.as_ref().filter(|_| range.opens == 0).ok_or(INVALID_VALUE)?;
        Handle::on(self.devices[range.ordinal].physical).of_file(&backing.file, 0, range.size)
    }
}

entry_points! {
    fn cuIpcGetMemHandle(machine, handle: Out<Handle>, address: u64) {
        machine.current()?;
        let (_, range) = machine.memory.containing(address).ok_or(INVALID_VALUE)?;
        require(range.kind == Kind::Plain, INVALID_VALUE)?;
        handle.set(machine.handle_of(range)?)
    }

    fn cuIpcOpenMemHandle_v2(machine, address: Out<u64>, handle: Handle, _flags: u32) {
        let context = machine.current()?;
        let ordinal = machine.ordinal_of(context)?;
        require(!handle.is_ours(), INVALID_CONTEXT)?;
        require(is_on_this_host(handle.gpu), INVALID_HANDLE)?;
        require(machine.reaches(ordinal, handle.gpu), PEER_ACCESS_UNSUPPORTED)?;
        let exporter = Some((handle.process, handle.gpu));
        let is_neighbour = |range: &Range| range.exporter == exporter && range.ordinal == ordinal;
        for (&base, range) in machine.memory.ranges.iter_mut().filter(|(_, range)| is_neighbour(range)) {
            // One context on a GPU has the handles of another process's GPU.
            require(range.context == context, INVALID_HANDLE)?;
            if range.backing.as_ref().is_some_and(|backing| fstat(&backing.file).is_ok_and(|file| file.st_ino == handle.inode)) {
                range.opens += 1;
                return address.set(base);
            }
        }
        let base = machine.place(Kind::Plain, 1, Backing::map(handle.open()?, handle.size)?)?;
        machine.memory.ranges.entry(base).and_modify(|range| range.exporter = exporter);
        address.set(base)
    }

    // This does not wait for work that can run, so closing a mapping that is in use faults.
    fn cuIpcCloseMemHandle(machine, address: u64) {
        let context = machine.current()?;
        machine.block_while_streams_wait();
        let range = machine.memory.ranges.get_mut(&address).filter(|range| range.opens > 0).ok_or(INVALID_VALUE)?;
        require(range.context == context, INVALID_CONTEXT)?;
        range.opens -= 1;
        if range.opens == 0 {
            machine.memory.ranges.remove(&address);
        }
        Ok(())
    }
}
