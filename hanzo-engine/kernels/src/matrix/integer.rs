//! The product of a panel of quantized weights and int8 activations.
//!
//! Within a block all sums are exact integers. Each block then adds to the output in floats, in column
//! order, whichever tile the token falls in.

use std::marker::PhantomData;

use super::activations::Input;
use super::layout::{Layout, QUADS, RUN};
use super::product::{PREFETCH_BYTES, TOKENS_PER_TASK};
use crate::float::{PANEL, store_panel, with_count};
use crate::quant::{MAX_BLOCK, MAX_GROUPS, Quantized};
use crate::simd::{Simd, Words, unroll};

/// Tokens computed at once. Their eight sums and the operands fit in sixteen registers.
const TILE_TOKENS: usize = 4;

/// Some consecutive tokens of a quantized input.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    pub words: &'a [u32],
    pub first: usize,
    /// How many tokens the whole input has.
    pub total: usize,
}

impl Tokens<'_> {
    #[inline(always)]
    fn block<Q: Quantized>(&self, block: usize, count: usize) -> &[u32] {
        &self.words[(block * self.total + self.first) * Input::<Q>::WORDS..][..count * Input::<Q>::WORDS]
    }
}

/// Fills `out` with the panel's outputs for each token.
#[inline(always)]
pub(super) fn multiply<S: Simd, Q: Quantized>(s: S, panel: &[Words], x: Tokens, out: &mut [[f32; PANEL]]) {
    if out.len() > TILE_TOKENS {
        s.enable(
            #[inline(always)]
            || many_tokens::<S, Q>(s, panel, x, out),
        );
    } else {
        with_count!(out.len(), N in [1, 2, 3, 4] => s.enable(
            #[inline(always)]
            || few_tokens::<S, Q, N>(s, panel, x, out),
        ));
    }
}

/// One tile: the weights are used once, so they are unpacked in registers.
#[inline(always)]
fn few_tokens<S: Simd, Q: Quantized, const N: usize>(
    s: S,
    panel: &[Words],
    x: Tokens,
    out: &mut [[f32; PANEL]],
) {
    let mut sums = [[s.splat(0.0); 2]; N];
    for (block, packed) in panel.chunks_exact(Layout::<Q>::VECTORS).enumerate() {
        let weights = Packed::<Q>(packed, PhantomData);
        Tile::<Q, N>::add(s, packed, &weights, x.block::<Q>(block, N), &mut sums);
    }
    for token in 0..N {
        out[token] = store_panel(s, sums[token]);
    }
}

/// Several tiles: each block is unpacked once, into memory that stays in the first-level cache.
#[inline(always)]
fn many_tokens<S: Simd, Q: Quantized>(s: S, panel: &[Words], x: Tokens, out: &mut [[f32; PANEL]]) {
    let mut sums = [[s.splat(0.0); 2]; TOKENS_PER_TASK];
    let sums = &mut sums[..out.len()];
    let mut weights = Unpacked::<S, Q>::new(s);
    for (block, packed) in panel.chunks_exact(Layout::<Q>::VECTORS).enumerate() {
        weights.fill(s, Packed(packed, PhantomData));
        let mut x = x.block::<Q>(block, sums.len());
        let (tiles, rest) = sums.as_chunks_mut::<TILE_TOKENS>();
        for sums in tiles {
            Tile::<Q, TILE_TOKENS>::add(s, packed, &weights, x, sums);
            x = &x[TILE_TOKENS * Input::<Q>::WORDS..];
        }
        if !rest.is_empty() {
            with_count!(rest.len(), N in [1, 2, 3] => {
                Tile::<Q, N>::add(s, packed, &weights, x, &mut rest.as_chunks_mut().0[0]);
            });
        }
    }
    for token in 0..out.len() {
        out[token] = store_panel(s, sums[token]);
    }
}

/// A block's weights as operands, each of which multiplies one word of the input.
trait Operands<S: Simd> {
    /// Called before the operands of each run are asked for.
    fn start_run(&self, s: S, run: usize);
    fn operand(&self, s: S, run: usize, word: usize) -> [S::Int; 2];
    fn group_scale(&self, s: S, group: usize) -> [S::Int; 2];
}

struct Packed<'a, Q>(&'a [Words], PhantomData<Q>);

impl<S: Simd, Q: Quantized> Operands<S> for Packed<'_, Q> {
    /// Prefetches a run's share of a later block. A whole block at once would stall on the miss queue.
    #[inline(always)]
    fn start_run(&self, s: S, run: usize) {
        let lines = Layout::<Q>::VECTORS.div_ceil(2 * Layout::<Q>::RUNS);
        for line in 0..lines {
            s.prefetch(self.0.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES + 64 * (run * lines + line)));
        }
    }

    #[inline(always)]
    fn operand(&self, s: S, run: usize, word: usize) -> [S::Int; 2] {
        let quad = if Q::SCHEME.is_signed() { word / 2 } else { word };
        let codes =
            [Layout::<Q>::codes(s, self.0, run, quad, 0), Layout::<Q>::codes(s, self.0, run, quad, 1)];
        if Q::SCHEME.is_signed() {
            [s.extend_byte(codes[0], word % 2), s.extend_byte(codes[1], word % 2)]
        } else {
            codes
        }
    }

    #[inline(always)]
    fn group_scale(&self, s: S, group: usize) -> [S::Int; 2] {
        [Layout::<Q>::group_scale(s, self.0, group, 0), Layout::<Q>::group_scale(s, self.0, group, 1)]
    }
}

struct Unpacked<S: Simd, Q> {
    operands: [[S::Int; 2]; MAX_BLOCK / 4],
    group_scales: [[S::Int; 2]; MAX_GROUPS],
    format: PhantomData<Q>,
}

impl<S: Simd, Q: Quantized> Unpacked<S, Q> {
    #[inline(always)]
    fn new(s: S) -> Self {
        let zero = [s.splat_int(0); 2];
        Self { operands: [zero; _], group_scales: [zero; _], format: PhantomData }
    }

    #[inline(always)]
    fn fill(&mut self, s: S, packed: Packed<Q>) {
        let words = Input::<Q>::RUN_WORDS;
        for run in 0..Layout::<Q>::RUNS {
            packed.start_run(s, run);
            unroll!(quad < QUADS => {
                for word in quad * words / QUADS..(quad + 1) * words / QUADS {
                    self.operands[run * words + word] = packed.operand(s, run, word);
                }
            });
        }
        for group in 0..2 * Layout::<Q>::GROUP_PAIRS {
            self.group_scales[group] = packed.group_scale(s, group);
        }
    }
}

impl<S: Simd, Q: Quantized> Operands<S> for Unpacked<S, Q> {
    #[inline(always)]
    fn start_run(&self, _: S, _: usize) {}

    #[inline(always)]
    fn operand(&self, _: S, run: usize, word: usize) -> [S::Int; 2] {
        self.operands[run * Input::<Q>::RUN_WORDS + word]
    }

    #[inline(always)]
    fn group_scale(&self, _: S, group: usize) -> [S::Int; 2] {
        self.group_scales[group]
    }
}

/// One block of a panel times `N` tokens.
struct Tile<Q, const N: usize>(PhantomData<Q>);

impl<Q: Quantized, const N: usize> Tile<Q, N> {
    /// How many quads are summed in 16-bit halves before they are widened: a whole group if that cannot
    /// overflow. With a zero code the sum may wrap on the way, but it starts from the correction and
    /// so ends in range.
    const STRETCH: usize = {
        let q = Q::SCHEME;
        let largest_level = if q.zero == 0 { (1 << q.bits()) - 1 } else { q.zero as usize };
        if largest_level * 127 * (q.group / 2) <= i16::MAX as usize { q.group / 4 } else { q.group / 8 }
    };

    #[inline(always)]
    fn add<S: Simd>(
        s: S,
        packed: &[Words],
        weights: &impl Operands<S>,
        x: &[u32],
        sums: &mut [[S::Float; 2]; N],
    ) {
        let (packed, x) = (&packed[..Layout::<Q>::VECTORS], &x[..N * Input::<Q>::WORDS]);
        let dots =
            if Q::SCHEME.is_signed() { Self::signed_dots(s, weights, x) } else { Self::dots(s, weights, x) };
        let scales = Layout::<Q>::scales(s, packed);
        for token in 0..N {
            let input_scale = s.reinterpret(Self::word(s, x, token, Input::<Q>::SCALE_AT));
            for side in 0..2 {
                let scale = s.mul(scales[side], input_scale);
                sums[token][side] = s.mul_add(s.convert(dots[token][side]), scale, sums[token][side]);
            }
        }
        if Q::SCHEME.has_min() {
            Self::add_minimums(s, packed, x, sums);
        }
    }

    #[inline(always)]
    fn word<S: Simd>(s: S, x: &[u32], token: usize, index: usize) -> S::Int {
        s.splat_int(x[token * Input::<Q>::WORDS + index])
    }

    /// For each output, the sum of `group_scale × (code − zero) × input`.
    #[inline(always)]
    fn dots<S: Simd>(s: S, weights: &impl Operands<S>, x: &[u32]) -> [[S::Int; 2]; N] {
        let q = Q::SCHEME;
        let mut dots = [[s.splat_int(0); 2]; N];
        for run in 0..Layout::<Q>::RUNS {
            weights.start_run(s, run);
            let mut halves = [[s.splat_int(0); 2]; N];
            unroll!(quad < QUADS => {
                let group = run * (RUN / q.group) + 4 * quad / q.group;
                let starts = quad.is_multiple_of(Self::STRETCH);
                let codes = weights.operand(s, run, quad);
                for token in 0..N {
                    if starts && q.zero != 0 {
                        halves[token] = [Self::word(s, x, token, Input::<Q>::SUMS_AT + group); 2];
                    }
                    let input = Self::word(s, x, token, run * QUADS + quad);
                    for side in 0..2 {
                        let (sum, product) = (halves[token][side], s.dot_bytes(codes[side], input));
                        halves[token][side] = if starts && q.zero == 0 { product } else { s.add_halves(sum, product) };
                    }
                }
                if (quad + 1).is_multiple_of(Self::STRETCH) {
                    let scale = if q.groups() == 1 { [s.splat_int(0x1_0001); 2] } else { weights.group_scale(s, group) };
                    for token in 0..N {
                        for side in 0..2 {
                            let scaled = s.dot_halves(halves[token][side], scale[side]);
                            let first = q.block == RUN && quad < Self::STRETCH;
                            dots[token][side] = if first { scaled } else { s.add_int(dots[token][side], scaled) };
                        }
                    }
                }
            });
        }
        dots
    }

    /// Eight-bit codes would saturate a byte multiply, so they are multiplied as halves.
    #[inline(always)]
    fn signed_dots<S: Simd>(s: S, weights: &impl Operands<S>, x: &[u32]) -> [[S::Int; 2]; N] {
        let mut dots = [[s.splat_int(0); 2]; N];
        weights.start_run(s, 0);
        unroll!(quad < QUADS => {
            for word in [2 * quad, 2 * quad + 1] {
                let codes = weights.operand(s, 0, word);
                for token in 0..N {
                    let input = Self::word(s, x, token, word);
                    for side in 0..2 {
                        let product = s.dot_halves(codes[side], input);
                        dots[token][side] = if word == 0 { product } else { s.add_int(dots[token][side], product) };
                    }
                }
            }
        });
        dots
    }

    #[inline(always)]
    fn add_minimums<S: Simd>(s: S, packed: &[Words], x: &[u32], sums: &mut [[S::Float; 2]; N]) {
        let min_scales = Layout::<Q>::min_scales(s, packed);
        for side in 0..2 {
            let mut dots = [s.splat_int(0); N];
            for pair in 0..Layout::<Q>::GROUP_PAIRS {
                let mins = Layout::<Q>::group_mins(s, packed, pair, side);
                for token in 0..N {
                    let product = s.dot_halves(mins, Self::word(s, x, token, Input::<Q>::SUMS_AT + pair));
                    dots[token] = if pair == 0 { product } else { s.add_int(dots[token], product) };
                }
            }
            for token in 0..N {
                let amount = if Q::SCHEME.groups() == 1 {
                    s.reinterpret(Self::word(s, x, token, Input::<Q>::SUMS_AT))
                } else {
                    let input_scale = f32::from_bits(x[token * Input::<Q>::WORDS + Input::<Q>::SCALE_AT]);
                    s.mul(s.convert(dots[token]), s.splat(-input_scale))
                };
                sums[token][side] = s.mul_add(amount, min_scales[side], sums[token][side]);
            }
        }
    }
}
