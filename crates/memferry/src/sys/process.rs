//! This process's identity, and access to other processes.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libc::iovec;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use rustix::param::page_size;
use rustix::process::{PTracer, Pid, set_ptracer};

use super::fork::PerProcess;
use crate::Error;
use crate::error::Result;
use crate::protocol::handshake::ProcessCard;
use crate::protocol::placement::VmRights;

/// The most ranges in one `process_vm_*` call: `UIO_MAXIOV`.
pub(crate) const MAX_RANGES: usize = 1024;

/// The incarnation, for peers to read, and a word for them to overwrite.
static PROBE: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

pub(crate) fn own_card() -> Result<ProcessCard> {
    // A forked child inherits the words, but is another process.
    static IS_DRAWN: PerProcess<Mutex<bool>> = PerProcess::new();
    let mut is_drawn = IS_DRAWN.lock();
    if !*is_drawn {
        PROBE[0].store(super::random()? as u64, Ordering::Relaxed);
        *is_drawn = true;
    }
    Ok(ProcessCard { incarnation: PROBE[0].load(Ordering::Relaxed), probe_address: PROBE.as_ptr() as u64 })
}

/// Whether the address is in the heap that `brk` grows, where nothing else can be mapped.
#[inline]
pub(crate) fn is_in_main_heap(address: u64) -> bool {
    /// `start_brk` is field 47, and the name in field 2 may hold anything.
    fn start() -> Option<u64> {
        let status = std::fs::read("/proc/self/stat").ok()?;
        let fields = str::from_utf8(status.rsplit(|&byte| byte == b')').next()?).ok()?;
        fields.split_whitespace().nth(47 - 3)?.parse().ok().filter(|&start| start > 0)
    }
    /// glibc keeps the end there. `sbrk` would tell too, but UCX's hooks turn that into a system call.
    fn end() -> Option<&'static AtomicU64> {
        // SAFETY: the name is a C string, and of a pointer-sized variable that lasts as long as the process.
        unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__curbrk".as_ptr()).cast::<AtomicU64>().as_ref() }
    }
    static BOUNDS: LazyLock<Option<(u64, &AtomicU64)>> = LazyLock::new(|| start().zip(end()));
    BOUNDS.is_some_and(|(start, end)| (start..end.load(Ordering::Relaxed)).contains(&address))
}

/// Whether our own memory can be read, or written, without a fault. Before Linux 5.14 the answer is always no.
pub(crate) fn is_accessible(address: u64, length: u64, for_writing: bool) -> bool {
    let (skipped, advice) = (
        address % page_size() as u64,
        if for_writing { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead },
    );
    // SAFETY: this advice changes no byte.
    unsafe { madvise((address - skipped) as *mut _, (skipped + length) as usize, advice) }.is_ok()
}

pub(crate) fn range(address: u64, length: u64) -> iovec {
    iovec { iov_base: address as *mut _, iov_len: length as usize }
}

/// Copies to or from another process, and returns the bytes copied. It stops at the first page that faults.
///
/// # Safety
///
/// Whichever ranges are written must be free to be written.
pub(crate) unsafe fn copy(pid: Pid, write: bool, local: &[iovec], remote: &[iovec]) -> Result<u64, Errno> {
    let call = if write { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: the lists have these lengths, the kernel checks the ranges, and the caller vouches for them.
    let copied = unsafe {
        call(pid.as_raw_pid(), local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0)
    };
    u64::try_from(copied).map_err(|_| super::last_error())
}

/// Tries both calls. Reading the incarnation first proves that `pid` is the peer, before anything is written.
pub(crate) fn probe(pid: Pid, card: ProcessCard) -> VmRights {
    let mut word = 0u64;
    let local = [range(&raw mut word as u64, 8)];
    // SAFETY: the first call writes `word`, and the second the word that the peer set aside for it.
    unsafe {
        let read =
            copy(pid, false, &local, &[range(card.probe_address, 8)]) == Ok(8) && word == card.incarnation;
        VmRights {
            read,
            write: read && copy(pid, true, &local, &[range(card.probe_address.wrapping_add(8), 8)]) == Ok(8),
        }
    }
}

pub(crate) fn allow_tracing() -> Result<()> {
    match set_ptracer(PTracer::Any) {
        // Without Yama there is no restriction to lift.
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        Err(cause) => Err(Error::system("allow tracing", cause)),
    }
}

/// Runs `spawn` with all signals blocked. Its thread inherits that, so the application's handlers never run there.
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
