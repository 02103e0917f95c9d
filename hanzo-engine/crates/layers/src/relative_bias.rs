//! Learned attention biases for each relative position, in the form that [`Backend::encoder_attention`] takes.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_cpu::RelativeBias;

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

/// The bias for sequences of up to `len` tokens.
///
/// `table` has a column for each head. `bucket` maps a key's position minus the query's to a row of `table`.
pub fn bias_by_distance(
    table: &Tensor<2>,
    len: usize,
    bucket: impl Fn(isize) -> usize,
    backend: &dyn Backend,
) -> RelativeBias<Tensor<2>> {
    let distances = 1 - len as isize..len as isize;
    RelativeBias { scores: backend.gather(table, distances.map(bucket)), keys: None }
}
