//! Attention whose scores have a learnt bias for each distance. The sequences are short, so Burn's own products do.

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;
use hanzo_engine_backend::Backend;

/// `[head, query, key]`. `table` has a column for each head, and `row` is given how far the key is after the query.
pub fn bias_by_distance(
    table: &Tensor<2>,
    len: usize,
    row: impl Fn(isize) -> usize,
    backend: &dyn Backend,
) -> Tensor<3> {
    let by_distance = Vec::from_iter((1 - len as isize..len as isize).map(|distance| row(distance) as u32));
    let rows = Vec::from_iter((0..len).map(|query| &by_distance[len - 1 - query..][..len])).concat();
    backend.gather_padded(table, &rows).transpose().reshape([table.dims()[1], len, len])
}

pub fn attend_with_bias(qkv: [Tensor<2>; 3], bias: &Tensor<3>, scale: f32) -> Tensor<2> {
    let ([len, width], [heads, ..]) = (qkv[0].dims(), bias.dims());
    let [queries, keys, values] = qkv.map(|x| x.reshape([len, heads, width / heads]).swap_dims(0, 1));
    let weights = softmax((queries * scale).matmul(keys.swap_dims(1, 2)) + bias.clone(), 2);
    weights.matmul(values).swap_dims(0, 1).reshape([len, width])
}
