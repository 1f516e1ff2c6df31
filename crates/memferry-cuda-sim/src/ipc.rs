//! IPC handles. One names the owner's memfd, which the importer opens through `/proc`.

use std::os::fd::AsRawFd;

use rustix::fs::{Mode, OFlags, fstat, open};

use crate::Out;
use crate::controls::setting;
use crate::memory::{Backing, Kind, Range};
use crate::status::{INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, PEER_ACCESS_UNSUPPORTED, require};

#[repr(C)]
struct Handle {
    process: u64,
    descriptor: u64,
    /// Tells the allocation from a later one that has the same descriptor.
    inode: u64,
    size: u64,
    gpu: u64,
    unused: [u64; 3],
}

fn inode_of(range: &Range) -> Option<u64> {
    Some(fstat(&range.backing.as_ref()?.file).ok()?.st_ino)
}

entry_points! {
    fn cuIpcGetMemHandle(machine, handle: Out<Handle>, address: u64) {
        machine.current()?;
        let (_, range) = machine.memory.containing(address).ok_or(INVALID_VALUE)?;
        let backing = range.backing.as_ref().filter(|_| range.kind == Kind::Plain).ok_or(INVALID_VALUE)?;
        handle.set(Handle {
            process: std::process::id().into(),
            descriptor: backing.file.as_raw_fd() as u64,
            inode: inode_of(range).ok_or(INVALID_VALUE)?,
            size: range.size,
            gpu: machine.devices[machine.ordinal_of(range.context)?].physical,
            unused: [0; 3],
        })
    }

    fn cuIpcOpenMemHandle_v2(machine, address: Out<u64>, handle: Handle, _flags: u32) {
        let context = machine.current()?;
        require(handle.process != u64::from(std::process::id()), INVALID_CONTEXT)?;
        let same_gpu = machine.devices[machine.ordinal_of(context)?].physical == handle.gpu;
        require(same_gpu || setting("MEMFERRY_SIM_PEER_ACCESS", 1) == 1, PEER_ACCESS_UNSUPPORTED)?;
        for (&base, range) in &mut machine.memory.ranges {
            let same = range.context == context && inode_of(range) == Some(handle.inode);
            if let (true, Kind::Imported { opens }) = (same, &mut range.kind) {
                *opens += 1;
                return address.set(base);
            }
        }
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        let file = open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).or(Err(INVALID_HANDLE))?;
        require(fstat(&file).is_ok_and(|file| file.st_ino == handle.inode), INVALID_HANDLE)?;
        address.set(machine.place(Kind::Imported { opens: 1 }, Backing::map(file, handle.size)?)?)
    }

    // This does not wait for queued work, so closing a mapping that is in use faults.
    fn cuIpcCloseMemHandle(machine, address: u64) {
        let context = machine.current()?;
        let range = machine.memory.ranges.get_mut(&address).ok_or(INVALID_VALUE)?;
        require(range.context == context, INVALID_CONTEXT)?;
        let Kind::Imported { opens } = &mut range.kind else { return Err(INVALID_VALUE) };
        *opens -= 1;
        if *opens == 0 {
            machine.memory.ranges.remove(&address);
        }
        Ok(())
    }
}
