//! Activation functions, optionally gated as in SwiGLU and GeGLU.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::Activation;

use crate::floats::safe_tanh;
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const UNITS: usize = 256;

impl Gpu {
    /// `activation(x)`, times the matching one of `factors` if there are any.
    pub fn activate(&self, activation: Activation, x: &Handle, factors: Option<&Handle>) -> Handle {
        bounds::factors(words(x), factors.map(words));
        let len = words(x);
        let out = self.empty(words(x));
        let [x, factors_or_x] = [x, factors.unwrap_or(x)].map(arg);
        // SAFETY: `x`, `out` and, by `bounds::factors`, any factors all have `len` values. Only units below
        // `len` run, and each touches only its own index.
        unsafe {
            activate::launch_unchecked(
                &self.client,
                cubes(len.div_ceil(UNITS)),
                units(UNITS),
                x,
                factors_or_x,
                arg(&out),
                len,
                activation,
                factors.is_some(),
            )
        };
        out
    }
}

#[cube(launch_unchecked)]
fn activate(
    x: &[f32],
    factors: &[f32],
    out: &mut [f32],
    len: usize,
    #[comptime] activation: Activation,
    #[comptime] is_gated: bool,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < len {
        let value = activated(x[index], activation);
        out[index] = if is_gated { value * factors[index] } else { value };
    }
}

#[cube]
pub(crate) fn activated(value: f32, #[comptime] activation: Activation) -> f32 {
    match activation {
        Activation::Silu => value * sigmoid(value),
        Activation::Gelu => 0.5 * value * (1.0 + Erf::erf(value * std::f32::consts::FRAC_1_SQRT_2)),
        Activation::GeluTanh => value * sigmoid(1.595_769 * value * (1.0 + 0.044_715 * value * value)),
        Activation::QuickGelu => value * sigmoid(1.702 * value),
        Activation::Relu => max(value, 0.0),
        Activation::Sigmoid => sigmoid(value),
        Activation::Tanh => safe_tanh(value),
    }
}

#[cube]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + min(-x, 80.0).exp())
}

/// `ln(1 + exp(x))`. A logarithm near one would lose the digits of a small result, so a series is used there.
#[cube]
pub(crate) fn softplus(x: f32) -> f32 {
    let small = max(-x.abs(), -80.0).exp();
    max(x, 0.0) + select(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), (1.0 + small).ln())
}
