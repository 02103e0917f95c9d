//! Operations that are composed of Burn's own, for the backends that have no kernel for them.

use burn::tensor::Tensor;
use hanzo_engine_cpu::TrailingRope;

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

/// See [`Backend::mix_streams`](crate::Backend::mix_streams). `weights` has a row for each new stream.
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
