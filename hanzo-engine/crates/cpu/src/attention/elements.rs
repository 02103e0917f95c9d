//! The element types of the KV cache, and conversions to and from them.

use bytemuck::{Pod, Zeroable, cast, cast_slice};
use half::f16;

use crate::microkernel::{Element, PANEL};
use crate::simd::{LANES, Simd};

/// The element type of a KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names are the types'")]
pub enum CacheType {
    F32,
    F16,
    F8E4M3,
    /// Signed bytes, with an F32 scale for each head's key and each head's value.
    Q8,
    /// Hadamard-rotated 4-bit codes. A latent cache cannot have this type.
    Q4,
}

/// Evaluates the body with `$E` as the [`CacheElement`] of a [`CacheType`]. Q4 has none, so it takes the
/// expression after `else`.
macro_rules! with_element {
    ($kind:expr, |$E:ident| $body:expr) => {
        $crate::attention::elements::with_element!($kind, |$E| $body,
            else unreachable!("a model with a latent cache is never loaded with Q4"))
    };
    ($kind:expr, |$E:ident| $body:expr, else $q4:expr) => {
        $crate::attention::elements::with_element!(@each $kind, $E, $body, $q4,
            F32 f32, F16 half::f16, F8E4M3 $crate::attention::elements::F8, Q8 i8)
    };
    (@each $kind:expr, $E:ident, $body:expr, $q4:expr, $($name:ident $type:ty),*) => {
        match $kind {
            $($crate::CacheType::$name => { type $E = $type; $body })*
            $crate::CacheType::Q4 => $q4,
        }
    };
}
pub(super) use with_element;

/// Evaluates the body with `$E` as the [`BlockElement`] of a [`CacheType`].
macro_rules! with_block_element {
    ($kind:expr, |$E:ident| $body:expr) => {
        $crate::attention::elements::with_element!($kind, |$E| $body, else {
            type $E = $crate::attention::q4::Nibbles;
            $body
        })
    };
}
pub(super) use with_block_element;

impl CacheType {
    /// The size of one number, without its share of any scale.
    pub fn bits(self) -> usize {
        let (bytes, numbers) = with_block_element!(self, |E| (size_of::<E>(), E::INPUTS));
        8 * bytes / numbers
    }
}

/// What the rows of a paged KV cache's block are made of, and how attention applies the block's scales.
pub(super) trait BlockElement: Element {
    const HAS_SCALES: bool;
    /// The factor of a weighted sum of loaded values.
    const VALUE_UNIT: f32 = 1.0;

    /// The number of rows that one KV head has in a block.
    fn rows_per_head(head_dim: usize) -> usize;

    /// Turns the dot products of `N` queries with the block's loaded keys into scores. Needs `HAS_SCALES`.
    fn scale_scores<S: Simd, const N: usize>(
        s: S,
        dots: &mut [S::Float; N],
        queries: &[f32],
        block: &[[Self; PANEL]],
    );

    /// The scale of each position's value. Needs `HAS_SCALES`.
    fn value_scales<S: Simd>(s: S, block: &[[Self; PANEL]]) -> S::Float;
}

impl<E: CacheElement> BlockElement for E {
    const HAS_SCALES: bool = E::IS_SCALED;

    #[inline(always)]
    fn rows_per_head(head_dim: usize) -> usize {
        head_dim + head_dim.next_multiple_of(PANEL) + E::SCALE_ROWS
    }

    #[inline(always)]
    fn scale_scores<S: Simd, const N: usize>(
        s: S,
        dots: &mut [S::Float; N],
        _: &[f32],
        block: &[[E; PANEL]],
    ) {
        let scales = s.load(&cast_slice(&block[block.len() - E::SCALE_ROWS..])[0]);
        for dots in dots {
            *dots = s.mul(*dots, scales);
        }
    }

    #[inline(always)]
    fn value_scales<S: Simd>(s: S, block: &[[E; PANEL]]) -> S::Float {
        s.load(&cast_slice(&block[block.len() - E::SCALE_ROWS..])[1])
    }
}

/// An FP8 (E4M3) number. Shifting its exponent and fraction to where F16 has them gives an F16 of 1/256 of
/// its value, subnormals included.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct F8(u8);

/// A type that holds one number of a cache.
pub(super) trait CacheElement: Element {
    /// Whether each key and value is first scaled, so that its largest magnitude is 127.
    const IS_SCALED: bool = false;
    /// The number of vectors that one head's key and value scales take in a block.
    const SCALE_ROWS: usize = if Self::IS_SCALED { 2 * size_of::<f32>() / size_of::<Self>() } else { 0 };

    /// Rounds floats to this type.
    fn narrow<S: Simd>(s: S, values: &[f32; LANES]) -> [Self; LANES];
}

impl CacheElement for f32 {
    #[inline(always)]
    fn narrow<S: Simd>(_: S, values: &[f32; LANES]) -> [Self; LANES] {
        *values
    }
}

impl CacheElement for f16 {
    /// Saturates: an infinity would turn even a masked position into NaN.
    #[inline(always)]
    fn narrow<S: Simd>(s: S, values: &[f32; LANES]) -> [Self; LANES] {
        let limit = f16::MAX.to_f32_const();
        s.store_f16(s.min(s.splat(limit), s.max(s.splat(-limit), s.load(values))))
    }
}

impl Element for F8 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL], _: usize) -> S::Float {
        let mut halves = [0_u16; PANEL];
        for lane in 0..PANEL {
            halves[lane] = (i16::from(elements[lane].0 as i8) << 7) as u16 & 0xbf80;
        }
        s.mul(s.load_f16(&cast(halves)), s.splat(256.0))
    }
}

impl CacheElement for F8 {
    #[inline(always)]
    fn narrow<S: Simd>(s: S, values: &[f32; LANES]) -> [Self; LANES] {
        const LARGEST: u16 = 0x7e;
        let (halves, mut bytes) =
            (f16::narrow(s, &s.store(s.mul(s.load(values), s.splat(1.0 / 256.0)))), [Self(0); LANES]);
        for lane in 0..LANES {
            let bits = halves[lane].to_bits();
            // Drops seven bits of the fraction, rounding to nearest with ties to even.
            let magnitude = ((bits & 0x7fff) + 0x3f + (bits >> 7 & 1)) >> 7;
            bytes[lane] = Self((magnitude.min(LARGEST) | (bits >> 8 & 0x80)) as u8);
        }
        bytes
    }
}

impl Element for i8 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL], _: usize) -> S::Float {
        let mut integers = [0; PANEL];
        for lane in 0..PANEL {
            integers[lane] = i32::from(elements[lane]);
        }
        s.convert(cast(integers))
    }
}

impl CacheElement for i8 {
    const IS_SCALED: bool = true;

    #[inline(always)]
    fn narrow<S: Simd>(s: S, values: &[f32; LANES]) -> [Self; LANES] {
        let integers = s.round(s.load(values));
        cast::<_, [[Self; LANES]; 2]>(s.narrow(integers, integers))[0]
    }
}
