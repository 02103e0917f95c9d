//! The matmul kernel for FP8 weights, which are dequantized a block at a time and multiplied by F32
//! activations.

use super::layout::{Layout, QUADS, RUN, Unit};
use super::matmul::{PREFETCH_BYTES, TOKENS_PER_TASK, Task};
use crate::quant::F8E4M3;
use crate::simd::{Simd, enable};

type Blocks = Layout<F8E4M3>;

/// 2^112. A code that has been shifted into an F32's exponent and fraction, times this, is the code's level.
const REBIAS: f32 = f32::from_bits((127 + 112) << 23);

/// Multiplies the first `tokens` rows of `x` by the panel. A token's sums are in the same order in any batch.
pub(super) fn matmul<S: Simd>(s: S, panel: &[Unit], (x, tokens): (&[f32], usize), task: &Task) {
    let columns = panel.len() / Blocks::UNITS * RUN;
    enable!(s, {
        let mut sums = [s.splat(0.0); TOKENS_PER_TASK];
        for (block, packed) in panel.chunks_exact(Blocks::UNITS).enumerate() {
            let weights = unpack(s, packed);
            for (token, sum) in sums[..tokens].iter_mut().enumerate() {
                let inputs = &x[token * columns + block * RUN..][..RUN];
                // Four independent sums, so that no multiply-add waits for the one before it.
                let mut chains = [s.splat(0.0); 4];
                for column in 0..RUN {
                    chains[column % 4] =
                        s.mul_add(weights[column], s.splat(inputs[column]), chains[column % 4]);
                }
                *sum = s.add(*sum, s.add(s.add(chains[0], chains[1]), s.add(chains[2], chains[3])));
            }
        }
        task.write(s, 0, 0, &sums[..tokens]);
    });
}

/// Dequantizes a block: a vector for each column, with a lane for each row.
#[inline(always)]
fn unpack<S: Simd>(s: S, packed: &[Unit]) -> [S::Float; RUN] {
    let scales = s.mul(Blocks::scales(s, packed), s.splat(REBIAS));
    let mut weights = [s.splat(0.0); RUN];
    for quad in 0..QUADS {
        s.prefetch(packed.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES + 64 * quad));
        let codes = Blocks::codes(s, packed, 0, quad);
        for byte in 0..4 {
            // The sign stays in the top bit, and the other seven end four bits below it.
            let spread = s.shift_right_signed(s.shift_left(codes, 24 - 8 * byte), 4);
            weights[4 * quad + byte] = s.mul(s.reinterpret(s.and(spread, s.splat_int(0x87f0_0000))), scales);
        }
    }
    weights
}
