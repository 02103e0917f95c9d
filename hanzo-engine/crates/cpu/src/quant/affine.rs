//! The quantizers that give each group a scale and an offset without the search of [`fit`](super::fit): from
//! the group's range alone, or by half-quadratic quantization (HQQ).

use half::f16;

use super::{BlockFormat, QuantBlock};
use crate::simd::{Isa, LANES, Simd, dispatch};

const GROUP: usize = 64;

/// The hqq package's settings: the `p` of the error's norm, the penalty and its growth, the number of
/// iterations, and the limit on a step's reciprocal.
const NORM: f32 = 0.7;
const PENALTY: f32 = 10.0;
const PENALTY_GROWTH: f32 = 1.01;
const ITERATIONS: usize = 20;
const MAX_INVERSE_STEP: f32 = 2e4;
/// [`shrink`] gives zero for any smaller error, at every penalty that is reached.
const LEAST_OUTLIER: f32 = 0.14;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Method {
    Range,
    HalfQuadratic,
}

type Group = [[f32; LANES]; GROUP / LANES];

pub(crate) fn encode<Q: BlockFormat>(isa: Isa, method: Method, values: &[f32], bytes: &mut [u8]) {
    let max_level = ((1 << Q::SCHEME.bits()) - 1) as f32;
    // Codes of eight bits are signed, so their offset is that of the middle level.
    let middle = if Q::SCHEME.is_signed() { 128.0 } else { 0.0 };
    let mut block = QuantBlock::new();
    let groups =
        bytemuck::cast_slice::<f32, Group>(values).iter().zip(bytes.chunks_exact_mut(Q::SCHEME.bytes));
    dispatch!(isa, |s| for (group, bytes) in groups {
        let all = group.as_flattened().iter().copied();
        let (low, high) = (all.clone().fold(f32::MAX, f32::min), all.fold(f32::MIN, f32::max));
        let (step, lowest) = match method {
            Method::Range => ((high - low) / max_level, low),
            Method::HalfQuadratic => half_quadratic(s, group, [low, high], max_level),
        };
        block.scale = f16::from_f32(step);
        let step = block.scale.to_f32();
        block.min_scale = f16::from_f32(lowest + middle * step);
        let lowest = block.min_scale.to_f32() - middle * step;
        let inverse = if step == 0.0 { 0.0 } else { step.recip() };
        for (codes, values) in block.codes.as_chunks_mut().0.iter_mut().zip(group) {
            let levels = nearest_levels(s, s.load(values), inverse, -lowest * inverse, max_level);
            *codes = s.store(levels).map(|level| (level - middle) as i32 as u8);
        }
        block.write::<Q>(bytes);
    });
}

#[inline(always)]
fn nearest_levels<S: Simd>(s: S, values: S::Float, inverse_step: f32, zero: f32, max_level: f32) -> S::Float {
    let levels = s.add(s.mul(values, s.splat(inverse_step)), s.splat(zero));
    s.convert(s.round(s.min(s.max(levels, s.splat(0.0)), s.splat(max_level))))
}

/// Returns the step and the value of the lowest level.
///
/// The step comes from the range. The zero point is then moved to the mean that the group's levels imply,
/// leaving out the errors of outliers, until the mean absolute error stops falling.
#[inline(always)]
fn half_quadratic<S: Simd>(s: S, group: &Group, [low, high]: [f32; 2], max_level: f32) -> (f32, f32) {
    let inverse = (max_level / (high - low)).min(MAX_INVERSE_STEP);
    let step = inverse.recip();
    // The hqq package starts from a whole zero point at four bits.
    let mut zero =
        if max_level == 15.0 && high > low { (-low * inverse).round_ties_even() } else { -low * inverse };
    let (mut least_error, mut penalty) = (f32::INFINITY, PENALTY);
    for _ in 0..ITERATIONS {
        let (mut error_sum, mut zero_sum) = (s.splat(0.0), s.splat(0.0));
        for values in group {
            let values = s.load(values);
            let levels = nearest_levels(s, values, inverse, zero, max_level);
            let errors = s.sub(values, s.mul(s.sub(levels, s.splat(zero)), s.splat(step)));
            error_sum = s.add(error_sum, s.max(errors, s.sub(s.splat(0.0), errors)));
            let mut inliers = values;
            if step > LEAST_OUTLIER {
                inliers = s.sub(values, s.load(&s.store(errors).map(|error| shrink(error, penalty))));
            }
            zero_sum = s.add(zero_sum, s.sub(levels, s.mul(inliers, s.splat(inverse))));
        }
        zero = s.sum(zero_sum) / GROUP as f32;
        let error = s.sum(error_sum);
        if error >= least_error {
            break;
        }
        least_error = error;
        penalty *= PENALTY_GROWTH;
    }
    (step, -zero * step)
}

/// The generalized soft threshold: the part of an error that is put down to an outlier.
fn shrink(error: f32, penalty: f32) -> f32 {
    (error.abs() - error.abs().powf(NORM - 1.0) / penalty).max(0.0).copysign(error)
}
