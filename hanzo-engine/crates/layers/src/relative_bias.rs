//! Attention whose scores have a learned bias for each relative position.
//!
//! The encoders that use it see short sequences, so it runs on Burn's own matmuls and not on the paged attention kernel.

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;
use hanzo_engine_backend::Backend;

/// T5's bucket for a key that is `offset` positions after its query. Each direction has half of the buckets. Half of those
/// are for one distance each, and the others grow logarithmically up to `max_distance`.
pub fn relative_position_bucket(offset: isize, buckets: usize, max_distance: usize) -> usize {
    let buckets_per_direction = buckets / 2;
    let first_bucket = if offset > 0 { buckets_per_direction } else { 0 };
    let exact_buckets = buckets_per_direction / 2;
    let distance = offset.unsigned_abs();
    if distance < exact_buckets {
        return first_bucket + distance;
    }
    let log_range = (max_distance as f64 / exact_buckets as f64).ln() as f32;
    let fraction = (distance as f32 / exact_buckets as f32).ln() / log_range;
    let log_bucket = (fraction * (buckets_per_direction - exact_buckets) as f32) as usize;
    first_bucket + log_bucket.saturating_add(exact_buckets).min(buckets_per_direction.saturating_sub(1))
}

/// The bias of a sequence of `len` tokens, as `[head, query, key]`.
///
/// `table` has a column for each head. `bucket` maps a key's position minus the query's to a row of `table`.
pub fn bias_by_distance(
    table: &Tensor<2>,
    len: usize,
    bucket: impl Fn(isize) -> usize,
    backend: &dyn Backend,
) -> Tensor<3> {
    let [_, heads] = table.dims();
    let distances = 1 - len as isize..len as isize;
    let buckets = Vec::from_iter(distances.map(|distance| bucket(distance) as u32));
    let mut rows = Vec::with_capacity(len * len);
    for query in 0..len {
        // The first key is at a distance of `-query`.
        rows.extend_from_slice(&buckets[len - 1 - query..][..len]);
    }
    backend.gather_padded(table, &rows).transpose().reshape([heads, len, len])
}

/// `softmax(scale × Q Kᵀ + bias) V` for each head of one sequence.
pub fn attend_with_bias(qkv: [Tensor<2>; 3], bias: &Tensor<3>, scale: f32) -> Tensor<2> {
    let [len, hidden_size] = qkv[0].dims();
    let [heads, ..] = bias.dims();
    let [queries, keys, values] = qkv.map(|x| x.reshape([len, heads, hidden_size / heads]).swap_dims(0, 1));
    let scores = (queries * scale).matmul(keys.swap_dims(1, 2)) + bias.clone();
    softmax(scores, 2).matmul(values).swap_dims(0, 1).reshape([len, hidden_size])
}
