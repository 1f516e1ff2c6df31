//! The checksums that one launch makes, and their place in its table (`kernel/sums.h`).

use std::sync::OnceLock;

use zerocopy::{FromBytes, IntoBytes};

/// Fletcher-64 adds modulo this.
const MODULUS: u64 = u32::MAX as u64;

/// `sum % MODULUS`, in operations that vectorise. 2³² is 1 modulo that, so the halves of a number can be added.
fn reduced(sum: u64) -> u64 {
    let add_halves = |number: u64| (number >> 32) + (number & MODULUS);
    let at_most_modulus = add_halves(add_halves(sum));
    (at_most_modulus + ((at_most_modulus + 1) >> 32)) & MODULUS
}

/// The kernel's `Sums`: the plain sum of a block's words and the weighted one, neither reduced yet.
type Sums = [u64; 2];

/// The checksums of a list's blocks. A span counts as one block.
pub(crate) struct BlockSums {
    /// False if the launch only reads the sources.
    pub(crate) also_copies: bool,
    /// For each run, the index of its first block.
    first_blocks: Vec<u64>,
    block_count: u64,
    checksums: OnceLock<Vec<u64>>,
}

impl BlockSums {
    pub(crate) fn new(also_copies: bool) -> Self {
        Self { also_copies, first_blocks: Vec::new(), block_count: 0, checksums: OnceLock::new() }
    }

    /// Counts blocks. If they are empty, they have no run.
    pub(crate) fn add_blocks(&mut self, count: u64, have_run: bool) {
        self.first_blocks.extend(have_run.then_some(self.block_count));
        self.block_count += count;
    }

    /// What the kernel reads.
    pub(crate) fn input(&self) -> &[u8] {
        self.first_blocks.as_bytes()
    }

    /// The size of what the kernel adds to.
    pub(crate) fn output_size(&self) -> usize {
        self.block_count as usize * size_of::<Sums>()
    }

    /// Makes the checksums from what the kernel wrote, which is at the start of `output`.
    pub(crate) fn finish(&self, output: &[u8]) {
        let sums = <[Sums]>::ref_from_prefix_with_elems(output, self.block_count as usize);
        let checksum = |&[plain, weighted]: &Sums| (reduced(weighted) << 32) | reduced(plain);
        self.checksums
            .get_or_init(|| sums.map_or(Vec::new(), |(sums, _)| sums.iter().map(checksum).collect()));
    }

    pub(crate) fn checksums(&self) -> Option<&[u64]> {
        self.checksums.get().map(Vec::as_slice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_the_halves_gives_the_remainder() {
        for multiple in [0, MODULUS, 2 * MODULUS, MODULUS * MODULUS, u64::MAX] {
            for sum in (-2..=2).map(|step| multiple.wrapping_add_signed(step)) {
                assert_eq!(reduced(sum), sum % MODULUS);
            }
        }
    }
}
