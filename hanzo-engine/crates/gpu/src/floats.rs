//! Vector types, and conversions of F16 and FP8 by their bits, since not every GPU has those types.

use cubecl::prelude::*;

pub(crate) type Words = Vector<u32, Const<4>>;
pub(crate) type Floats = Vector<f32, Const<4>>;

/// Stands for minus infinity, which not every shader language can write.
pub(crate) const LOWEST: f32 = -1e30;

/// A float format narrower than F32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SmallFloat {
    bits: u32,
    mantissa: u32,
    bias: u32,
    /// The largest finite value.
    largest: u32,
}

pub(crate) const F16: SmallFloat = SmallFloat { bits: 16, mantissa: 10, bias: 15, largest: 65_504 };
pub(crate) const E4M3: SmallFloat = SmallFloat { bits: 8, mantissa: 3, bias: 7, largest: 448 };

impl SmallFloat {
    /// The smallest positive subnormal.
    fn smallest(self) -> f32 {
        0.5_f32.powi((self.bias - 1 + self.mantissa) as i32)
    }
}

/// Converts the small float in the low bits of `word` to F32.
#[cube]
pub(crate) fn widen(word: u32, #[comptime] small: SmallFloat) -> f32 {
    let magnitude = word & comptime![(1_u32 << (small.bits - 1)) - 1];
    let normal = (magnitude << comptime![23 - small.mantissa]) + comptime![(127 - small.bias) << 23];
    let subnormal = u32::reinterpret(f32::cast_from(magnitude) * comptime![small.smallest()]);
    let sign = (word << comptime![32 - small.bits]) & 0x8000_0000_u32;
    f32::reinterpret(select(magnitude < comptime![1_u32 << small.mantissa], subnormal, normal) | sign)
}

/// Rounds to the nearest small float, saturating at the largest, and returns its bits.
#[cube]
pub(crate) fn narrow(value: f32, #[comptime] small: SmallFloat) -> u32 {
    let dropped = comptime![23 - small.mantissa];
    let bits = min(u32::reinterpret(value) & 0x7fff_ffff_u32, comptime![(small.largest as f32).to_bits()]);
    let rounded = bits + comptime![(1_u32 << (dropped - 1)) - 1] + ((bits >> dropped) & 1);
    let mut magnitude = (rounded >> dropped) - comptime![(127 - small.bias) << small.mantissa];
    if bits < comptime![(128 - small.bias) << 23] {
        magnitude = u32::cast_from(f32::reinterpret(bits) * comptime![small.smallest().recip()] + 0.5);
    }
    magnitude | ((u32::reinterpret(value) >> 31) << comptime![small.bits - 1])
}

/// The sum of a vector's four values.
#[cube]
pub(crate) fn total(values: Floats) -> f32 {
    (values.extract(0usize) + values.extract(1usize)) + (values.extract(2usize) + values.extract(3usize))
}

/// `tanh` of a clamped argument, since some drivers give NaN for a large one.
#[cube]
pub(crate) fn safe_tanh(x: f32) -> f32 {
    clamp(x, -15.0, 15.0).tanh()
}

/// An integer that orders as `value` does. Any bits have a place in that order, those of a NaN too.
#[cube]
pub(crate) fn sort_key(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(bits >> 31 == 0, bits | 0x8000_0000_u32, bits ^ 0xffff_ffff_u32)
}
