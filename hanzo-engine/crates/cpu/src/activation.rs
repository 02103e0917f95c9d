//! Activation functions, optionally gated as in SwiGLU and GeGLU.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::Cpu;
use crate::rowwise::{VALUES_PER_TASK, padded};
use crate::simd::{LANES, Simd, enable, select};

/// An elementwise activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x × sigmoid(x)`.
    Silu,
    /// The exact GELU: `x × Φ(x)`, where Φ is the normal distribution's CDF.
    Gelu,
    /// The approximation of GELU by `tanh`.
    GeluTanh,
    /// `x × sigmoid(1.702 x)`.
    QuickGelu,
    /// `max(x, 0)`.
    Relu,
    /// `1 / (1 + exp(−x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
}

impl Cpu {
    /// Replaces each value with `activation(value)`, times the matching one of `factors` if there are any. In
    /// a gated MLP, `values` is the gate projection and `factors` the up projection.
    pub fn activate(&self, activation: Activation, values: &mut [f32], factors: Option<&[f32]>) {
        assert!(factors.is_none_or(|factors| factors.len() == values.len()));
        self.pool.for_chunks(values, VALUES_PER_TASK, |index, values| {
            let factors = factors.map(|all| &all[index * VALUES_PER_TASK..][..values.len()]);
            select!(self.isa, |s| activation.apply_in_place(s, values, factors));
        });
    }
}

impl Activation {
    /// [`Cpu::activate`] on the calling thread.
    pub(crate) fn apply_in_place<S: Simd>(self, s: S, values: &mut [f32], factors: Option<&[f32]>) {
        let factors = factors.map(<[f32]>::as_chunks);
        let (vectors, rest) = values.as_chunks_mut();
        enable!(s, {
            for at in 0..vectors.len() {
                let factors = if let Some((factors, _)) = factors { &factors[at] } else { &[1.0; LANES] };
                vectors[at] = s.store(s.mul(self.apply(s, s.load(&vectors[at])), s.load(factors)));
            }
            if !rest.is_empty() {
                let factors = padded(factors.unwrap_or_default().1, 1.0);
                let last = s.store(s.mul(self.apply(s, s.load(&padded(rest, 0.0))), s.load(&factors)));
                rest.copy_from_slice(&last[..rest.len()]);
            }
        });
    }

    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, s: S, x: S::Float) -> S::Float {
        match self {
            Self::Silu => times_sigmoid(s, x, x),
            Self::Gelu => gelu(s, x),
            Self::GeluTanh => {
                const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
                times_sigmoid(
                    s,
                    x,
                    s.mul(x, s.mul_add(s.mul(x, x), s.splat(0.044_715 * SLOPE), s.splat(SLOPE))),
                )
            }
            Self::QuickGelu => times_sigmoid(s, x, s.mul(x, s.splat(1.702))),
            Self::Relu => s.max(s.splat(0.0), x),
            Self::Sigmoid => times_sigmoid(s, s.splat(1.0), x),
            Self::Tanh => s.sub(times_sigmoid(s, s.splat(2.0), s.add(x, x)), s.splat(1.0)),
        }
    }
}

/// `factor × sigmoid(x)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, factor: S::Float, x: S::Float) -> S::Float {
    s.div(factor, s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), x))))
}

/// `max(x, 0) − |x| × erfc(|x| / √2) / 2`, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::Float) -> S::Float {
    let size = s.max(s.sub(s.splat(0.0), x), x);
    let t = s.div(s.splat(1.0), s.mul_add(size, s.splat(0.327_591_1 * FRAC_1_SQRT_2), s.splat(1.0)));
    let mut series = s.splat(1.061_405_4);
    for coefficient in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = s.mul_add(series, t, s.splat(coefficient));
    }
    let tail = s.mul(s.mul(series, t), s.exp(s.mul(s.mul(x, x), s.splat(-0.5))));
    s.mul_add(s.mul(size, s.splat(-0.5)), tail, s.max(s.splat(0.0), x))
}
