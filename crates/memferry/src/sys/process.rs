//! This process's identity, and access to other processes.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libc::iovec;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use rustix::param::page_size;
use rustix::process::{PTracer, Pid, set_ptracer};

use super::fork::PerProcess;
use crate::Error;
use crate::error::Result;
use crate::protocol::handshake::ProcessInfo;
use crate::protocol::placement::VmRights;

/// The most ranges in one `process_vm_*` call: `UIO_MAXIOV`.
pub(crate) const MAX_RANGES: usize = 1024;

/// Identifies this process to peers. A child of `fork` gets an identity of its own.
pub(crate) fn own_info() -> Result<ProcessInfo> {
    static INFO: PerProcess<Mutex<Option<ProcessInfo>>> = PerProcess::new();
    let mut info = INFO.lock();
    if let Some(info) = *info {
        return Ok(info);
    }
    let incarnation = super::random()? as u64;
    let page = map_probe_page()?;
    // SAFETY: the page is ours, and is never unmapped.
    unsafe { page.write(incarnation) };
    Ok(*info.insert(ProcessInfo { incarnation, probe_address: page as u64 }))
}

/// Maps the probe page at a random address, where no other address space is likely to have anything: neither a process
/// that takes over our pid, nor a child of ours, nor this process after `exec`.
fn map_probe_page() -> Result<*mut u64> {
    // Between 1 TiB and 17 TiB, far from where the kernel places programs, heaps and mappings. The address is only a
    // hint, so a kernel with a smaller address space chooses another.
    let hint = ((1 << 40) + super::random()? as usize % (1 << 44)) / page_size() * page_size();
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: without `MAP_FIXED`, the new mapping replaces nothing, and the advice concerns that mapping alone.
    let page = unsafe {
        mmap_anonymous(hint as *mut _, page_size(), rights, MapFlags::PRIVATE)
            .inspect(|&page| _ = madvise(page, page_size(), Advice::LinuxDontFork))
    };
    page.map(|page| page.cast()).map_err(|cause| Error::system("map a page", cause))
}

/// Whether the address is in the heap that `brk` grows, where nothing else can be mapped.
#[inline]
pub(crate) fn is_in_main_heap(address: u64) -> bool {
    /// The heap's start: `start_brk` is field 47. Counting starts after the name in field 2, which may hold anything.
    fn start() -> Option<u64> {
        let status = std::fs::read("/proc/self/stat").ok()?;
        let fields = str::from_utf8(status.rsplit(|&byte| byte == b')').next()?).ok()?;
        fields.split_whitespace().nth(47 - 3)?.parse().ok().filter(|&start| start > 0)
    }
    /// The variable in which glibc keeps the heap's end. `sbrk` would tell too, but UCX's hooks turn that into a system
    /// call.
    fn end() -> Option<&'static AtomicU64> {
        // SAFETY: the name is a C string, and the symbol is a pointer-sized variable that lasts as long as the process.
        unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__curbrk".as_ptr()).cast::<AtomicU64>().as_ref() }
    }
    static BOUNDS: LazyLock<Option<(u64, &AtomicU64)>> = LazyLock::new(|| start().zip(end()));
    BOUNDS.is_some_and(|(start, end)| (start..end.load(Ordering::Relaxed)).contains(&address))
}

/// Whether our own memory can be read, or written, without a fault. Before Linux 5.14 the answer is always no.
pub(crate) fn is_accessible(address: u64, length: u64, for_writing: bool) -> bool {
    let skipped = address % page_size() as u64;
    let advice = if for_writing { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no byte.
    unsafe { madvise((address - skipped) as *mut _, (skipped + length) as usize, advice) }.is_ok()
}

pub(crate) fn range(address: u64, length: u64) -> iovec {
    iovec { iov_base: address as *mut _, iov_len: length as usize }
}

/// A process on this host, as `process_vm_*` reaches it.
#[derive(Clone, Copy)]
pub(crate) struct OtherProcess {
    pub(crate) pid: Pid,
    pub(crate) info: ProcessInfo,
}

/// The ranges of one `process_vm_*` call.
///
/// A pid may name another address space by the time of the call, after `exec` or because it was reused. So the first
/// range is in the peer's probe page. The kernel stops at the first range that faults, and keeps to one address space
/// throughout a call, so the other ranges are reached only in the right one.
pub(crate) struct VmCopy {
    local: Vec<iovec>,
    remote: Vec<iovec>,
}

impl VmCopy {
    const PROBE_SIZE: u64 = size_of::<u64>() as u64;

    pub(crate) fn new() -> Self {
        let with_room_for_probe = || {
            let mut ranges = Vec::with_capacity(16);
            ranges.push(range(0, 0));
            ranges
        };
        Self { local: with_room_for_probe(), remote: with_room_for_probe() }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.local.len() == MAX_RANGES
    }

    pub(crate) fn push(&mut self, local: u64, remote: u64, length: u64) {
        self.local.push(range(local, length));
        self.remote.push(range(remote, length));
    }

    /// Makes the call, and returns the bytes copied, which stop at the first page that faults. `SRCH` means that the
    /// peer has gone.
    ///
    /// # Safety
    ///
    /// Whichever ranges are written must be free to be written.
    pub(crate) unsafe fn run(mut self, peer: OtherProcess, writes: bool) -> Result<u64, Errno> {
        // The page starts with the incarnation, which is followed by a word that peers may overwrite.
        let offset = if writes { Self::PROBE_SIZE } else { 0 };
        let mut word = 0u64;
        self.local[0] = range(&raw mut word as u64, Self::PROBE_SIZE);
        self.remote[0] = range(peer.info.probe_address.wrapping_add(offset), Self::PROBE_SIZE);
        let call = if writes { libc::process_vm_writev } else { libc::process_vm_readv };
        let (pid, count) = (peer.pid.as_raw_pid(), self.local.len() as _);
        // SAFETY: both lists have that length, the kernel checks the ranges, and the caller vouches for them.
        let copied = unsafe { call(pid, self.local.as_ptr(), count, self.remote.as_ptr(), count, 0) };
        match u64::try_from(copied).map_err(|_| super::last_error()) {
            Ok(copied @ Self::PROBE_SIZE..) if writes || word == peer.info.incarnation => {
                Ok(copied - Self::PROBE_SIZE)
            }
            Ok(_) | Err(Errno::FAULT) => Err(Errno::SRCH),
            Err(cause) => Err(cause),
        }
    }
}

/// Finds out which `process_vm_*` calls work on a peer. Reading the incarnation first proves that the pid is the
/// peer's, before anything is written.
pub(crate) fn probe(peer: OtherProcess) -> VmRights {
    // SAFETY: a copy with no ranges writes only its own word, or the one that the peer set aside for it.
    let works = |writes| unsafe { VmCopy::new().run(peer, writes) }.is_ok();
    let read = works(false);
    VmRights { read, write: read && works(true) }
}

pub(crate) fn allow_tracing() -> Result<()> {
    match set_ptracer(PTracer::Any) {
        // Without Yama there is no restriction to lift.
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        Err(cause) => Err(Error::system("allow tracing", cause)),
    }
}

/// Runs `spawn` with all signals blocked. The new thread inherits the mask, so the application's handlers never run on
/// it.
pub(crate) fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: an all-zero signal set is valid, and the pointers are to locals.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy_word(peer: OtherProcess, writes: bool, ours: &mut u64, theirs: &mut u64) -> Result<u64, Errno> {
        let mut copy = VmCopy::new();
        copy.push(&raw mut *ours as u64, &raw mut *theirs as u64, 8);
        // SAFETY: both words are borrowed mutably, and the pid is our own.
        unsafe { copy.run(peer, writes) }
    }

    #[test]
    fn a_copy_touches_nothing_in_an_address_space_that_lacks_the_probe_page() {
        let us = OtherProcess { pid: rustix::process::getpid(), info: own_info().unwrap() };
        if !probe(us).write {
            return eprintln!("skipped: process_vm_* is denied here");
        }
        let (mut ours, mut theirs) = (1, 2);
        // To a peer, this is how we would look after `exec`: the same pid, and nothing at that address.
        let successor = OtherProcess { info: ProcessInfo { probe_address: 4096, ..us.info }, ..us };
        for writes in [false, true] {
            assert_eq!(copy_word(successor, writes, &mut ours, &mut theirs), Err(Errno::SRCH));
            assert_eq!((ours, theirs), (1, 2));
        }
        assert_eq!(copy_word(us, true, &mut ours, &mut theirs), Ok(8));
        assert_eq!(theirs, 1);
    }
}
