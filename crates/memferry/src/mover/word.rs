//! Updating one word atomically.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::Mutex;

use crate::error::Result;
use crate::memory::Local;
use crate::protocol::update::Update;

/// Gives what the word was.
///
/// # Safety
///
/// The word must be aligned, and be host memory that is free to be written.
pub(crate) unsafe fn update_on_host(address: u64, update: Update) -> u64 {
    // SAFETY: the caller vouches for the word.
    unsafe {
        match update.is_wide {
            true => AtomicU64::from_ptr(address as _).update(SeqCst, SeqCst, |word| update.apply(word)),
            false => {
                let apply = |word: u32| update.apply(word.into()) as u32;
                AtomicU32::from_ptr(address as _).update(SeqCst, SeqCst, apply).into()
            }
        }
    }
}

/// The same, in any buffer of ours. On a GPU it takes two copies, and waits for both.
///
/// # Safety
///
/// The buffer must still be valid, and be free to be written.
pub(crate) unsafe fn update_within(buffer: &Local, offset: u64, update: Update) -> Result<u64> {
    /// Several workers may have registered the same memory.
    static ON_GPU: Mutex<()> = Mutex::new(());

    let width = update.width() as usize;
    let address = buffer.at(offset, width)?;
    update.check_alignment(address)?;
    if !buffer.is_on_gpu() {
        // SAFETY: the word is aligned, and within a buffer that the caller vouches for.
        return Ok(unsafe { update_on_host(address, update) });
    }
    let (_alone, mut bytes) = (ON_GPU.lock(), [0; 8]);
    // SAFETY: the caller vouches for the buffer.
    unsafe { buffer.read(offset, &mut bytes[..width])? };
    let previous = u64::from_le_bytes(bytes);
    if update.apply(previous) != previous {
        // SAFETY: the caller vouches for the buffer.
        unsafe { buffer.write(offset, &update.apply(previous).to_le_bytes()[..width])? };
    }
    Ok(previous)
}
