//! The quantizer for formats with evenly spaced levels, such as Q4_0 and the K-quants.
//!
//! Each group tries a range of step sizes, rounds its weights to each, and refits the step by weighted least
//! squares. The groups' steps and offsets are then quantized in turn, to integer multiples of the block's two
//! scales, and the weights are rounded once more to what was stored.

use half::f16;

use super::{BlockFormat, GroupScales, MAX_GROUPS, QuantBlock};
use crate::simd::{LANES, Simd};

/// The map from levels to weights in one group: `step × level + offset`. Levels here have the format's zero
/// point already subtracted.
#[derive(Clone, Copy, Default)]
struct Line {
    step: f32,
    offset: f32,
}

/// Importance-weighted sums over a group, of `l`, `l²` and `l × x`, where `x` is a value and `l` its level.
#[derive(Clone, Copy)]
struct Moments {
    l: f32,
    ll: f32,
    lx: f32,
}

/// One group's values, with the sums that do not depend on the line.
struct Group<'a> {
    values: &'a [[f32; LANES]],
    /// How much each value's error counts. Large weights matter more to a model.
    importance: [[f32; LANES]; 4],
    total_importance: f32,
    weighted_sum: f32,
    /// The lowest level and the highest.
    levels: (f32, f32),
}

/// Chooses the scales and codes of `block` for these values.
#[inline(always)]
pub(super) fn fit<S: Simd, Q: BlockFormat>(
    s: S,
    values: &[f32],
    importance: Option<&[f32]>,
    block: &mut QuantBlock,
) {
    let q = Q::SCHEME;
    let mut lines = [Line::default(); MAX_GROUPS];
    for index in 0..q.groups() {
        lines[index] = Group::new::<S, Q>(s, values, importance, index).best_line::<S, Q>(s);
    }

    let lines = &lines[..q.groups()];
    let (scale_range, max_min) = match q.group_scales {
        GroupScales::None => ((1, 1), -1),
        GroupScales::Nibbles { .. } => ((0, 15), 15),
        GroupScales::SixBitWithMins { .. } => ((0, 63), 63),
        GroupScales::SixBit { .. } | GroupScales::SixBitPairs { .. } => ((-32, 31), 0),
        GroupScales::Bytes { .. } => ((-128, 127), 0),
    };
    let widest = if scale_range.0 < 0 { scale_range.0 } else { scale_range.1 };
    block.scale = f16::from_f32(extreme(lines.iter().map(|line| line.step)) / widest as f32);
    if q.has_min() {
        block.min_scale = f16::from_f32(-extreme(lines.iter().map(|line| line.offset)) / max_min as f32);
    }

    let min_range = (max_min.min(0), max_min);
    let (scale, min_scale) = (block.scale.to_f32(), block.min_scale.to_f32());
    for index in 0..q.groups() {
        let group = Group::new::<S, Q>(s, values, importance, index);
        // The best error so far, with its line, group scale and group minimum.
        let mut best = (f32::INFINITY, Line::default(), scale_range.1, min_range.1);
        for group_scale in neighbours(lines[index].step * reciprocal(scale), scale_range) {
            for group_min in neighbours(-lines[index].offset * reciprocal(min_scale), min_range) {
                let line = Line { step: scale * group_scale as f32, offset: -min_scale * group_min as f32 };
                let error = group.error(line, group.moments(s, line));
                if error < best.0 {
                    best = (error, line, group_scale, group_min);
                }
            }
        }
        (block.group_scales[index], block.group_mins[index]) = (best.2 as i8, best.3 as i8);
        let codes = block.codes[index * q.group..][..q.group].as_chunks_mut().0;
        for (codes, values) in codes.iter_mut().zip(group.values) {
            let levels = s.store_int(group.round(s, s.load(values), best.1));
            *codes = levels.map(|level| (level as u8).wrapping_add(q.zero));
        }
    }
}

impl<'a> Group<'a> {
    #[inline(always)]
    fn new<S: Simd, Q: BlockFormat>(s: S, block: &'a [f32], imatrix: Option<&[f32]>, index: usize) -> Self {
        let q = Q::SCHEME;
        let lowest = -f32::from(q.zero);
        let levels =
            if q.is_signed() { (-127.0, 127.0) } else { (lowest, lowest + ((1 << q.bits()) - 1) as f32) };
        let values = block[index * q.group..][..q.group].as_chunks().0;
        let mut squares = s.splat(0.0);
        for x in values {
            squares = s.mul_add(s.load(x), s.load(x), squares);
        }
        let typical = s.splat((s.sum(squares) / q.group as f32).sqrt());
        let (mut importance, mut total, mut weighted) = ([[0.0; LANES]; 4], s.splat(0.0), s.splat(0.0));
        for part in 0..q.group / LANES {
            let x = s.load(&values[part]);
            let mut weight = s.add(typical, s.max(x, s.sub(s.splat(0.0), x)));
            if let Some(imatrix) = imatrix {
                weight = s.mul(weight, s.load(&imatrix[index * q.group..].as_chunks().0[part]));
            }
            importance[part] = s.store(weight);
            (total, weighted) = (s.add(total, weight), s.mul_add(weight, x, weighted));
        }
        Self { values, importance, total_importance: s.sum(total), weighted_sum: s.sum(weighted), levels }
    }

    /// Searches for the line with the least error, before its step and offset are quantized.
    #[inline(always)]
    fn best_line<S: Simd, Q: BlockFormat>(&self, s: S) -> Line {
        let q = Q::SCHEME;
        let (mut low, mut high) = (s.splat(0.0), s.splat(0.0));
        for x in self.values {
            (low, high) = (s.min(low, s.load(x)), s.max(high, s.load(x)));
        }
        let (low, high) = (-s.largest(s.sub(s.splat(0.0), low)), s.largest(high));
        // With no offset, the value furthest from zero takes the lowest level, as that side has one more.
        let (range, levels, offset) = match q.has_min() {
            true => (high - low, self.levels.1, low),
            false => (extreme([low, high].into_iter()), self.levels.0, 0.0),
        };
        let plain = Line { step: range / levels, offset };
        // At eight bits a search gains nothing that can be measured.
        if q.is_signed() {
            return plain;
        }
        let mut best = (self.error(plain, self.moments(s, plain)), plain);
        for tenths in -10..=10 {
            let moments = self.moments(s, Line { step: range / (levels + tenths as f32 / 10.0), offset });
            let line = self.least_squares(moments, q.has_min());
            let error = self.error(line, moments);
            if error < best.0 {
                best = (error, line);
            }
        }
        best.1
    }

    /// The nearest level to each value.
    #[inline(always)]
    fn round<S: Simd>(&self, s: S, x: S::Float, line: Line) -> S::Int {
        let level = s.mul(s.sub(x, s.splat(line.offset)), s.splat(reciprocal(line.step)));
        s.round(s.min(s.max(level, s.splat(self.levels.0)), s.splat(self.levels.1)))
    }

    /// Rounds the group to `line`, and sums the result.
    #[inline(always)]
    fn moments<S: Simd>(&self, s: S, line: Line) -> Moments {
        let [mut l, mut ll, mut lx] = [s.splat(0.0); 3];
        for (x, importance) in self.values.iter().zip(&self.importance) {
            let level = s.convert(self.round(s, s.load(x), line));
            let weighted = s.mul(level, s.load(importance));
            (l, ll, lx) =
                (s.add(l, weighted), s.mul_add(weighted, level, ll), s.mul_add(weighted, s.load(x), lx));
        }
        Moments { l: s.sum(l), ll: s.sum(ll), lx: s.sum(lx) }
    }

    /// The best line through fixed levels. An offset above zero cannot be stored, so such a line is refitted
    /// through the origin.
    #[inline(always)]
    fn least_squares(&self, m: Moments, with_offset: bool) -> Line {
        let determinant = self.total_importance * m.ll - m.l * m.l;
        let offset = (m.ll * self.weighted_sum - m.l * m.lx) / determinant;
        let levels_differ = determinant > 1e-5 * self.total_importance * m.ll;
        if with_offset && levels_differ && offset < 0.0 {
            Line { step: (self.total_importance * m.lx - m.l * self.weighted_sum) / determinant, offset }
        } else {
            Line { step: m.lx * reciprocal(m.ll), offset: 0.0 }
        }
    }

    /// The weighted squared error, less a term that is the same for every line.
    #[inline(always)]
    fn error(&self, Line { step, offset }: Line, m: Moments) -> f32 {
        step * (step * m.ll + 2.0 * (offset * m.l - m.lx))
            + offset * (offset * self.total_importance - 2.0 * self.weighted_sum)
    }
}

/// The value furthest from zero, with its sign.
#[inline(always)]
fn extreme(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(0.0, |best, value| if value.abs() > best.abs() { value } else { best })
}

/// The integers within `range` on either side of `value`.
#[inline(always)]
fn neighbours(value: f32, range: (i32, i32)) -> std::ops::RangeInclusive<i32> {
    (value.floor() as i32).clamp(range.0, range.1)..=(value.ceil() as i32).clamp(range.0, range.1)
}

#[inline(always)]
fn reciprocal(value: f32) -> f32 {
    if value == 0.0 { 0.0 } else { 1.0 / value }
}
