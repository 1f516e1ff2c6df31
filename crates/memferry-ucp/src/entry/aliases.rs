//! The load-time hook that registers this library under other names, such as the hashed one under which a wheel bundles
//! its own libucp.
//!
//! The dynamic loader reuses a library that is already loaded under the name it looks for. So for each name in
//! `MEMFERRY_UCP_ALIASES` the hook loads, from memory, an empty library of that name that depends on this one.

use std::ffi::CString;
use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::fcntl_dupfd_cloexec;
use zerocopy::IntoBytes;

use crate::ffi::guard::guard_void;
use crate::ffi::log::log;

#[used]
#[unsafe(link_section = ".init_array")]
static WHEN_LOADED: extern "C" fn() = load_aliases;

extern "C" fn load_aliases() {
    guard_void(|| {
        let names = std::env::var("MEMFERRY_UCP_ALIASES").unwrap_or_default();
        for name in names.split_terminator(':') {
            load(name).unwrap_or_else(|cause| log!(Warn, "libucp cannot answer to the name {name}: {cause}"));
        }
    });
}

fn load(name: &str) -> std::io::Result<()> {
    let mut file = File::from(memfd_create("memferry-alias", MemfdFlags::CLOEXEC)?);
    file.write_all(&empty_library(name))?;
    // The loader and debuggers keep using the library's path. So the path names this process rather than `self`, and the
    // descriptor stays open, above the low numbers that shell scripts choose.
    let file = fcntl_dupfd_cloexec(&file, 200).unwrap_or(file.into());
    let process = std::fs::read_link("/proc/self")?;
    let path = CString::new(format!("/proc/{}/fd/{}", process.display(), file.into_raw_fd()))?;
    // SAFETY: the path is a C string, and the library has no code.
    match unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) }.is_null() {
        true => Err(std::io::Error::other("the loader refused")),
        false => Ok(()),
    }
}

/// Builds an ELF library that has this soname, needs `libucp.so.0` and defines nothing.
///
/// Its parts are the header, three program headers, the dynamic section, the null symbol, an empty hash table and the
/// strings.
fn empty_library(name: &str) -> Vec<u8> {
    const HEADER: u16 = 64;
    const PROGRAM_HEADER: u16 = 56;
    const SYMBOL: u64 = 24;
    const DYNAMIC_SIZE: u64 = 8 * 16;
    const DYNAMIC: u64 = (HEADER + 3 * PROGRAM_HEADER) as u64;
    const SYMBOLS: u64 = DYNAMIC + DYNAMIC_SIZE;
    const HASH: u64 = SYMBOLS + SYMBOL;
    const STRINGS: u64 = HASH + 16;
    const DT_NEEDED: u64 = 1;
    const DT_HASH: u64 = 4;
    const DT_STRTAB: u64 = 5;
    const DT_SYMTAB: u64 = 6;
    const DT_STRSZ: u64 = 10;
    const DT_SYMENT: u64 = 11;
    const DT_SONAME: u64 = 14;
    const NEEDED: &str = "\0libucp.so.0\0";

    let strings = format!("{NEEDED}{name}\0");
    let machine = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };
    let segment = |kind: u32, start: u64, size: u64, alignment: u64| {
        [
            u64::from(kind) | u64::from(libc::PF_R | libc::PF_W) << 32,
            start,
            start,
            start,
            size,
            size,
            alignment,
        ]
    };
    let dynamic = [
        [DT_NEEDED, 1],
        [DT_SONAME, NEEDED.len() as u64],
        [DT_HASH, HASH],
        [DT_STRTAB, STRINGS],
        [DT_STRSZ, strings.len() as u64],
        [DT_SYMTAB, SYMBOLS],
        [DT_SYMENT, SYMBOL],
        [0, 0],
    ];
    [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"[..],
        [libc::ET_DYN, machine].as_bytes(),
        libc::EV_CURRENT.as_bytes(),
        [0, u64::from(HEADER), 0].as_bytes(),
        [0, 0, HEADER, PROGRAM_HEADER, 3, 0, 0, 0].as_bytes(),
        segment(libc::PT_LOAD, 0, STRINGS + strings.len() as u64, 1 << 16).as_bytes(),
        segment(libc::PT_DYNAMIC, DYNAMIC, DYNAMIC_SIZE, 8).as_bytes(),
        // Without a stack segment, the loader would make the process's stack executable.
        segment(libc::PT_GNU_STACK, 0, 0, 16).as_bytes(),
        dynamic.as_bytes(),
        &[0; SYMBOL as usize],
        [1u32, 1, 0, 0].as_bytes(),
        strings.as_bytes(),
    ]
    .concat()
}
