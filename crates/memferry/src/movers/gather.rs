//! Copying many scattered ranges by the CPU, without waiting for memory at the start of each.

use crate::sys::copy::{LINE, prefetch, prefetch_for_writing};

/// A range is prefetched this many ranges before it is copied.
const LOOKAHEAD: usize = 8;
/// Beyond this much of a range, the processor's own prefetcher has caught on.
const PREFETCHED_BYTES: u64 = 512;

/// One contiguous copy.
#[derive(Clone, Copy, Default)]
pub(super) struct ByteCopy {
    pub(super) from: u64,
    pub(super) to: u64,
    pub(super) length: u64,
}

impl ByteCopy {
    #[inline(always)]
    fn prefetch(&self) {
        let length = self.length.min(PREFETCHED_BYTES);
        // The last byte may be in a line of its own, if the range starts in the middle of one.
        for offset in (0..length).step_by(LINE as usize).chain([length - 1]) {
            prefetch((self.from + offset) as *const u8);
            prefetch_for_writing((self.to + offset) as *const u8);
        }
    }
}

/// Calls `copy` on each range in order. No range may be empty.
#[inline(always)]
pub(super) fn with_prefetch(ranges: impl Iterator<Item = ByteCopy>, mut copy: impl FnMut(ByteCopy)) {
    let mut window = [ByteCopy::default(); LOOKAHEAD];
    let mut count = 0;
    for range in ranges {
        // The first range is copied too soon to gain, and is often the only one.
        if count > 0 {
            range.prefetch();
        }
        let oldest = std::mem::replace(&mut window[count % LOOKAHEAD], range);
        if count >= LOOKAHEAD {
            copy(oldest);
        }
        count += 1;
    }
    for index in count.saturating_sub(LOOKAHEAD)..count {
        copy(window[index % LOOKAHEAD]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_is_copied_once_and_in_order() {
        for count in 0..3 * LOOKAHEAD as u64 {
            let mut copied = Vec::new();
            let ranges = (0..count).map(|index| ByteCopy { from: index, to: 0, length: 1 });
            with_prefetch(ranges, |range| copied.push(range.from));
            assert!(copied.into_iter().eq(0..count));
        }
    }
}
