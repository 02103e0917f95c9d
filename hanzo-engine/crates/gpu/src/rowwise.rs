//! RMS norm, layer norm and RoPE. Each is fused with the step before it: the residual addition, or a head's
//! norm.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const HEAD_UNITS: usize = 64;

/// An RMS norm, or with a bias a layer norm.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the names are the usual ones")]
pub struct Norm<'a> {
    pub weight: &'a Handle,
    pub bias: Option<&'a Handle>,
    pub epsilon: f32,
}

/// Queries or keys as `[tokens, heads, head_dim]`, and the RMS norm that each head gets before it is rotated.
pub struct RopeInput<'a>(pub &'a Handle, pub Option<Norm<'a>>);

impl Gpu {
    /// Normalizes each row of `x + addend`, where a row is as long as the weight. Returns that sum, which is
    /// `x` if there is no addend, and the normalized rows.
    pub fn normalize(&self, x: &Handle, addend: Option<&Handle>, norm: Norm) -> (Handle, Handle) {
        let len = words(norm.weight);
        let rows = bounds::norm(words(x), addend.map(words), len, norm.bias.map(words));
        let out = self.empty(words(x));
        let sum = self.empty(if addend.is_some() { words(x) } else { 1 });
        let width = len.div_ceil(4).next_power_of_two().clamp(32, self.max_units());
        let [x_arg, addend_arg, weight, bias] =
            [x, addend.unwrap_or(x), norm.weight, norm.bias.unwrap_or(norm.weight)].map(arg);
        // SAFETY: `bounds::norm` showed that `x` and any addend are `rows` rows of `len`, and that any bias
        // has `len` values, as the weight does. `out` is as long as `x`, and so is `sum` when there is an
        // addend, without which it is not written. The kernel clamps its row to `rows` and its column to
        // `len`.
        unsafe {
            normalize::launch_unchecked(
                &self.client,
                cubes(rows),
                units(width),
                x_arg,
                addend_arg,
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

    /// Applies rotary position embeddings to the first `rotary_dim` values of each head, pairing value `i`
    /// with value `i + rotary_dim / 2`. Returns the queries and the keys.
    ///
    /// For each token, `angles` has `rotary_dim / 2` cosines and then as many sines.
    pub fn rope(
        &self,
        [RopeInput(queries, query_norm), RopeInput(keys, key_norm)]: [RopeInput; 2],
        angles: &Handle,
        rotary_dim: usize,
        head_dim: usize,
    ) -> [Handle; 2] {
        let norms = [query_norm, key_norm].map(|norm| norm.map(|norm| words(norm.weight)));
        let (tokens, [query_heads, kv_heads]) =
            bounds::rope([queries, keys].map(words), norms, words(angles), rotary_dim, head_dim);
        let outs = [queries, keys].map(|x| self.empty(words(x)));
        let [query_weight, key_weight] =
            [query_norm, key_norm].map(|norm| arg(norm.map_or(angles, |norm| norm.weight)));
        let count = cubes(tokens * (query_heads + kv_heads));
        let epsilon = query_norm.map_or(0.0, |norm| norm.epsilon);
        // SAFETY: `bounds::rope` showed that for each of `tokens` there are `rotary_dim` angles,
        // `query_heads` queries and `kv_heads` keys of `head_dim`, and that both norms have `head_dim`
        // weights or neither is read. `rotary_dim` is even and at most `head_dim`, so a value's partner is in
        // its own head. Each output is as long as its input, and the kernel clamps its token and column.
        unsafe {
            rope::launch_unchecked(
                &self.client,
                count,
                units(HEAD_UNITS),
                arg(queries),
                arg(keys),
                query_weight,
                key_weight,
                arg(angles),
                arg(&outs[0]),
                arg(&outs[1]),
                tokens,
                query_heads,
                kv_heads,
                epsilon,
                head_dim,
                rotary_dim,
                query_norm.is_some(),
            );
        }
        outs
    }
}

/// Sums a value over a cube of `width` units, and gives each of them the sum.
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

/// A cube of `width` units normalizes one row, which it holds in registers.
#[cube(launch_unchecked)]
fn normalize(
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
    #[comptime] has_addend: bool,
    #[comptime] is_layer_norm: bool,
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
        let value = if has_addend { x[start + at] + addend[start + at] } else { x[start + at] };
        values[round] = value;
        weights[round] = weight[at];
        total += select(index < len, value, 0.0);
    }
    if is_layer_norm {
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
            out[start + index] = if is_layer_norm { scaled + bias[index] } else { scaled };
            if has_addend {
                sum[start + index] = values[round];
            }
        }
    }
}

/// A cube rotates one head of one token, of either the queries or the keys.
#[cube(launch_unchecked)]
fn rope(
    queries: &[f32],
    keys: &[f32],
    query_weight: &[f32],
    key_weight: &[f32],
    angles: &[f32],
    queries_out: &mut [f32],
    keys_out: &mut [f32],
    tokens: usize,
    query_heads: usize,
    kv_heads: usize,
    epsilon: f32,
    #[comptime] dim: usize,
    #[comptime] rotary_dim: usize,
    #[comptime] has_norm: bool,
) {
    let (token, head) =
        (min(CUBE_POS / (query_heads + kv_heads), tokens - 1), CUBE_POS % (query_heads + kv_heads));
    if head < query_heads {
        rope_head(
            queries,
            query_weight,
            angles,
            queries_out,
            token,
            token * query_heads + head,
            epsilon,
            dim,
            rotary_dim,
            has_norm,
        );
    } else {
        rope_head(
            keys,
            key_weight,
            angles,
            keys_out,
            token,
            token * kv_heads + head - query_heads,
            epsilon,
            dim,
            rotary_dim,
            has_norm,
        );
    }
}

/// The norm's scale is one number for the whole head, so it is applied after the rotation.
#[cube]
fn rope_head(
    x: &[f32],
    weight: &[f32],
    angles: &[f32],
    out: &mut [f32],
    token: usize,
    head: usize,
    epsilon: f32,
    #[comptime] dim: usize,
    #[comptime] rotary_dim: usize,
    #[comptime] has_norm: bool,
) {
    let (half, rounds) = (comptime![rotary_dim / 2], comptime![dim.div_ceil(HEAD_UNITS)]);
    let (mut rotated, mut squares) = (Array::<f32>::new(rounds), 0.0f32);
    #[unroll]
    for round in 0..rounds {
        let index = round * HEAD_UNITS + UNIT_POS as usize;
        let at = min(index, dim - 1);
        let partner = (at + half) % rotary_dim;
        let (mut value, mut partner_value) = (x[head * dim + at], x[head * dim + partner]);
        let (cos, sin) =
            (angles[token * rotary_dim + at % half], angles[token * rotary_dim + half + at % half]);
        squares += select(index < dim, value * value, 0.0);
        if has_norm {
            value *= weight[at];
            partner_value *= weight[partner];
        }
        rotated[round] = select(
            at < rotary_dim,
            value * cos + select(at < half, -partner_value, partner_value) * sin,
            value,
        );
    }
    let mut scale = 1.0f32;
    if has_norm {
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
