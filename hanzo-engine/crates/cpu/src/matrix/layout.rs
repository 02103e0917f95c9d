//! The layout of a quantized panel: how one block from each of sixteen rows is interleaved.
//!
//! No bit of the stored block is lost, so a row can be unpacked to the bytes that it came from. UQFF files
//! hold panels as they are, so changing this layout needs a new version of that format.
//!
//! A packed block is a sequence of *units* of 32 bytes, which is 16 bits for each row:
//!
//! | Units | Contents |
//! |---|---|
//! | 1 | The rows' scales, as F16 |
//! | 0 or 1 | The scales of their minimums |
//! | 1 for each 2 groups | Group scales: for each row, a byte for each of the two groups |
//! | the same, or 0 | Group minimums, unless they fit in the scales' high nibbles |
//! | 2 × bits for each run | Codes |
//!
//! A *run* is 32 columns, and a *quad* is 4. Two units of codes make a vector, in which each lane belongs to
//! one row and its four bytes hold bits of one or more quads. With 4-bit codes, for example, a run is four
//! vectors: vector `v` has quad `v` in its low nibbles and quad `v + 4` in its high ones. So a shift and a
//! mask give an operand of the int8 dot product, with no shuffle. Codes of 3, 5 or 6 bits have more vectors
//! for their high bits.
//!
//! The ternary formats that pack five base-3 digits into a byte differ. A run is the five quads that one
//! vector holds, with 128 taken off each byte. The block's last quads are left over, and each two of them
//! have a unit of 2-bit codes.

use std::marker::PhantomData;

use bytemuck::{cast, cast_ref};
use half::f16;

use super::transpose::BlockLanes;
use crate::microkernel::PANEL;
use crate::quant::{BlockFormat, Codes, FP4_LEVELS, GroupScales, QuantBlock, digit_of, extract_bits};
use crate::simd::{Simd, Words};

pub(super) const RUN: usize = 32;
pub(super) const QUADS: usize = RUN / 4;

/// Sixteen bits for each row of a panel.
pub(super) type Unit = [u32; PANEL / 2];

/// The positions of a packed block's fields for format `Q`, and the functions that read and write them.
pub(super) struct Layout<Q>(PhantomData<Q>);

impl<Q: BlockFormat> Layout<Q> {
    const DIGITS: bool = matches!(Q::SCHEME.codes, Codes::Digits(_));
    const FP4: bool = matches!(Q::SCHEME.codes, Codes::Fp4);
    pub const RUN_QUADS: usize = if Self::DIGITS { 5 } else { QUADS };
    pub const RUNS: usize = Q::SCHEME.block / 4 / Self::RUN_QUADS;
    /// The quads that are left over after the whole runs, in base 3. They are numbered as one more run.
    pub const LAST_QUADS: usize = Q::SCHEME.block / 4 % Self::RUN_QUADS;
    pub const GROUP_PAIRS: usize = Q::SCHEME.groups() / 2;
    /// The number of vectors in a run, which outside base 3 is the number of bits in a code.
    const BITS: usize = if Self::DIGITS { 1 } else { Q::SCHEME.bits() };
    const LOW_BITS: usize = Q::SCHEME.planes[0].bits;
    const HIGH_BITS: usize = Q::SCHEME.bits() - Self::LOW_BITS;
    const NIBBLES: bool = matches!(Q::SCHEME.group_scales, GroupScales::Nibbles { .. });
    const SEPARATE_MINS: bool = Q::SCHEME.has_min() && !Self::NIBBLES;

    const GROUP_SCALES_AT: usize = 1 + Q::SCHEME.has_min() as usize;
    const GROUP_MINS_AT: usize = Self::GROUP_SCALES_AT + Self::GROUP_PAIRS;
    const CODES_AT: usize = Self::GROUP_MINS_AT + Self::GROUP_PAIRS * Self::SEPARATE_MINS as usize;
    const LAST_AT: usize = Self::CODES_AT + Self::RUNS * Self::BITS * 2;
    /// The length of a packed block.
    pub const UNITS: usize = Self::LAST_AT + Self::LAST_QUADS / 2;

    #[inline(always)]
    fn code_vector(packed: &[Unit], run: usize, word: usize) -> &Words {
        cast_ref(&packed[Self::CODES_AT..].as_chunks::<2>().0[run * Self::BITS + word])
    }

    /// Stores a block of each row.
    #[inline(always)]
    pub fn put<S: Simd>(s: S, block: &BlockLanes<S>, packed: &mut [Unit]) {
        let packed = &mut packed[..Self::UNITS];
        packed[0] = s.low_halves(block.scale);
        if Q::SCHEME.has_min() {
            packed[1] = s.low_halves(block.min_scale);
        }
        for pair in 0..Self::GROUP_PAIRS {
            let shift = pair % 2 * 16;
            packed[Self::GROUP_SCALES_AT + pair] =
                s.low_halves(s.shift_right(block.group_scales[pair / 2], shift));
            if Self::SEPARATE_MINS {
                packed[Self::GROUP_MINS_AT + pair] =
                    s.low_halves(s.shift_right(block.group_mins[pair / 2], shift));
            }
        }
        if const { Self::DIGITS } {
            return Self::put_digits(s, &block.quads, packed);
        }
        let vectors = packed[Self::CODES_AT..].as_chunks_mut::<2>().0;
        for run in 0..Self::RUNS {
            let quads = &block.quads[run * QUADS..][..QUADS];
            let (low, high) = vectors[run * Self::BITS..][..Self::BITS].split_at_mut(Self::LOW_BITS);
            put_bits(s, quads, 0, low);
            if const { Self::HIGH_BITS > 0 } {
                put_bits(s, quads, Self::LOW_BITS, high);
            }
        }
    }

    /// Stores each row's codes in base 3.
    #[inline(always)]
    fn put_digits<S: Simd>(s: S, quads: &[S::Int], packed: &mut [Unit]) {
        // In 16-bit fixed point: 256 / 243, and an addend that rounds each of its multiples up.
        const FRACTION: u32 = 69_042;
        const ROUND_UP: u32 = 65_400;
        let (vectors, last_units) = packed[Self::CODES_AT..].split_at_mut(2 * Self::RUNS);
        for (run, vector) in vectors.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let mut numbers = s.splat_int(0);
            for place in 0..Self::RUN_QUADS {
                numbers = s.add_int(s.triple_bytes(numbers), quads[run * Self::RUN_QUADS + place]);
            }
            let mut fractions = s.splat_int(0x8080_8080);
            for byte in 0..4 {
                let number = s.and(s.shift_right(numbers, 8 * byte), s.splat_int(0xff));
                let scaled = s.add_int(s.mul_int(number, s.splat_int(FRACTION)), s.splat_int(ROUND_UP));
                fractions = s.xor(fractions, s.shift_left(s.shift_right(scaled, 16), 8 * byte));
            }
            *vector = cast(fractions);
        }
        for (index, unit) in last_units.iter_mut().enumerate() {
            let first = Self::RUNS * Self::RUN_QUADS + 2 * index;
            let both = s.xor(quads[first], s.shift_left(quads[first + 1], 4));
            let even_bytes = s.and(s.xor(both, s.shift_right(both, 6)), s.splat_int(0x00ff_00ff));
            *unit = s.low_halves(s.xor(even_bytes, s.shift_right(even_bytes, 8)));
        }
    }

    fn get_digit(packed: &[Unit], row: usize, column: usize) -> u8 {
        match column.checked_sub(20 * Self::RUNS) {
            None => digit_of(
                Self::code_vector(packed, column / 20, 0)[row].to_le_bytes()[column % 4] ^ 0x80,
                column % 20 / 4,
            ),
            Some(at) => {
                let byte = cast_ref::<_, [[u8; 2]; PANEL]>(&packed[Self::LAST_AT + at / 8])[row][at / 2 % 2];
                byte >> ((at & 4) + at % 2 * 2) & 3
            }
        }
    }

    /// Reads back one row's block.
    pub fn get(packed: &[Unit], row: usize) -> QuantBlock {
        let mut block = QuantBlock::new();
        block.scale = cast_ref::<_, [f16; PANEL]>(&packed[0])[row];
        block.exponent = block.scale.to_bits() as u8;
        if Self::DIGITS {
            for column in 0..Q::SCHEME.block {
                block.codes[column] = Self::get_digit(packed, row, column);
            }
            return block;
        }
        if Q::SCHEME.has_min() {
            block.min_scale = cast_ref::<_, [f16; PANEL]>(&packed[1])[row];
        }
        for group in 0..2 * Self::GROUP_PAIRS {
            let byte = |at: usize| cast_ref::<_, [[i8; 2]; PANEL]>(&packed[at + group / 2])[row][group % 2];
            let scale = byte(Self::GROUP_SCALES_AT);
            (block.group_scales[group], block.group_mins[group]) = match (Self::NIBBLES, Self::SEPARATE_MINS)
            {
                (true, _) => (scale & 15, scale >> 4 & 15),
                (_, true) => (scale, byte(Self::GROUP_MINS_AT)),
                _ => (scale, 0),
            };
        }
        for (run, codes) in block.codes.chunks_exact_mut(RUN).take(Self::RUNS).enumerate() {
            let mut words = [0u32; QUADS];
            for word in 0..Self::BITS {
                words[word] = Self::code_vector(packed, run, word)[row];
            }
            let (low, high) = cast_ref::<_, [u8; RUN]>(&words).split_at(4 * Self::LOW_BITS);
            extract_bits(low, Self::LOW_BITS, 4 * Self::LOW_BITS, codes, 0);
            if Self::HIGH_BITS > 0 {
                extract_bits(high, Self::HIGH_BITS, 4 * Self::HIGH_BITS, codes, Self::LOW_BITS);
            }
        }
        block
    }

    /// The block's scale for each row.
    #[inline(always)]
    pub fn scales<S: Simd>(s: S, packed: &[Unit]) -> S::Float {
        if Self::FP4 {
            let power = s.and(s.shift_left(s.widen(cast_ref(&packed[0])), 23), s.splat_int(0x7f80_0000));
            return s.mul(s.reinterpret(power), s.splat(0.5));
        }
        s.load_f16(cast_ref(&packed[0]))
    }

    #[inline(always)]
    pub fn min_scales<S: Simd>(s: S, packed: &[Unit]) -> S::Float {
        s.load_f16(cast_ref(&packed[1]))
    }

    /// A group's scale, at the width of the sums that `dot_bytes` makes.
    #[inline(always)]
    pub fn group_scale<S: Simd>(s: S, packed: &[Unit], group: usize) -> S::Int {
        let pair = s.widen(cast_ref(&packed[Self::GROUP_SCALES_AT + group / 2]));
        let (scale, nibbles) = match S::HAS_INT8_DOT || Q::SCHEME.is_signed() {
            true => (s.shift_right_signed(s.shift_left(pair, 16 - group % 2 * 16), 16), 0xf),
            false => (s.repeat_half(pair, group % 2), 0x000f_000f),
        };
        if Self::NIBBLES { s.and(scale, s.splat_int(nibbles)) } else { scale }
    }

    /// The minimums of two groups, in the halves of each row's lane.
    #[inline(always)]
    pub fn group_mins<S: Simd>(s: S, packed: &[Unit], pair: usize) -> S::Int {
        if Self::NIBBLES {
            let both = s.widen(cast_ref(&packed[Self::GROUP_SCALES_AT + pair]));
            s.and(s.shift_right(both, 4), s.splat_int(0x000f_000f))
        } else {
            s.widen(cast_ref(&packed[Self::GROUP_MINS_AT + pair]))
        }
    }

    /// One quad of each row, a byte for each weight: its level, or for a codebook type its index.
    #[inline(always)]
    pub fn codes<S: Simd>(s: S, packed: &[Unit], run: usize, quad: usize) -> S::Int {
        if Self::DIGITS {
            return Self::digits(s, packed, run, quad);
        }
        let word = s.load_int(Self::code_vector(packed, run, quad % Self::LOW_BITS));
        if Self::BITS == 8 {
            return word;
        }
        let lowest_bit = usize::from(matches!(Q::SCHEME.codes, Codes::Signs));
        let low = move_field(s, word, Self::LOW_BITS, quad / Self::LOW_BITS, lowest_bit);
        if Self::HIGH_BITS == 0 {
            return if Self::FP4 { s.look_up(FP4_LEVELS, low) } else { low };
        }
        let word = s.load_int(Self::code_vector(packed, run, Self::LOW_BITS + quad % Self::HIGH_BITS));
        s.xor(low, move_field(s, word, Self::HIGH_BITS, quad / Self::HIGH_BITS, Self::LOW_BITS))
    }

    /// [`codes`](Self::codes) in base 3. A byte is a fraction, so tripling it brings the next digit to the
    /// front. The compiler shares each tripling among a run's quads.
    #[inline(always)]
    fn digits<S: Simd>(s: S, packed: &[Unit], run: usize, quad: usize) -> S::Int {
        if run == Self::RUNS {
            let halves = s.shift_right(s.widen(cast_ref(&packed[Self::LAST_AT + quad / 2])), quad % 2 * 4);
            return s.xor(
                s.and(halves, s.splat_int(0x0003_0003)),
                s.and(s.shift_left(halves, 6), s.splat_int(0x0300_0300)),
            );
        }
        let mut fractions = s.load_int(Self::code_vector(packed, run, 0));
        for _ in 0..quad {
            fractions = s.triple_bytes(fractions);
        }
        s.thirds(fractions)
    }
}

/// Stores as many bits of a run's codes as there are `vectors`, from bit `shift` up.
#[inline(always)]
fn put_bits<S: Simd>(s: S, quads: &[S::Int], shift: usize, vectors: &mut [[Unit; 2]]) {
    let bits = vectors.len();
    for index in 0..bits {
        let mut vector = s.splat_int(0);
        for field in 0..QUADS / bits {
            vector = s.xor(vector, move_bits(s, quads[field * bits + index], bits, shift, field * bits));
        }
        vectors[index] = cast(vector);
    }
}

/// Keeps only field number `field`, of `bits` bits, from each byte, and moves it to bit `to`.
#[inline(always)]
pub(super) fn move_field<S: Simd>(s: S, bytes: S::Int, bits: usize, field: usize, to: usize) -> S::Int {
    move_bits(s, bytes, bits, field * bits, to)
}

/// Keeps only the `bits` bits from bit `from` up of each byte, and moves them to bit `to`.
#[inline(always)]
fn move_bits<S: Simd>(s: S, bytes: S::Int, bits: usize, from: usize, to: usize) -> S::Int {
    let moved = if from >= to { s.shift_right(bytes, from - to) } else { s.shift_left(bytes, to - from) };
    s.and(moved, s.splat_int((((1 << bits) - 1) << to) * 0x0101_0101))
}
