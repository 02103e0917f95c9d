//! The inner loop of the integer matmul: one block of one or two panels, times a few tokens.

use std::marker::PhantomData;

use super::operands::Operands;
use crate::matrix::activations::Input;
use crate::matrix::layout::{Layout, QUADS, RUN};
use crate::quant::BlockFormat;
use crate::simd::{Simd, unroll};

/// The most tokens in a tile. More would not fit in AVX2's registers, and gain nothing with AVX-512's.
pub const TILE_TOKENS: usize = 4;

/// A tile's outputs so far: for each of its panels, a vector for each token.
pub(super) type TileSums<S, const P: usize> = [[<S as Simd>::Float; TILE_TOKENS]; P];

/// `P` panels times `N` tokens, whose sums are held in registers together.
pub(super) struct Tile<S, Q, const P: usize, const N: usize>(PhantomData<(S, Q)>);

/// An integer for each row of each panel, and each token.
type Dots<S, const P: usize, const N: usize> = [[<S as Simd>::Int; N]; P];

impl<S: Simd, Q: BlockFormat, const P: usize, const N: usize> Tile<S, Q, P, N> {
    /// How many quads are summed before the group scale is applied: a whole group or run, unless that could
    /// overflow 16-bit sums. With a zero point the sum may wrap on the way, but it starts from the correction
    /// and so ends in range.
    const QUADS_PER_SUM: usize = {
        let q = Q::SCHEME;
        let largest_level = if q.zero == 0 { (1 << q.bits()) - 1 } else { q.zero as usize };
        let mut quads = if q.group < RUN { q.group / 4 } else { QUADS };
        while !S::HAS_INT8_DOT && largest_level * 127 * 2 * quads > i16::MAX as usize && quads > 1 {
            quads /= 2;
        }
        quads
    };

    /// Adds one block's contribution to the sums. `x` starts with the first token's words for that block.
    #[inline(always)]
    pub fn add(s: S, weights: &[impl Operands<S>; P], x: &[u32], sums: &mut TileSums<S, P>) {
        let x = &x[..(N - 1) * Input::<S, Q>::SLAB_WORDS + Input::<S, Q>::WORDS];
        let dots = if const { Input::<S, Q>::WIDENED } {
            Self::widened_dots(s, weights, x)
        } else if const { Q::SCHEME.is_ternary() } {
            Self::ternary_dots(s, weights, x)
        } else if const { S::MAY_HAVE_INT8_MATMUL } && weights[0].is_zipped(s) {
            Self::zipped_dots(s, weights, x)
        } else {
            Self::dots(s, weights, x)
        };
        let mut scales = [s.splat(0.0); P];
        for panel in 0..P {
            scales[panel] = weights[panel].scale(s);
        }
        for token in 0..N {
            let input_scale = s.reinterpret(Self::word(s, x, token, Input::<S, Q>::SCALE_AT));
            for panel in 0..P {
                let scale = s.mul(scales[panel], input_scale);
                sums[panel][token] = s.mul_add(s.convert(dots[panel][token]), scale, sums[panel][token]);
            }
        }
        if const { Q::SCHEME.has_min() } {
            Self::add_minimums(s, weights, x, sums);
        }
    }

    /// Broadcasts word number `index` of a token's activations.
    #[inline(always)]
    fn word(s: S, x: &[u32], token: usize, index: usize) -> S::Int {
        s.splat_int(x[token * Input::<S, Q>::SLAB_WORDS + index])
    }

    /// Each panel's levels for word number `word` of a run.
    #[inline(always)]
    fn levels(s: S, weights: &[impl Operands<S>; P], run: usize, word: usize) -> [S::Int; P] {
        let mut levels = [s.splat_int(0); P];
        for panel in 0..P {
            levels[panel] = weights[panel].levels(s, run, word);
        }
        levels
    }

    /// For each token and row, the block's `Σ group_scale × (level − zero) × x`.
    #[inline(always)]
    fn dots(s: S, weights: &[impl Operands<S>; P], x: &[u32]) -> Dots<S, P, N> {
        let q = Q::SCHEME;
        let mut dots = [[s.splat_int(0); N]; P];
        for run in 0..Layout::<Q>::RUNS {
            for panel in 0..P {
                weights[panel].prefetch(s, run);
            }
            let mut partial = [[s.splat_int(0); N]; P];
            unroll!(quad < QUADS => {
                let group = run * (RUN / q.group) + 4 * quad / q.group;
                let levels = Self::levels(s, weights, run, quad);
                for token in 0..N {
                    let input = Self::word(s, x, token, run * QUADS + quad);
                    for panel in 0..P {
                        let sum = &mut partial[panel][token];
                        *sum = match (quad.is_multiple_of(Self::QUADS_PER_SUM), Input::<S, Q>::ZERO) {
                            (true, 0) => s.dot_bytes(levels[panel], input),
                            // A group that spans several runs takes its zero-point correction only in the first.
                            (true, _) if q.group > RUN && run > 0 => s.dot_bytes(levels[panel], input),
                            (true, _) => {
                                let correction = Self::word(s, x, token, Input::<S, Q>::SUMS_AT + group);
                                s.add_dot_bytes(correction, levels[panel], input)
                            }
                            _ => s.add_dot_bytes(*sum, levels[panel], input),
                        };
                    }
                }
                if (quad + 1).is_multiple_of(Self::QUADS_PER_SUM) {
                    let is_first = q.block == RUN && quad < Self::QUADS_PER_SUM;
                    for panel in 0..P {
                        Self::add_group(s, &weights[panel], group, is_first, &partial[panel], &mut dots[panel]);
                    }
                }
            });
        }
        dots
    }

    /// [`dots`](Self::dots) by the int8 matrix multiplication, which takes two quads and two tokens at a time.
    #[inline(always)]
    fn zipped_dots(s: S, weights: &[impl Operands<S>; P], x: &[u32]) -> Dots<S, P, N> {
        assert!(s.has_int8_matmul());
        let q = Q::SCHEME;
        let mut dots = [[s.splat_int(0); N]; P];
        for (weights, dots) in weights.iter().zip(&mut dots) {
            for run in 0..Layout::<Q>::RUNS {
                weights.prefetch(s, run);
                for first_quad in (0..QUADS).step_by(Self::QUADS_PER_SUM) {
                    let mut sums = [[s.splat_int(0); 2]; TILE_TOKENS / 2];
                    for quad in (first_quad..first_quad + Self::QUADS_PER_SUM).step_by(2) {
                        let zipped = [weights.levels(s, run, quad), weights.levels(s, run, quad + 1)];
                        for pair in 0..N.div_ceil(2) {
                            // A last token that has no partner is computed twice.
                            let first = 2 * pair * Input::<S, Q>::SLAB_WORDS + run * QUADS + quad;
                            let second = first + usize::from(2 * pair + 1 < N) * Input::<S, Q>::SLAB_WORDS;
                            let tokens = [[x[first], x[first + 1]], [x[second], x[second + 1]]];
                            // SAFETY: `add_matmul_bytes` needs `s.has_int8_matmul()`, which is asserted above.
                            sums[pair] = unsafe { s.add_matmul_bytes(sums[pair], zipped, tokens) };
                        }
                    }

                    let group = (run * RUN + 4 * first_quad) / q.group;
                    let mut partial = [s.splat_int(0); N];
                    for token in 0..N {
                        partial[token] = s.unzip_sums(sums[token / 2])[token % 2];
                        if Input::<S, Q>::ZERO != 0 && (q.group <= RUN || run == 0) {
                            let correction = Self::word(s, x, token, Input::<S, Q>::SUMS_AT + group);
                            partial[token] = s.add_int(partial[token], correction);
                        }
                    }
                    Self::add_group(s, weights, group, q.block == RUN, &partial, dots);
                }
            }
        }
        dots
    }

    /// Multiplies one panel's sums over a group by the group's scale, and adds them to its `dots`.
    #[inline(always)]
    fn add_group(
        s: S,
        weights: &impl Operands<S>,
        group: usize,
        is_first: bool,
        partial: &[S::Int; N],
        dots: &mut [S::Int; N],
    ) {
        let groups = Q::SCHEME.groups();
        let scale = if groups == 1 { s.splat_int(0x1_0001) } else { weights.group_scale(s, group) };
        for token in 0..N {
            let scaled = match (S::HAS_INT8_DOT, groups) {
                (true, 1) => partial[token],
                (true, _) => s.mul_int(partial[token], scale),
                (false, _) => s.dot_halves(partial[token], scale),
            };
            dots[token] = if is_first { scaled } else { s.add_int(dots[token], scaled) };
        }
    }

    /// [`dots`](Self::dots) for ternary weights, whose levels are so small that a whole block fits in one
    /// sum, even a 16-bit one.
    #[inline(always)]
    fn ternary_dots(s: S, weights: &[impl Operands<S>; P], x: &[u32]) -> Dots<S, P, N> {
        let (runs, quads) = (Layout::<Q>::RUNS, Layout::<Q>::RUN_QUADS);
        // With one or two sums, each dot product would wait for the one before, so each is split in two.
        let chains = if S::HAS_INT8_DOT && P * N <= 2 { 2 } else { 1 };
        let mut sums = [[[s.splat_int(0); N]; P]; 2];
        for panel in 0..P {
            for token in 0..N {
                sums[0][panel][token] = Self::word(s, x, token, Input::<S, Q>::SUMS_AT);
            }
        }
        for run in 0..runs {
            for panel in 0..P {
                weights[panel].prefetch(s, run);
            }
            unroll!(quad < Layout::<Q>::RUN_QUADS => {
                let levels = Self::levels(s, weights, run, quad);
                Self::add_quad(s, &mut sums[quad % chains], levels, &x[run * quads + quad..]);
            });
        }
        unroll!(quad < Layout::<Q>::LAST_QUADS => {
            let levels = Self::levels(s, weights, runs, quad);
            Self::add_quad(s, &mut sums[quad % chains], levels, &x[runs * quads + quad..]);
        });
        let [mut dots, others] = sums;
        for panel in 0..P {
            for token in 0..N {
                let dot = &mut dots[panel][token];
                if !S::HAS_INT8_DOT {
                    *dot = s.dot_halves(*dot, s.splat_int(0x1_0001));
                } else if chains == 2 {
                    *dot = s.add_int(*dot, others[panel][token]);
                }
            }
        }
        dots
    }

    #[inline(always)]
    fn add_quad(s: S, sums: &mut Dots<S, P, N>, levels: [S::Int; P], x: &[u32]) {
        for token in 0..N {
            let input = Self::word(s, x, token, 0);
            for panel in 0..P {
                sums[panel][token] = s.add_dot_bytes(sums[panel][token], levels[panel], input);
            }
        }
    }

    /// [`dots`](Self::dots) for 8-bit levels on processors with no int8 dot product. See [`Input::WIDENED`].
    #[inline(always)]
    fn widened_dots(s: S, weights: &[impl Operands<S>; P], x: &[u32]) -> Dots<S, P, N> {
        let q = Q::SCHEME;
        let mut dots = [[s.splat_int(0); N]; P];
        for (weights, dots) in weights.iter().zip(&mut dots) {
            for run in 0..Layout::<Q>::RUNS {
                weights.prefetch(s, run);
                let mut partial = [s.splat_int(0); N];
                unroll!(quad < QUADS => {
                    for word in [2 * quad, 2 * quad + 1] {
                        let levels = weights.levels(s, run, word);
                        for token in 0..N {
                            let input = Self::word(s, x, token, 2 * run * QUADS + word);
                            partial[token] = match word % (q.group / 2) {
                                0 => s.dot_halves(levels, input),
                                _ => s.add_dot_halves(partial[token], levels, input),
                            };
                        }
                    }
                    if q.groups() > 1 && (quad + 1).is_multiple_of(q.group / 4) {
                        let scale = weights.group_scale(s, (run * RUN + 4 * quad) / q.group);
                        for token in 0..N {
                            dots[token] = s.add_int(dots[token], s.mul_int(partial[token], scale));
                        }
                    }
                });
                if q.groups() == 1 {
                    for token in 0..N {
                        dots[token] =
                            if run == 0 { partial[token] } else { s.add_int(dots[token], partial[token]) };
                    }
                }
            }
        }
        dots
    }

    /// Adds the block's term for its minimums: `−min_scale × input_scale × Σ group_min × Σ x`.
    #[inline(always)]
    fn add_minimums(s: S, weights: &[impl Operands<S>; P], x: &[u32], sums: &mut TileSums<S, P>) {
        for panel in 0..P {
            let mut dots = [s.splat_int(0); N];
            for pair in 0..Layout::<Q>::GROUP_PAIRS {
                let mins = weights[panel].group_mins(s, pair);
                for token in 0..N {
                    let input = Self::word(s, x, token, Input::<S, Q>::MIN_SUMS_AT + pair);
                    dots[token] = if pair == 0 {
                        s.dot_halves(mins, input)
                    } else {
                        s.add_dot_halves(dots[token], mins, input)
                    };
                }
            }
            let min_scale = weights[panel].min_scale(s);
            for token in 0..N {
                let amount = if Q::SCHEME.groups() == 1 {
                    s.reinterpret(Self::word(s, x, token, Input::<S, Q>::MIN_SUMS_AT))
                } else {
                    let input_scale = s.reinterpret(Self::word(s, x, token, Input::<S, Q>::SCALE_AT));
                    s.mul(s.convert(dots[token]), input_scale)
                };
                sums[panel][token] = s.mul_add(amount, min_scale, sums[panel][token]);
            }
        }
    }
}
