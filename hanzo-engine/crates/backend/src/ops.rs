//! The [`Backend`] trait: every operation that a model may run on a device.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{
    Activation, CacheType, EncoderAttentionParams, LocalAttentionParams, PoolUsage, RelativeBias,
    TrailingRope,
};
use hanzo_engine_types::{LatentReads, Router, TopKRequest};

use crate::routing::HostRouter;
use crate::{
    BatchOutput, ColumnOrder, CudaGraphRunner, FastKernel, GroupIds, GroupedMatrices, GroupedSource, KvCache,
    LatentCache, LinearSource, LoadedRouter, Matrices, RowLists, Sinkhorn, StateSlots, StreamWeights,
    composed, hyper_connection, select_top_k,
};

/// QK norm: the RMS norm weights for query heads and for key heads, and the epsilon that both use.
pub type HeadNorms = ([Tensor<1>; 2], f32);

/// One device, with the kernels that run on it. All tensors passed in must already be on that device.
pub trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// Loads linear layers that read the same input, such as Q, K and V, so that they run as one matmul.
    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>>;

    /// Loads grouped layers that read the same input, such as the experts' gate and up projections.
    fn load_grouped(&self, layers: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>>;

    /// Loads the router of a mixture of experts.
    fn load_router(&self, router: &Router) -> Box<dyn LoadedRouter> {
        Box::new(HostRouter(router.clone()))
    }

    /// The ids that take `rows` rows through `groups` groups in turn, as when each head has a matrix.
    fn cycle_groups(&self, groups: usize, rows: usize) -> GroupIds {
        GroupIds::OnHost((0..groups as u32).cycle().take(rows).collect())
    }

    /// Repacks a few megabytes of the layers that were loaded to be [repacked later](hanzo_engine_cpu::Residency).
    fn repack_slice(&self) {}

    /// How much [`repack_slice`](Self::repack_slice) has left to do.
    fn bytes_to_repack(&self) -> usize {
        0
    }

    /// Creates the paged KV cache of one attention layer. It has no blocks until it is grown.
    fn new_kv_cache(&self, cache_type: CacheType, kv_heads: usize, head_dim: usize) -> Box<dyn KvCache>;

    /// Creates a paged cache of one row of `width` values per position. It has no blocks until it is grown.
    fn new_latent_cache(&self, cache_type: CacheType, width: usize) -> Box<dyn LatentCache>;

    /// Creates storage for recurrent states of `state_len` floats. It has no slots until it is grown.
    fn new_state_slots(&self, state_len: usize) -> Box<dyn StateSlots>;

    /// RMS norm over each run of `weight.len()` values, which is either a whole row or one head.
    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2>;

    /// Fused residual add and RMS norm. Returns `[x + residual, rms_norm(x + residual)]`.
    fn add_rms_norm(
        &self,
        x: Tensor<2>,
        residual: Tensor<2>,
        weight: Tensor<1>,
        epsilon: f32,
    ) -> [Tensor<2>; 2] {
        let sum = x + residual;
        [sum.clone(), self.rms_norm(sum, weight, epsilon)]
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2>;

    /// Applies QK norm, if there is one, and then rotary embeddings in the rotate-half (GPT-NeoX) style.
    ///
    /// `cos_sin` is `[tokens, rotary_dim]`: each row has `rotary_dim / 2` cosines and then as many sines. Only the
    /// first `rotary_dim` values of each head are rotated.
    fn apply_rope(
        &self,
        queries_and_keys: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        cos_sin: Tensor<2>,
        head_dim: usize,
    ) -> [Tensor<2>; 2];

    /// Returns `activation(x)`, multiplied elementwise by `multiplier` if there is one, as in SwiGLU.
    fn activate(&self, activation: Activation, x: Tensor<2>, multiplier: Option<Tensor<2>>) -> Tensor<2>;

    /// Scales each row of `x` by its weight and sums every `count` consecutive rows, to combine experts' outputs.
    /// `weights` is one column.
    fn weighted_sum(&self, x: Tensor<2>, weights: Tensor<2>, count: usize) -> Tensor<2>;

    /// Cuts each row into as many equal parts as `order` has entries, and makes part `order[i]` its part `i`.
    fn permute_columns(&self, x: Tensor<2>, order: &ColumnOrder) -> Tensor<2> {
        let [tokens, width] = x.dims();
        let parts = order.on_host.len();
        x.reshape([tokens, parts, width / parts]).select(1, order.on_device.clone()).reshape([tokens, width])
    }

    /// Applies the orthonormal Walsh-Hadamard transform to each run of `block` values.
    ///
    /// Each row is multiplied by `signs` before the transform, or after it if `is_inverse`.
    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2>;

    /// Applies rotary embeddings to the end of each head, in the interleaved (GPT-J) style. `cos_sin` is as in
    /// [`apply_rope`](Self::apply_rope).
    fn trailing_rope(&self, x: Tensor<2>, cos_sin: Tensor<2>, rope: TrailingRope) -> Tensor<2> {
        composed::trailing_rope(x, cos_sin, rope)
    }

    /// The weights of a hyper-connection. A row of `logits` has a token's logit for reading each stream, one for writing
    /// to each, and then a square matrix of them, with a row for each old stream.
    fn stream_weights(&self, logits: Tensor<2>, params: Sinkhorn) -> Result<StreamWeights> {
        hyper_connection::stream_weights(self, logits, params)
    }

    /// Makes each of a token's residual streams a weighted sum of all its streams and of its row of `added`.
    ///
    /// A row of `streams` has a token's streams one after another. For each token and each new stream, `weights` has
    /// a row with the weights of the old streams and then that of `added`.
    fn mix_streams(&self, streams: Tensor<2>, added: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
        composed::mix_streams(streams, added, weights)
    }

    /// Attention from each token to every token of its own sequence, with no KV cache. The sequences have the lengths
    /// `lens`, and lie one after another. The keys and values may have fewer heads than the queries.
    fn encoder_attention(
        &self,
        qkv: [Tensor<2>; 3],
        lens: &[usize],
        params: EncoderAttentionParams,
        bias: Option<&RelativeBias<Tensor<2>>>,
    ) -> Tensor<2> {
        composed::encoder_attention(qkv, lens, params, bias)
    }

    /// Whether [`encoder_attention`](Self::encoder_attention) is faster than paged attention, where either would do.
    fn has_fast_encoder_attention(&self) -> bool {
        false
    }

    /// Causal attention within one sequence, to as many positions as `distance_keys` has rows. Row `d` of it is added to
    /// the key that is `d` positions before the query. The scores are not scaled.
    fn local_attention(
        &self,
        qkv: [Tensor<2>; 3],
        distance_keys: Tensor<2>,
        params: LocalAttentionParams,
    ) -> Tensor<2> {
        composed::local_attention(self, qkv, distance_keys, params)
    }

    /// Convolves each channel of `x` with its column of `weights`, which has a row for each tap.
    ///
    /// For each output position, `input_rows` has the row of `x` under each tap. An index past the end is padding.
    fn depthwise_conv(
        &self,
        x: &Tensor<2>,
        input_rows: &[u32],
        weights: Tensor<2>,
        bias: Tensor<2>,
    ) -> Tensor<2> {
        composed::depthwise_conv(self, x, input_rows, weights, bias)
    }

    /// The snake activation, `x + sin²(frequencies × x) × amplitudes`. Both are one row, with a value for each channel.
    fn snake(&self, x: Tensor<2>, frequencies: Tensor<2>, amplitudes: Tensor<2>) -> Tensor<2> {
        let sine = (x.clone() * frequencies).sin();
        sine.clone() * sine * amplitudes + x
    }

    /// Returns `x × scale + residual`.
    fn add_residual(&self, x: Tensor<2>, scale: f32, residual: Tensor<2>) -> Tensor<2> {
        if scale == 1.0 { x + residual } else { x * scale + residual }
    }

    /// Gathers `rows` of `table`. An index past the end gives a row of zeros, which is how convolutions are padded.
    fn gather_padded(&self, table: &Tensor<2>, rows: &[u32]) -> Tensor<2> {
        let table_len = table.dims()[0] as u32;
        let indices = rows.iter().map(|&row| if row < table_len { row as i32 } else { 0 }).collect();
        let gathered = select_rows(table, indices, &self.device());
        let mask = rows.iter().map(|&row| f32::from(row < table_len)).collect();
        gathered * self.upload(mask, 1)
    }

    /// Copies row-major `values` to the device, as a tensor with rows of `width`.
    fn upload(&self, values: Vec<f32>, width: usize) -> Tensor<2> {
        let shape = [values.len() / width, width];
        Tensor::from_data(TensorData::new(values, shape), (&self.device(), DType::F32))
    }

    /// Copies lists to the device, so that many layers can use them.
    fn upload_row_lists(&self, lists: LatentReads) -> RowLists {
        lists.into()
    }

    /// Copies a tensor to the host, in row-major order.
    fn download(&self, x: Tensor<2>) -> Result<Vec<f32>> {
        x.into_data()
            .try_into_vec()
            .map_err(|error| Error::Internal(format!("cannot read a tensor: {error:?}")))
    }

    /// Fails if any operation since the last download could not run. A step that downloads nothing must call this.
    fn check_for_failures(&self) -> Result<()> {
        Ok(())
    }

    /// Whether [`download_top_k`](Self::download_top_k) is faster than a download of whole rows.
    fn selects_top_k(&self) -> bool {
        false
    }

    /// Edits each row of `logits`, and copies its highest to the host. Where that would not tell the sampler all
    /// that it needs, as with a NaN, the result is the whole rows as they were.
    fn download_top_k(&self, logits: Tensor<2>, request: &TopKRequest) -> Result<BatchOutput> {
        Ok(BatchOutput::TopK(select_top_k(&self.download(logits)?, request)))
    }

    /// The verdicts on the fast GPU kernels that have been wanted so far.
    fn fast_kernels(&self) -> Vec<FastKernel> {
        Vec::new()
    }

    /// The work that the CPU's thread pool has done, which on other devices is none.
    fn pool_usage(&self) -> PoolUsage {
        PoolUsage::default()
    }

    /// Creates an empty set of CUDA graphs for one model. `None` if this backend cannot capture graphs.
    fn cuda_graph_runner(&self) -> Option<Box<dyn CudaGraphRunner>> {
        None
    }
}

impl dyn Backend + '_ {
    /// Sums every `count` consecutive rows of `x`, each multiplied by `weight`.
    pub fn sum_rows(&self, x: Tensor<2>, weight: f32, count: usize) -> Tensor<2> {
        let weights = self.full([x.dims()[0], 1], weight);
        self.weighted_sum(x, weights, count)
    }

    /// A tensor whose elements are all `value`. The device fills it, so a CUDA graph can capture this.
    pub fn full(&self, shape: [usize; 2], value: f32) -> Tensor<2> {
        Tensor::full(shape, value, (&self.device(), DType::F32))
    }

    /// Gathers `rows` of `table`, all of which must be in range.
    pub fn gather(&self, table: &Tensor<2>, rows: impl Iterator<Item = usize>) -> Tensor<2> {
        select_rows(table, rows.map(|row| row as i32).collect(), &self.device())
    }
}

fn select_rows(table: &Tensor<2>, indices: Vec<i32>, device: &Device) -> Tensor<2> {
    let shape = [indices.len()];
    let indices = Tensor::<1, Int>::from_data(TensorData::new(indices, shape), device);
    table.clone().select(0, indices)
}

/// Applies QK norm as two separate operations, for backends that do not fuse it into their RoPE kernel.
pub(crate) fn apply_qk_norm(
    backend: &dyn Backend,
    [queries, keys]: [Tensor<2>; 2],
    norms: Option<HeadNorms>,
) -> [Tensor<2>; 2] {
    let Some(([query_weight, key_weight], epsilon)) = norms else { return [queries, keys] };
    [backend.rms_norm(queries, query_weight, epsilon), backend.rms_norm(keys, key_weight, epsilon)]
}
