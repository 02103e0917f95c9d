//! Operations that are composed of Burn's own, for the backends that have no kernel for them.

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;
use hanzo_engine_cpu::{
    Activation, EncoderAttentionParams, LocalAttentionParams, RelativeBias, TrailingRope,
};

use crate::Backend;

/// See [`Backend::trailing_rope`](crate::Backend::trailing_rope).
pub(crate) fn trailing_rope(x: Tensor<2>, cos_sin: Tensor<2>, rope: TrailingRope) -> Tensor<2> {
    let [tokens, width] = x.dims();
    let [_, rotary_dim] = cos_sin.dims();
    let heads = width / rope.head_dim;
    let half = rotary_dim / 2;
    let unrotated_dim = rope.head_dim - rotary_dim;

    let mut x = x.reshape([tokens, heads, rope.head_dim]);
    if let Some(epsilon) = rope.norm_epsilon {
        let rms = (x.clone() * x.clone()).mean_dim(2).add_scalar(epsilon).sqrt();
        x = x / rms;
    }
    let [cos, mut sin] =
        [0, half].map(|first| cos_sin.clone().narrow(1, first, half).reshape([tokens, 1, half]));
    if rope.is_inverse {
        sin = -sin;
    }
    let pairs = x.clone().narrow(2, unrotated_dim, rotary_dim).reshape([tokens * heads * half, 2]);
    let [even, odd] = [0, 1].map(|index| pairs.clone().narrow(1, index, 1).reshape([tokens, heads, half]));
    let rotated = [even.clone() * cos.clone() - odd.clone() * sin.clone(), odd * cos + even * sin];
    let columns = rotated.map(|part| part.reshape([tokens * heads * half, 1]));
    let mut parts = vec![Tensor::cat(columns.into(), 1).reshape([tokens, heads, rotary_dim])];
    if unrotated_dim > 0 {
        parts.insert(0, x.narrow(2, 0, unrotated_dim));
    }
    Tensor::cat(parts, 2).reshape([tokens, width])
}

/// See [`Backend::mix_streams`](crate::Backend::mix_streams).
pub(crate) fn mix_streams(streams: Tensor<2>, added: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
    let [tokens, width] = added.dims();
    let count = streams.dims()[1] / width;
    let weights = weights.reshape([tokens, count, count + 1]);
    let streams = streams.reshape([tokens, count, width]);
    let mut mixed = weights.clone().narrow(2, count, 1) * added.reshape([tokens, 1, width]);
    for stream in 0..count {
        mixed = mixed + weights.clone().narrow(2, stream, 1) * streams.clone().narrow(1, stream, 1);
    }
    mixed.reshape([tokens, count * width])
}

/// See [`Backend::encoder_attention`].
pub(crate) fn encoder_attention(
    qkv: [Tensor<2>; 3],
    lens: &[usize],
    EncoderAttentionParams { head_dim, scale, .. }: EncoderAttentionParams,
    bias: Option<&RelativeBias<Tensor<2>>>,
) -> Tensor<2> {
    let [_, width] = qkv[0].dims();
    let heads = width / head_dim;
    let by_head = |x: Tensor<2>| {
        let [rows, own_width] = x.dims();
        let mut x = x.reshape([rows, own_width / head_dim, head_dim]);
        if own_width < width {
            x = x.repeat_dim(2, width / own_width).reshape([rows, heads, head_dim]);
        }
        x.swap_dims(0, 1)
    };
    let mut outputs = Vec::with_capacity(lens.len());
    let mut start = 0;
    for &len in lens.iter().filter(|&&len| len > 0) {
        let [queries, keys, values] = qkv.clone().map(|x| by_head(x.narrow(0, start, len)));
        let queries = queries * scale;
        let mut scores = queries.clone().matmul(keys.swap_dims(1, 2));
        if let Some(bias) = bias {
            let distances = 2 * len - 1;
            let in_reach =
                |table: &Tensor<2>| table.clone().narrow(0, table.dims()[0] / 2 + 1 - len, distances);
            let constant = in_reach(&bias.scores).transpose().reshape([heads, 1, distances]);
            let by_distance = match &bias.keys {
                Some(keys) => queries.matmul(by_head(in_reach(keys)).swap_dims(1, 2)) + constant,
                None => constant.repeat_dim(1, len),
            };
            scores = scores + relative_shift(by_distance);
        }
        outputs.push(softmax(scores, 2).matmul(values).swap_dims(0, 1).reshape([len, width]));
        start += len;
    }
    Tensor::cat(outputs, 0)
}

/// Turns `[head, query, distance]` into `[head, query, key]`.
fn relative_shift(by_distance: Tensor<3>) -> Tensor<3> {
    let [heads, len, distances] = by_distance.dims();
    if len == 1 {
        return by_distance;
    }
    // The first query's first key is in column `len - 1`, and each later query's is one column further left. Reading on
    // from there in rows that are one value shorter lines them up.
    let row_len = distances - 1;
    let shifted = by_distance.reshape([heads, len * distances]).narrow(1, len - 1, len * row_len);
    shifted.reshape([heads, len, row_len]).narrow(2, 0, len)
}

/// See [`Backend::local_attention`]. Each distance back is computed in turn, for all positions at once.
pub(crate) fn local_attention(
    backend: &(impl Backend + ?Sized),
    [queries, keys, values]: [Tensor<2>; 3],
    distance_keys: Tensor<2>,
    LocalAttentionParams { heads, soft_cap }: LocalAttentionParams,
) -> Tensor<2> {
    let [len, width] = queries.dims();
    let [window, _] = distance_keys.dims();
    // Positions before the start wrap round to indexes out of range, which gather zeros.
    let shifted = |x, distance: usize| {
        let indexes = Vec::from_iter((0..len).map(|position| position.wrapping_sub(distance) as u32));
        backend.gather_padded(x, &indexes)
    };
    let by_head = |x: Tensor<2>| x.reshape([len * heads, width / heads]);

    let scores_at = |distance| {
        let keys = shifted(&keys, distance) + distance_keys.clone().narrow(0, distance, 1);
        by_head(queries.clone() * keys).sum_dim(1)
    };
    let scores = Tensor::cat((0..window).map(scores_at).collect(), 1);
    let scores = backend.activate(Activation::Tanh, scores / soft_cap, None) * soft_cap;
    let mask = (0..len * heads * window).map(|index| {
        let position = index / window / heads;
        let distance = index % window;
        if distance > position { -1e30 } else { 0.0 }
    });
    let probabilities = softmax(scores + backend.upload(mask.collect(), window), 1);

    let weighted_values =
        |distance| by_head(shifted(&values, distance)) * probabilities.clone().narrow(1, distance, 1);
    let attended = (1..window).map(weighted_values).fold(weighted_values(0), Tensor::add);
    attended.reshape([len, width])
}

/// See [`Backend::depthwise_conv`].
pub(crate) fn depthwise_conv(
    backend: &(impl Backend + ?Sized),
    x: &Tensor<2>,
    input_rows: &[u32],
    weights: Tensor<2>,
    bias: Tensor<2>,
) -> Tensor<2> {
    let [taps, _] = weights.dims();
    let term = |tap: usize| {
        let rows = Vec::from_iter(input_rows[tap..].iter().step_by(taps).copied());
        backend.gather_padded(x, &rows) * weights.clone().narrow(0, tap, 1)
    };
    (1..taps).map(term).fold(term(0), Tensor::add) + bias
}
