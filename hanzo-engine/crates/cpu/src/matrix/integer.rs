//! The integer matmul: a panel of quantized weights times int8 activations.
//!
//! A weight is `scale × group_scale × (level − zero) − min_scale × group_min`, and an activation is
//! `input_scale × x` with an int8 `x`. So one block adds this to an output:
//!
//! ```text
//!   scale × input_scale × Σ over groups of group_scale × (Σ level × x − zero × Σ x)
//!   − min_scale × input_scale × Σ over groups of group_min × Σ x
//! ```
//!
//! Each `Σ` is an exact integer. The inner step is one `dot_bytes`: a vector with four levels (a *quad*) for
//! each of the panel's sixteen rows, times a word of four activations that is broadcast to every lane. The
//! `Σ x` terms depend only on the token, so [`Input`] has them ready. Only the two outer products are in
//! floats, and blocks are added in column order whichever tile a token falls in.
//!
//! Decode ([`few_tokens`]) unpacks each quad in registers as it streams past. Prefill ([`many_tokens`])
//! unpacks a block once into a small buffer, and runs several tiles of tokens over it. Both end in
//! [`Tile::add`].

use std::marker::PhantomData;

use super::activations::Input;
use super::layout::{Layout, QUADS, RUN, Unit};
use super::matmul::{PREFETCH_BYTES, TOKENS_PER_TASK, Task};
use crate::microkernel::with_count;
use crate::quant::{BlockFormat, Codebook, MAX_BLOCK, MAX_GROUPS};
use crate::simd::{Simd, enable, unroll};

/// The tokens in a tile, whose sums fit in the registers along with the operands.
const TILE: usize = 4;
/// A larger tile, for instruction sets with enough registers.
const WIDE_TILE: usize = 8;

/// A task's view of the quantized activations.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    /// All the activations, as [`Input::quantize`] gives them.
    pub words: &'a [u32],
    /// The task's first token.
    pub first: usize,
    /// The number of tokens in `words`.
    pub total: usize,
}

impl Tokens<'_> {
    /// The words of one block for the task's first `count` tokens.
    #[inline(always)]
    fn block<S: Simd, Q: BlockFormat>(&self, block: usize, count: usize) -> &[u32] {
        let words = Input::<S, Q>::WORDS;
        &self.words[(block * self.total + self.first) * words..][..count * words]
    }
}

/// A panel's blocks, and the codebook of their type.
pub(super) type Panel<'a> = (&'a [Unit], &'a Codebook);

/// Multiplies `count` tokens by the panel.
pub(super) fn matmul<S: Simd, Q: BlockFormat>(s: S, panel: Panel, (x, count): (Tokens, usize), task: &Task) {
    if count > TILE {
        enable!(s, many_tokens::<S, Q>(s, panel, x, count, task));
    } else {
        with_count!(count, N <= TILE => enable!(s, few_tokens::<S, Q, N>(s, panel, x, task)));
    }
}

/// The kernel for a single tile. Each weight is used once, so it is unpacked in registers.
#[inline(always)]
fn few_tokens<S: Simd, Q: BlockFormat, const N: usize>(
    s: S,
    (panel, codebook): Panel,
    x: Tokens,
    task: &Task,
) {
    let mut sums = [s.splat(0.0); N];
    for (block, packed) in panel.chunks_exact(Layout::<Q>::UNITS).enumerate() {
        let weights = PanelBlock {
            packed,
            codebook,
            operands: &Packed::<Q>(packed, codebook, PhantomData),
            prefetches: true,
        };
        Tile::<S, Q, N>::add(s, &weights, x.block::<S, Q>(block, N), &mut sums);
    }
    task.write(s, 0, 0, &sums);
}

/// The kernel for several tiles. Each block is unpacked once, into a buffer that stays in the L1 cache.
#[inline(always)]
fn many_tokens<S: Simd, Q: BlockFormat>(
    s: S,
    (panel, codebook): Panel,
    x: Tokens,
    count: usize,
    task: &Task,
) {
    let mut sums = [s.splat(0.0); TOKENS_PER_TASK];
    let mut operands = Unpacked::<S, Q>::new(s);
    for (block, packed) in panel.chunks_exact(Layout::<Q>::UNITS).enumerate() {
        operands.fill(s, Packed(packed, codebook, PhantomData));
        let mut weights = PanelBlock { packed, codebook, operands: &operands, prefetches: true };
        let mut rest = (x.block::<S, Q>(block, count), &mut sums[..count]);
        if const { S::REGISTERS >= 3 * WIDE_TILE } {
            rest = Tile::<S, Q, WIDE_TILE>::add_all(s, &mut weights, rest);
        }
        let (x, sums) = Tile::<S, Q, TILE>::add_all(s, &mut weights, rest);
        if !sums.is_empty() {
            with_count!(sums.len(), N <= const { TILE - 1 } => {
                Tile::<S, Q, N>::add(s, &weights, x, &mut sums.as_chunks_mut().0[0]);
            });
        }
    }
    task.write(s, 0, 0, &sums[..count]);
}

/// A block's weights, in the form that the dot-product instructions take.
trait Operands<S: Simd> {
    /// The levels that multiply word number `word` of a run's activations, with a lane for each row.
    fn operand(&self, s: S, run: usize, word: usize) -> S::Int;
    /// Each row's integer scale for a group.
    fn group_scale(&self, s: S, group: usize) -> S::Int;
}

/// Operands that are unpacked from the panel on demand.
struct Packed<'a, Q>(&'a [Unit], &'a Codebook, PhantomData<Q>);

impl<S: Simd, Q: BlockFormat> Operands<S> for Packed<'_, Q> {
    #[inline(always)]
    fn operand(&self, s: S, run: usize, word: usize) -> S::Int {
        let mut codes =
            Layout::<Q>::codes(s, self.0, run, if Input::<S, Q>::WIDENED { word / 2 } else { word });
        if const { Q::SCHEME.has_codebook() } {
            codes = s.look_up(bytemuck::cast(self.1.levels), codes);
        }
        if Input::<S, Q>::WIDENED {
            return s.extend_byte(codes, word % 2);
        }
        if Input::<S, Q>::OFFSET { s.xor(codes, s.splat_int(0x8080_8080)) } else { codes }
    }

    #[inline(always)]
    fn group_scale(&self, s: S, group: usize) -> S::Int {
        Layout::<Q>::group_scale(s, self.0, group)
    }
}

/// Operands that were unpacked ahead of time.
struct Unpacked<S: Simd, Q> {
    operands: [S::Int; MAX_BLOCK / 2],
    group_scales: [S::Int; MAX_GROUPS],
    format: PhantomData<Q>,
}

impl<S: Simd, Q: BlockFormat> Unpacked<S, Q> {
    const QUAD_WORDS: usize = Input::<S, Q>::RUN_WORDS / QUADS;
    const RUN_WORDS: usize = Layout::<Q>::RUN_QUADS * Self::QUAD_WORDS;

    #[inline(always)]
    fn new(s: S) -> Self {
        Self { operands: [s.splat_int(0); _], group_scales: [s.splat_int(0); _], format: PhantomData }
    }

    #[inline(always)]
    fn fill(&mut self, s: S, packed: Packed<Q>) {
        let runs = Layout::<Q>::RUNS;
        for run in 0..runs {
            unroll!(quad < Layout::<Q>::RUN_QUADS => {
                for word in quad * Self::QUAD_WORDS..(quad + 1) * Self::QUAD_WORDS {
                    self.operands[run * Self::RUN_WORDS + word] = packed.operand(s, run, word);
                }
            });
        }
        unroll!(quad < Layout::<Q>::LAST_QUADS => {
            self.operands[runs * Self::RUN_WORDS + quad] = packed.operand(s, runs, quad);
        });
        for group in 0..2 * Layout::<Q>::GROUP_PAIRS {
            self.group_scales[group] = packed.group_scale(s, group);
        }
    }
}

impl<S: Simd, Q: BlockFormat> Operands<S> for Unpacked<S, Q> {
    #[inline(always)]
    fn operand(&self, _: S, run: usize, word: usize) -> S::Int {
        self.operands[run * Self::RUN_WORDS + word]
    }

    #[inline(always)]
    fn group_scale(&self, _: S, group: usize) -> S::Int {
        self.group_scales[group]
    }
}

/// One block of a panel, as a tile sees it.
struct PanelBlock<'a, W> {
    packed: &'a [Unit],
    codebook: &'a Codebook,
    operands: &'a W,
    /// Whether this is the first tile to use the block, which prefetches a later one.
    prefetches: bool,
}

/// The activations of some tokens for one block, and those tokens' sums.
type TokenSums<'a, S> = (&'a [u32], &'a mut [<S as Simd>::Float]);

/// One block of a panel times `N` tokens.
struct Tile<S, Q, const N: usize>(PhantomData<(S, Q)>);

impl<S: Simd, Q: BlockFormat, const N: usize> Tile<S, Q, N> {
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

    /// Adds the block to as many whole tiles as there are, and returns the tokens that are left over.
    #[inline(always)]
    fn add_all<'a>(
        s: S,
        weights: &mut PanelBlock<impl Operands<S>>,
        (mut x, sums): TokenSums<'a, S>,
    ) -> TokenSums<'a, S> {
        let (tiles, rest) = sums.as_chunks_mut();
        for sums in tiles {
            Self::add(s, weights, x, sums);
            weights.prefetches = false;
            x = &x[N * Input::<S, Q>::WORDS..];
        }
        (x, rest)
    }

    /// Adds one block's contribution to the sums of `N` tokens.
    #[inline(always)]
    fn add(s: S, weights: &PanelBlock<impl Operands<S>>, x: &[u32], sums: &mut [S::Float; N]) {
        let (packed, x) = (&weights.packed[..Layout::<Q>::UNITS], &x[..N * Input::<S, Q>::WORDS]);
        let dots = if const { Input::<S, Q>::WIDENED } {
            Self::widened_dots(s, weights, x)
        } else if const { Q::SCHEME.is_ternary() } {
            Self::ternary_dots(s, weights, x)
        } else {
            Self::dots(s, weights, x)
        };
        let mut scales = Layout::<Q>::scales(s, packed);
        if const { Q::SCHEME.has_codebook() } {
            scales = s.mul(scales, s.splat(weights.codebook.unit));
        }
        for token in 0..N {
            let scale = s.mul(scales, s.reinterpret(Self::word(s, x, token, Input::<S, Q>::SCALE_AT)));
            sums[token] = s.mul_add(s.convert(dots[token]), scale, sums[token]);
        }
        if Q::SCHEME.has_min() {
            Self::add_minimums(s, packed, x, sums);
        }
    }

    /// Prefetches a run's share of a later block. A whole block at once would stall on the miss queue.
    #[inline(always)]
    fn prefetch<W>(s: S, weights: &PanelBlock<W>, run: usize) {
        let lines = Layout::<Q>::UNITS.div_ceil(2 * Layout::<Q>::RUNS);
        if weights.prefetches {
            for line in run * lines..(run + 1) * lines {
                s.prefetch(weights.packed.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES + 64 * line));
            }
        }
    }

    /// Broadcasts word number `index` of a token's activations.
    #[inline(always)]
    fn word(s: S, x: &[u32], token: usize, index: usize) -> S::Int {
        s.splat_int(x[token * Input::<S, Q>::WORDS + index])
    }

    /// For each token and row, the block's `Σ group_scale × (level − zero) × x`.
    #[inline(always)]
    fn dots(s: S, weights: &PanelBlock<impl Operands<S>>, x: &[u32]) -> [S::Int; N] {
        let q = Q::SCHEME;
        let mut dots = [s.splat_int(0); N];
        for run in 0..Layout::<Q>::RUNS {
            Self::prefetch(s, weights, run);
            let mut partial = [s.splat_int(0); N];
            unroll!(quad < QUADS => {
                let group = run * (RUN / q.group) + 4 * quad / q.group;
                let codes = weights.operands.operand(s, run, quad);
                for token in 0..N {
                    let input = Self::word(s, x, token, run * QUADS + quad);
                    partial[token] = match (quad.is_multiple_of(Self::QUADS_PER_SUM), Input::<S, Q>::ZERO) {
                        (true, 0) => s.dot_bytes(codes, input),
                        // A group that spans several runs takes its zero-point correction only in the first.
                        (true, _) if q.group > RUN && run > 0 => s.dot_bytes(codes, input),
                        (true, _) => s.add_dot_bytes(Self::word(s, x, token, Input::<S, Q>::SUMS_AT + group), codes, input),
                        _ => s.add_dot_bytes(partial[token], codes, input),
                    };
                }
                if (quad + 1).is_multiple_of(Self::QUADS_PER_SUM) {
                    let scale = if q.groups() == 1 { s.splat_int(0x1_0001) } else { weights.operands.group_scale(s, group) };
                    for token in 0..N {
                        let scaled = match (S::HAS_INT8_DOT, q.groups()) {
                            (true, 1) => partial[token],
                            (true, _) => s.mul_int(partial[token], scale),
                            (false, _) => s.dot_halves(partial[token], scale),
                        };
                        let first = q.block == RUN && quad < Self::QUADS_PER_SUM;
                        dots[token] = if first { scaled } else { s.add_int(dots[token], scaled) };
                    }
                }
            });
        }
        dots
    }

    /// [`dots`](Self::dots) for ternary weights, whose levels are so small that a whole block fits in one
    /// sum, even a 16-bit one.
    #[inline(always)]
    fn ternary_dots(s: S, weights: &PanelBlock<impl Operands<S>>, x: &[u32]) -> [S::Int; N] {
        let (runs, quads) = (Layout::<Q>::RUNS, Layout::<Q>::RUN_QUADS);
        // With one or two tokens, each dot product would wait for the one before, so two sums alternate.
        let chains = if S::HAS_INT8_DOT && N <= 2 { 2 } else { 1 };
        let mut sums = [[s.splat_int(0); N]; 2];
        for token in 0..N {
            sums[0][token] = Self::word(s, x, token, Input::<S, Q>::SUMS_AT);
        }
        for run in 0..runs {
            Self::prefetch(s, weights, run);
            unroll!(quad < Layout::<Q>::RUN_QUADS => {
                Self::add_quad(s, &mut sums[quad % chains], weights.operands.operand(s, run, quad), &x[run * quads + quad..]);
            });
        }
        unroll!(quad < Layout::<Q>::LAST_QUADS => {
            Self::add_quad(s, &mut sums[quad % chains], weights.operands.operand(s, runs, quad), &x[runs * quads + quad..]);
        });
        let [mut dots, others] = sums;
        for token in 0..N {
            if !S::HAS_INT8_DOT {
                dots[token] = s.dot_halves(dots[token], s.splat_int(0x1_0001));
            } else if chains == 2 {
                dots[token] = s.add_int(dots[token], others[token]);
            }
        }
        dots
    }

    #[inline(always)]
    fn add_quad(s: S, sums: &mut [S::Int; N], levels: S::Int, x: &[u32]) {
        for token in 0..N {
            sums[token] = s.add_dot_bytes(sums[token], levels, Self::word(s, x, token, 0));
        }
    }

    /// [`dots`](Self::dots) for 8-bit levels on processors with no int8 dot product. See [`Input::WIDENED`].
    #[inline(always)]
    fn widened_dots(s: S, weights: &PanelBlock<impl Operands<S>>, x: &[u32]) -> [S::Int; N] {
        let (q, mut dots) = (Q::SCHEME, [s.splat_int(0); N]);
        for run in 0..Layout::<Q>::RUNS {
            Self::prefetch(s, weights, run);
            let mut partial = [s.splat_int(0); N];
            unroll!(quad < QUADS => {
                for word in [2 * quad, 2 * quad + 1] {
                    let codes = weights.operands.operand(s, run, word);
                    for token in 0..N {
                        let input = Self::word(s, x, token, 2 * run * QUADS + word);
                        partial[token] = match word % (q.group / 2) {
                            0 => s.dot_halves(codes, input),
                            _ => s.add_dot_halves(partial[token], codes, input),
                        };
                    }
                }
                if q.groups() > 1 && (quad + 1).is_multiple_of(q.group / 4) {
                    let scale = weights.operands.group_scale(s, (run * RUN + 4 * quad) / q.group);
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
        dots
    }

    /// Adds the block's term for its minimums: `−min_scale × input_scale × Σ group_min × Σ x`.
    #[inline(always)]
    fn add_minimums(s: S, packed: &[Unit], x: &[u32], sums: &mut [S::Float; N]) {
        let mut dots = [s.splat_int(0); N];
        for pair in 0..Layout::<Q>::GROUP_PAIRS {
            let mins = Layout::<Q>::group_mins(s, packed, pair);
            for token in 0..N {
                let input = Self::word(s, x, token, Input::<S, Q>::MIN_SUMS_AT + pair);
                dots[token] = if pair == 0 {
                    s.dot_halves(mins, input)
                } else {
                    s.add_dot_halves(dots[token], mins, input)
                };
            }
        }
        let min_scales = Layout::<Q>::min_scales(s, packed);
        for token in 0..N {
            let amount = if Q::SCHEME.groups() == 1 {
                s.reinterpret(Self::word(s, x, token, Input::<S, Q>::MIN_SUMS_AT))
            } else {
                let input_scale = f32::from_bits(x[token * Input::<S, Q>::WORDS + Input::<S, Q>::SCALE_AT]);
                s.mul(s.convert(dots[token]), s.splat(-input_scale))
            };
            sums[token] = s.mul_add(amount, min_scales, sums[token]);
        }
    }
}
