//! Finding out whether a copy within one address space would write bytes that it also reads.

use super::shape::{Blocks, Cursor, Layout, PlacedShape, Shape};

/// Sorting more ranges than this would take longer than a GPU takes to copy them.
const MAX_SORTED_RUNS: u64 = 4096;

/// Whether a check of bounded cost finds a byte that both sides of a shape share. The shape must be measured, and fit
/// both buffers.
///
/// The answer is exact for up to `MAX_SORTED_RUNS` contiguous pieces. With more, only a block that both sides list
/// under the same layout is seen, and in matrices nothing is.
pub(crate) fn is_seen(placed: PlacedShape) -> bool {
    match &placed.shape {
        Shape::Matrices(_) => false,
        shape if shape.run_count() <= MAX_SORTED_RUNS => runs_overlap(placed),
        Shape::Blocks(blocks) => share_a_block(blocks, placed.bases),
        _ => false,
    }
}

fn runs_overlap(placed: PlacedShape) -> bool {
    let mut cursor = Cursor::new(vec![placed]);
    let mut ranges: Vec<_> = std::iter::from_fn(|| cursor.next(u64::MAX))
        .flat_map(|run| [0, 1].map(|side| (run.offsets[side], run.length, side)))
        .collect();
    ranges.sort_unstable();
    // How far each side's ranges have reached so far.
    let mut ends = [0; 2];
    ranges.into_iter().any(|(start, length, side)| {
        ends[side] = ends[side].max(start + length);
        start < ends[1 - side]
    })
}

fn share_a_block(Blocks { layouts: [first, second], .. }: &Blocks, bases: [u64; 2]) -> bool {
    let geometry = |it: &Layout, base: u64| (base + it.offset, it.block_stride, it.row_size, it.row_stride);
    if geometry(first, bases[0]) != geometry(second, bases[1]) {
        return false;
    }
    let place = |id: u32| ((id / u64::BITS) as usize, 1 << (id % u64::BITS));
    let mut listed = vec![0u64; place(first.ids.highest()).0 + 1];
    for (word, bit) in first.ids.iter().copied().map(place) {
        listed[word] |= bit;
    }
    second.ids.iter().copied().map(place).any(|(word, bit)| listed.get(word).is_some_and(|it| it & bit != 0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::shape::Run;

    #[test]
    fn a_few_runs_overlap_exactly_if_a_byte_is_on_both_sides() {
        let mut outcomes = [0; 2];
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let run = |_| Run { offsets: [rng.u64(..99), rng.u64(..99)], length: rng.u64(..9) };
            let (runs, bases): (Vec<_>, _) = ((0..4).map(run).collect(), [1000, 1010]);
            let has = |side: usize, byte: u64| {
                runs.iter().any(|run| byte.wrapping_sub(bases[side] + run.offsets[side]) < run.length)
            };
            let expected = (1000..1200).any(|byte| has(0, byte) && has(1, byte));
            assert_eq!(is_seen(PlacedShape { bases, shape: Shape::Runs(runs.into()) }), expected, "{seed}");
            outcomes[usize::from(expected)] += 1;
        }
        assert!(outcomes.iter().all(|&count| count > 50), "{outcomes:?}");
    }
}
