//! The 4-bit KV cache: how a block is stored, written and read.
//!
//! Heads are padded to whole vectors and [rotated](super::rotation). Each key and each value is then 4-bit
//! codes with one scale.
//!
//! Keys lose far more than values do, and neighbouring keys have much in common. So a block also keeps its
//! first key in 8 bits as an *anchor*, and each key is `gain × anchor + scale × levels`: the codes hold only
//! what the anchor does not explain. On SmolLM2 that halves the divergence.
//!
//! A token's codes depend on the earlier tokens of its block and on no later one, so the bits are the same for
//! any chunking, and a rejected draft token leaves no trace.
//!
//! | Rows of 64 bytes | Hold |
//! |---|---|
//! | `width / 8` | The keys' codes, as `[width / 8][position]` words of 8 dimensions |
//! | `width / 8` | The values' codes, as `[width / 16][2][16]` words of 8 positions |
//! | `width / 64`, rounded up | The anchor, as signed bytes |
//! | 1 | Each key's scale and gain, as a pair of BF16 |
//! | 1 | Each value's scale, as F32 |

use bytemuck::{Pod, Zeroable, cast, cast_ref, cast_slice, cast_slice_mut};
use half::bf16;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::elements::BlockElement;
use super::kv_cache::narrowed;
use super::rotation::rotate;
use crate::microkernel::{Bf16Pair, Element, PANEL};
use crate::rowwise::byte_scale;
use crate::simd::{LANES, Simd, Words};

const CODES_PER_WORD: usize = 8;
/// The shift that puts a code in the top four bits of a word.
const TOP: usize = 28;
/// The value of a word whose level is one, and its inverse.
const ONE: f32 = (1 << TOP) as f32;
const UNIT: f32 = 1.0 / ONE;

/// Eight signed 4-bit codes, the first in the lowest bits.
///
/// A code is read by shifting it to the top of the word and converting that to a float, with no mask. Its
/// *level* is thus the code plus a fraction made of the earlier codes, which [`quantize`] allows for.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Nibbles(u32);

type Row = [Nibbles; PANEL];

impl Element for Nibbles {
    const INPUTS: usize = CODES_PER_WORD;

    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &Row, input: usize) -> S::Float {
        s.convert(s.shift_left(cast(*s.reload(elements)), TOP - 4 * input))
    }
}

impl BlockElement for Nibbles {
    const HAS_SCALES: bool = true;
    const VALUE_UNIT: f32 = UNIT;

    #[inline(always)]
    fn rows_per_head(head_dim: usize) -> usize {
        let width = head_dim.next_multiple_of(LANES);
        2 * width / CODES_PER_WORD + width.div_ceil(size_of::<Row>()) + 2
    }

    #[inline(always)]
    fn scale_scores<S: Simd, const N: usize>(s: S, dots: &mut [S::Float; N], queries: &[f32], block: &[Row]) {
        let width = queries.len() / N;
        let vectors = width / LANES;
        let anchor: &[[i8; LANES]] = &cast_slice(&block[2 * width / CODES_PER_WORD..])[..vectors];
        let mut rows = [queries.as_chunks().0; N];
        for row in 0..N {
            rows[row] = &rows[row][row * vectors..][..vectors];
        }
        let mut anchor_dots = [s.splat(0.0); N];
        for at in 0..vectors {
            let anchor = i8::load(s, &anchor[at], 0);
            for row in 0..N {
                anchor_dots[row] = s.mul_add(anchor, s.load(&rows[row][at]), anchor_dots[row]);
            }
        }
        let factors = cast_ref(&block[block.len() - 2]);
        let scales = s.mul(Bf16Pair::load(s, factors, 0), s.splat(UNIT));
        let gains = Bf16Pair::load(s, factors, 1);
        for row in 0..N {
            dots[row] = s.mul_add(dots[row], scales, s.mul(gains, s.splat(s.sum(anchor_dots[row]))));
        }
    }

    #[inline(always)]
    fn value_scales<S: Simd>(s: S, block: &[Row]) -> S::Float {
        s.load(cast_ref(&block[block.len() - 1]))
    }
}

/// Writes keys and values, and holds the buffers for that.
pub(super) struct Writer {
    /// The rotated key or value.
    head: Vec<f32>,
    /// The words that are being filled, with the latest code on top, and a lane for each candidate scale.
    words: Vec<Words>,
}

impl Writer {
    pub fn new(head_dim: usize) -> Self {
        let width = head_dim.next_multiple_of(LANES);
        Self { head: vec![0.0; width], words: vec![[0; LANES]; width] }
    }

    /// Writes one token's key and value for one head, at offset `slot` of a block whose earlier slots are
    /// already written.
    #[inline(always)]
    pub fn write_slot<S: Simd>(&mut self, s: S, block: &mut [Row], slot: usize, key: &[f32], value: &[f32]) {
        let code_rows = self.head.len() / CODES_PER_WORD;
        let (key_rows, rest) = block.split_at_mut(code_rows);
        let (value_rows, rest) = rest.split_at_mut(code_rows);
        let [anchor @ .., key_factors, value_scales] = rest else { unreachable!() };

        self.load_rotated(key);
        let anchor = &mut cast_slice_mut(anchor)[..self.head.len() / LANES];
        if slot == 0 {
            self.write_anchor(s, anchor);
        }
        let gain = self.subtract_anchor(s, anchor);
        let scale = self.write_key_codes(s, key_rows, slot);
        key_factors[slot] = cast([bf16::from_f32(scale).to_bits(), gain.to_bits()]);

        self.load_rotated(value);
        value_scales[slot] = cast(self.write_value_codes(s, value_rows, slot));
    }

    #[inline(always)]
    fn load_rotated(&mut self, head: &[f32]) {
        self.head[..head.len()].copy_from_slice(head);
        self.head[head.len()..].fill(0.0);
        rotate(&mut self.head);
    }

    #[inline(always)]
    fn write_anchor<S: Simd>(&self, s: S, anchor: &mut [[i8; LANES]]) {
        let (_, inverse) = byte_scale(&self.head);
        for (bytes, vector) in anchor.iter_mut().zip(self.head.chunks_exact(LANES)) {
            *bytes = narrowed(s, vector, inverse);
        }
    }

    /// Removes the key's projection on the anchor, and returns that as a multiple of the anchor.
    #[inline(always)]
    fn subtract_anchor<S: Simd>(&mut self, s: S, anchor: &[[i8; LANES]]) -> bf16 {
        let key = self.head.as_chunks_mut().0;
        let mut dot = s.splat(0.0);
        let mut norm = s.splat(0.0);
        for (vector, bytes) in key.iter().zip(anchor) {
            let anchor = i8::load(s, bytes, 0);
            dot = s.mul_add(anchor, s.load(vector), dot);
            norm = s.mul_add(anchor, anchor, norm);
        }
        let gain = bf16::from_f32(s.sum(dot) / s.sum(norm).max(1.0));
        for (vector, bytes) in key.iter_mut().zip(anchor) {
            *vector = s.store(s.mul_add(i8::load(s, bytes, 0), s.splat(-gain.to_f32()), s.load(vector)));
        }
        gain
    }

    /// A key has whole words of its own. Returns its scale.
    #[inline(always)]
    fn write_key_codes<S: Simd>(&mut self, s: S, rows: &mut [Row], slot: usize) -> f32 {
        let words = &mut self.words[..rows.len()];
        words.fill([0; LANES]);
        let (best, scale) = quantize::<S, CODES_PER_WORD>(s, &self.head, words);
        for (row, candidates) in rows.iter_mut().zip(words) {
            row[slot] = Nibbles(candidates[best]);
        }
        scale
    }

    /// A value adds one code to each of the words that it shares with its neighbours. Returns its scale.
    #[inline(always)]
    fn write_value_codes<S: Simd>(&mut self, s: S, rows: &mut [Row], slot: usize) -> f32 {
        let panels = rows.as_chunks_mut::<{ KV_BLOCK_SIZE / CODES_PER_WORD }>().0;
        let row = slot / CODES_PER_WORD;
        let shift = 4 * (slot % CODES_PER_WORD) as u32;
        for (panel, words) in panels.iter().zip(self.words.chunks_exact_mut(PANEL)) {
            for (stored, candidates) in panel[row].iter().zip(words) {
                *candidates = [stored.0.unbounded_shl(u32::BITS - shift); LANES];
            }
        }
        let (best, scale) = quantize::<S, 1>(s, &self.head, &mut self.words);
        for (panel, words) in panels.iter_mut().zip(self.words.chunks_exact(PANEL)) {
            for (stored, candidates) in panel[row].iter_mut().zip(words) {
                stored.0 = (stored.0 & !(0xf << shift)) | (candidates[best] >> TOP << shift);
            }
        }
        scale
    }
}

/// Pushes the codes of `CODES` of the values onto the top of each word. Every lane tries a different scale.
/// Returns the lane with the least squared error, and the scale that fits its levels best.
#[inline(always)]
fn quantize<S: Simd, const CODES: usize>(s: S, values: &[f32], words: &mut [Words]) -> (usize, f32) {
    // The level that each candidate gives the largest magnitude. Past 8 it is clipped, for a finer step.
    let reaches = std::array::from_fn(|lane| 6.75 + 0.2 * lane as f32);
    let (_, to_bytes) = byte_scale(values);
    let inverses = s.mul(s.load(&reaches), s.splat(to_bytes / 127.0));

    let mut dots = s.splat(0.0);
    let mut norms = s.splat(f32::MIN_POSITIVE);
    for (candidates, values) in words.iter_mut().zip(values.as_chunks::<CODES>().0) {
        let mut word = s.load_int(candidates);
        for &value in values {
            let earlier = s.shift_right(word, 4);
            let ideal = s.mul_add(s.convert(earlier), s.splat(-UNIT), s.mul(s.splat(value), inverses));
            let code = s.round(s.min(s.max(ideal, s.splat(-8.0)), s.splat(7.0)));
            word = s.xor(earlier, s.shift_left(code, TOP));
            let level = s.mul(s.convert(word), s.splat(UNIT));
            dots = s.mul_add(level, s.splat(value), dots);
            norms = s.mul_add(level, level, norms);
        }
        *candidates = s.store_int(word);
    }

    // The squared error is the values' own sum of squares, less `dot² / norm`.
    let scales = s.div(dots, norms);
    let explained = s.mul(dots, scales);
    let most = s.largest(explained);
    let best = s.store(explained).iter().position(|&lane| lane == most).unwrap_or(0);
    (best, s.store(scales)[best])
}
