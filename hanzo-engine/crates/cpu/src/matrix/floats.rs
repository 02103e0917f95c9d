//! The matmul kernel for F32, F16 and BF16 weights: a loop of tiles around the float microkernel.

use super::matmul::{PREFETCH_BYTES, Task};
use crate::microkernel::{
    Element, MAX_TILE_PANELS, PANEL, Sums, accumulate, tile_panels, tile_rows, with_count,
};
use crate::simd::{Simd, enable};
use crate::thread_pool::ThreadPool;

const PAIRS_PER_TASK: usize = 8 << 10;
/// Up to this many tokens, the kernel waits for memory, and has registers to spare for more careful prefetching.
const MAX_DECODE_TOKENS: usize = 4;

/// Rounds activations to BF16, to nearest with ties to even, and packs two into each word.
pub(super) fn round_to_bf16<S: Simd>(s: S, pool: &ThreadPool, x: &[f32]) -> Vec<u32> {
    let mut words = vec![0; x.len() / 2];
    pool.for_chunks(&mut words, PAIRS_PER_TASK, |index, words| {
        let x = &x[2 * index * PAIRS_PER_TASK..];
        enable!(s, {
            for (half, value) in bytemuck::cast_slice_mut::<_, u16>(words).iter_mut().zip(x) {
                let bits = value.to_bits();
                *half = (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16;
            }
        });
    });
    words
}

/// Multiplies the first `tokens` rows of `x` by the panels of a strip.
pub(super) fn matmul<S: Simd, E: Element>(
    s: S,
    panels: [&[u8]; MAX_TILE_PANELS],
    (x, tokens): (&[f32], usize),
    task: &Task,
) {
    let panels = panels.map(bytemuck::cast_slice::<_, [E; PANEL]>);
    let stride = panels[0].len() * E::INPUTS;
    for first in (0..tokens).step_by(tile_rows::<S>()) {
        let x = (&x[first * stride..], stride);
        with_count!(tile_rows::<S>().min(tokens - first), N <= tile_rows::<S>() => enable!(s, {
            let mut sums = [[s.splat(0.0); N]; MAX_TILE_PANELS];
            // Only the first tile prefetches. Later tiles find the weights in the cache.
            match first {
                0 if const { N <= MAX_DECODE_TOKENS } => accumulate_across_strips(s, &mut sums, panels, x),
                0 => accumulate(s, &mut sums, panels, x, Some(PREFETCH_BYTES)),
                _ => accumulate(s, &mut sums, panels, x, None),
            }
            for panel in 0..tile_panels::<S>() {
                task.write(s, panel, first, &sums[panel]);
            }
        }));
    }
}

/// [`accumulate`] for weights that come from memory. Near its end, each panel prefetches the start of the
/// panel that takes its place in the next strip.
#[inline(always)]
fn accumulate_across_strips<S: Simd, E: Element, const N: usize>(
    s: S,
    sums: &mut Sums<S, N>,
    panels: [&[[E; PANEL]]; MAX_TILE_PANELS],
    (x, stride): (&[f32], usize),
) {
    let len = panels[0].len();
    let near_end = len.saturating_sub(PREFETCH_BYTES / size_of::<[E; PANEL]>());
    let partner_bytes = (tile_panels::<S>() - 1) * size_of_val(panels[0]);
    let heads = [&panels[0][..near_end], &panels[1][..near_end]];
    accumulate(s, sums, heads, (x, stride), Some(PREFETCH_BYTES));
    let tails = [&panels[0][near_end..], &panels[1][near_end..]];
    accumulate(s, sums, tails, (&x[near_end * E::INPUTS..], stride), Some(PREFETCH_BYTES + partner_bytes));
}
