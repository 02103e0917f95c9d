//! Norms, rotations and activations.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::Activation;

use crate::device::{arg, cubes, units, words};
use crate::floats::safe_tanh;
use crate::{Gpu, bounds};

const UNITS: usize = 256;
const HEAD_UNITS: usize = 64;

/// An RMS norm, or with a bias a layer norm.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the names are the usual ones")]
pub struct Norm<'a> {
    pub weight: &'a Handle,
    pub bias: Option<&'a Handle>,
    pub epsilon: f32,
}

/// Rows of heads to rotate, and the norm that each head gets first.
pub struct RopeInput<'a>(pub &'a Handle, pub Option<Norm<'a>>);

impl Gpu {
    /// Normalizes each run of the weight's length, after adding `addend`. Returns the sum and the result.
    pub fn normalize(&self, x: &Handle, addend: Option<&Handle>, norm: Norm) -> (Handle, Handle) {
        let len = words(norm.weight);
        let rows = bounds::norm(words(x), addend.map(words), len, norm.bias.map(words));
        let out = self.empty(words(x));
        let sum = self.empty(if addend.is_some() { words(x) } else { 1 });
        let width = len.div_ceil(4).next_power_of_two().clamp(32, self.max_units());
        let [own, other, weight, bias] =
            [x, addend.unwrap_or(x), norm.weight, norm.bias.unwrap_or(norm.weight)].map(arg);
        // SAFETY: `bounds::norm` showed that `x` and any addend are `rows` runs of `len`, and that any bias
        // has `len` values, as the weight does. `out` is as long as `x`, and so is `sum` when there is an
        // addend, without which it is not written. The kernel clamps its row to `rows` and its column to
        // `len`.
        unsafe {
            normalize::launch_unchecked(
                &self.client,
                cubes(rows),
                units(width),
                own,
                other,
                weight,
                bias,
                arg(&sum),
                arg(&out),
                rows,
                norm.epsilon,
                len,
                width,
                addend.is_some(),
                norm.bias.is_some(),
            );
        }
        (if addend.is_some() { sum } else { x.clone() }, out)
    }

    /// Rotates the halves of the first `turned` values of each head. A token's `angles` are its cosines, then its sines.
    pub fn rope(
        &self,
        [queries, keys]: [RopeInput; 2],
        angles: &Handle,
        turned: usize,
        head_dim: usize,
    ) -> [Handle; 2] {
        let norms = [queries.1, keys.1].map(|norm| norm.map(|norm| words(norm.weight)));
        let (tokens, [query_heads, key_heads]) =
            bounds::rotation([queries.0, keys.0].map(words), norms, words(angles), turned, head_dim);
        let outs = [queries.0, keys.0].map(|x| self.empty(words(x)));
        let [first, second] = [queries.1, keys.1].map(|norm| arg(norm.map_or(angles, |norm| norm.weight)));
        let (count, epsilon) =
            (cubes(tokens * (query_heads + key_heads)), queries.1.map_or(0.0, |norm| norm.epsilon));
        // SAFETY: `bounds::rotation` showed that for each of `tokens` there are `turned` angles,
        // `query_heads` queries and `key_heads` keys of `head_dim`, and that both norms have `head_dim`
        // weights or neither is read. `turned` is even and at most `head_dim`, so a value's partner is in its
        // own head. Each output is as long as its input, and the kernel clamps its token and column.
        unsafe {
            rotate::launch_unchecked(
                &self.client,
                count,
                units(HEAD_UNITS),
                arg(queries.0),
                arg(keys.0),
                first,
                second,
                arg(angles),
                arg(&outs[0]),
                arg(&outs[1]),
                tokens,
                query_heads,
                key_heads,
                epsilon,
                head_dim,
                turned,
                queries.1.is_some(),
            );
        }
        outs
    }

    /// `activation(x)`, times `factors` if there are any.
    pub fn activate(&self, activation: Activation, x: &Handle, factors: Option<&Handle>) -> Handle {
        bounds::factors(words(x), factors.map(words));
        let (len, out) = (words(x), self.empty(words(x)));
        let [x, other] = [x, factors.unwrap_or(x)].map(arg);
        // SAFETY: `x`, `out` and, by `bounds::factors`, any factors all have `len` values. Only units below
        // `len` run, and each touches only its own index.
        unsafe {
            activate::launch_unchecked(
                &self.client,
                cubes(len.div_ceil(UNITS)),
                units(UNITS),
                x,
                other,
                arg(&out),
                len,
                activation,
                factors.is_some(),
            )
        };
        out
    }
}

/// The sum over a cube of `width` units, which all get it.
#[cube]
fn cube_sum(value: f32, #[comptime] width: usize) -> f32 {
    let unit = UNIT_POS as usize;
    let teams = comptime![1_usize << (width.ilog2() / 2)];
    let mut values = Shared::<[f32]>::new_slice(width);
    let mut sums = Shared::<[f32]>::new_slice(teams);
    values[unit] = value;
    sync_cube();
    if unit < teams {
        let mut sum = 0.0f32;
        #[unroll]
        for index in 0..width / teams {
            sum += values[index * teams + unit];
        }
        sums[unit] = sum;
    }
    sync_cube();
    let mut sum = 0.0f32;
    #[unroll]
    for team in 0..teams {
        sum += sums[team];
    }
    sum
}

#[cube(launch_unchecked)]
pub(crate) fn normalize(
    x: &[f32],
    addend: &[f32],
    weight: &[f32],
    bias: &[f32],
    sum: &mut [f32],
    out: &mut [f32],
    rows: usize,
    epsilon: f32,
    #[comptime] len: usize,
    #[comptime] width: usize,
    #[comptime] adds: bool,
    #[comptime] centres: bool,
) {
    // Spare cubes repeat the last row, since all must reach the barriers.
    let start = min(CUBE_POS, rows - 1) * len;
    let rounds = comptime![len.div_ceil(width)];
    let (mut values, mut weights) = (Array::<f32>::new(rounds), Array::<f32>::new(rounds));
    let mut total = 0.0f32;
    let mut squares = 0.0f32;
    let mut mean = 0.0f32;
    #[unroll]
    for round in 0..rounds {
        let index = round * width + UNIT_POS as usize;
        let at = min(index, len - 1);
        let value = if adds { x[start + at] + addend[start + at] } else { x[start + at] };
        values[round] = value;
        weights[round] = weight[at];
        total += select(index < len, value, 0.0);
    }
    if centres {
        mean = cube_sum(total, width) / comptime![len as f32];
    }
    #[unroll]
    for round in 0..rounds {
        squares += select(
            round * width + (UNIT_POS as usize) < len,
            (values[round] - mean) * (values[round] - mean),
            0.0,
        );
    }
    let scale = 1.0 / (cube_sum(squares, width) / comptime![len as f32] + epsilon).sqrt();
    #[unroll]
    for round in 0..rounds {
        let index = round * width + UNIT_POS as usize;
        if index < len {
            let scaled = (values[round] - mean) * scale * weights[round];
            out[start + index] = if centres { scaled + bias[index] } else { scaled };
            if adds {
                sum[start + index] = values[round];
            }
        }
    }
}

#[cube(launch_unchecked)]
pub(crate) fn rotate(
    queries: &[f32],
    keys: &[f32],
    query_weight: &[f32],
    key_weight: &[f32],
    angles: &[f32],
    queries_out: &mut [f32],
    keys_out: &mut [f32],
    tokens: usize,
    query_heads: usize,
    key_heads: usize,
    epsilon: f32,
    #[comptime] dim: usize,
    #[comptime] turned: usize,
    #[comptime] normalizes: bool,
) {
    let (token, head) =
        (min(CUBE_POS / (query_heads + key_heads), tokens - 1), CUBE_POS % (query_heads + key_heads));
    if head < query_heads {
        rotate_head(
            queries,
            query_weight,
            angles,
            queries_out,
            token,
            token * query_heads + head,
            epsilon,
            dim,
            turned,
            normalizes,
        );
    } else {
        rotate_head(
            keys,
            key_weight,
            angles,
            keys_out,
            token,
            token * key_heads + head - query_heads,
            epsilon,
            dim,
            turned,
            normalizes,
        );
    }
}

#[cube]
fn rotate_head(
    x: &[f32],
    weight: &[f32],
    angles: &[f32],
    out: &mut [f32],
    token: usize,
    head: usize,
    epsilon: f32,
    #[comptime] dim: usize,
    #[comptime] turned: usize,
    #[comptime] normalizes: bool,
) {
    let (half, rounds) = (comptime![turned / 2], comptime![dim.div_ceil(HEAD_UNITS)]);
    let (mut rotated, mut squares) = (Array::<f32>::new(rounds), 0.0f32);
    #[unroll]
    for round in 0..rounds {
        let index = round * HEAD_UNITS + UNIT_POS as usize;
        let at = min(index, dim - 1);
        let partner = (at + half) % turned;
        let (mut own, mut other) = (x[head * dim + at], x[head * dim + partner]);
        let (cos, sin) = (angles[token * turned + at % half], angles[token * turned + half + at % half]);
        squares += select(index < dim, own * own, 0.0);
        if normalizes {
            own *= weight[at];
            other *= weight[partner];
        }
        rotated[round] = select(at < turned, own * cos + select(at < half, -other, other) * sin, own);
    }
    let mut scale = 1.0f32;
    if normalizes {
        scale = 1.0 / (cube_sum(squares, HEAD_UNITS) / comptime![dim as f32] + epsilon).sqrt();
    }
    #[unroll]
    for round in 0..rounds {
        let index = round * HEAD_UNITS + UNIT_POS as usize;
        if index < dim {
            out[head * dim + index] = rotated[round] * scale;
        }
    }
}

#[cube(launch_unchecked)]
pub(crate) fn activate(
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
