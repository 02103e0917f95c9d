//! A decoder's self-attention: grouped-query attention with rotary positions, over the paged KV cache.
//!
//! [`Attention::load`] gives the plain causal form. Each `with_` method adds one thing that some architecture does.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, HeadNorms};
use hanzo_engine_core::batch::Batch;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use crate::batch_tables::ValueTable;
use crate::kv_cache::CacheSpec;
use crate::projection_norms::ProjectionNorms;
use crate::weights::{Linear, Linears, RowSlice, Shard, Weights};
use crate::{ForwardContext, Mixer, Norm, Rope};

const MAX_HEAD_DIM: usize = 4096;

/// The number and size of an attention block's heads.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl Heads {
    pub fn new(query_heads: usize, kv_heads: usize, head_dim: usize) -> Result<Self> {
        let is_valid_dim = head_dim.is_multiple_of(2) && (2..=MAX_HEAD_DIM).contains(&head_dim);
        if !query_heads.is_multiple_of(kv_heads) || !is_valid_dim {
            return Err(Error::InvalidModel(format!(
                "{query_heads} query and {kv_heads} key heads of size {head_dim} cannot work together"
            )));
        }
        Ok(Self { query_heads, kv_heads, head_dim })
    }

    /// Plain multi-head attention: the heads divide `hidden_size`, and each has its own keys and values.
    pub fn multi_head(hidden_size: usize, heads: usize) -> Result<Self> {
        Self::new(heads, heads, head_dim(hidden_size, heads)?)
    }

    /// The width of all of a token's query heads.
    pub fn query_size(self) -> usize {
        self.query_heads * self.head_dim
    }

    /// The width of all of a token's key heads, and of all its value heads.
    pub fn kv_size(self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Where the query, key and value projections are: in three tensors, or fused in `qkv_proj`.
    pub fn qkv_slices(self, weights: &Weights) -> [RowSlice<'static>; 3] {
        if weights.has("qkv_proj.weight") {
            return RowSlice::split("qkv_proj", 1, [self.query_size(), self.kv_size(), self.kv_size()]);
        }
        [
            RowSlice::whole("q_proj", self.query_size()),
            RowSlice::whole("k_proj", self.kv_size()),
            RowSlice::whole("v_proj", self.kv_size()),
        ]
    }
}

/// The size of each of `heads` heads that divide `hidden_size`.
pub fn head_dim(hidden_size: usize, heads: usize) -> Result<usize> {
    if !hidden_size.is_multiple_of(heads) {
        return Err(Error::InvalidModel(format!(
            "a width of {hidden_size} cannot be divided among {heads} heads"
        )));
    }
    Ok(hidden_size / heads)
}

/// Sharpens attention as a sequence grows. Queries are multiplied by
/// `1 + scale × ln(1 + floor((position + position_offset) / period))`.
#[derive(Clone, Copy, PartialEq)]
pub struct AttentionTemperature {
    pub scale: f32,
    pub period: usize,
    pub position_offset: usize,
}

impl AttentionTemperature {
    pub(crate) fn factor(self, position: usize) -> f32 {
        let periods = (self.position_offset + position) / self.period;
        1.0 + self.scale * (periods as f32).ln_1p()
    }
}

pub struct Attention {
    /// The KV heads that this rank holds.
    shard: Shard,
    /// The heads of this rank only.
    heads: Heads,
    /// The size of a value head, which is at most that of a key head.
    value_dim: usize,
    qkv_proj: Linears<3>,
    /// The sigmoid of its output multiplies the heads' outputs.
    gate_proj: Option<Linear>,
    /// As `gate_proj`, but with one output for each head.
    head_gate_proj: Option<Linear>,
    o_proj: Linear,
    rope: Option<Arc<Rope>>,
    qk_norms: Option<HeadNorms>,
    projection_norms: Option<ProjectionNorms>,
    value_norm: Option<Norm>,
    params: AttentionParams,
    /// For each query head, a logit that joins the softmax and has no value.
    sinks: Option<Tensor<1>>,
    /// How many later positions a token may attend to, where the batch lets it attend to any.
    max_lookahead: usize,
    is_bidirectional: bool,
    /// Whether the window is a fixed chunk, which starts afresh at each multiple of its length, and does not slide.
    is_chunked: bool,
    temperature: Option<AttentionTemperature>,
}

impl Attention {
    /// `qkv` says where the projections are, usually as [`Heads::qkv_slices`] does. Sinks are used if the checkpoint has them.
    pub fn load(
        weights: &Weights,
        hidden_size: usize,
        heads: Heads,
        qkv: [RowSlice; 3],
        rope: Arc<Rope>,
    ) -> Result<Self> {
        Self::load_with_value_dim(weights, hidden_size, heads, heads.head_dim, qkv, rope)
    }

    /// Loads a block whose value heads may be smaller than its query and key heads. The KV cache has one head size, so
    /// the values are padded to it with zeros.
    pub fn load_with_value_dim(
        weights: &Weights,
        hidden_size: usize,
        heads: Heads,
        value_dim: usize,
        qkv: [RowSlice; 3],
        rope: Arc<Rope>,
    ) -> Result<Self> {
        if value_dim > heads.head_dim {
            return Err(Error::Unsupported(format!(
                "value heads of size {value_dim} cannot be larger than key heads of size {}",
                heads.head_dim
            )));
        }
        let attended_size = heads.query_heads * value_dim;
        let shard = weights.shard(heads.kv_heads, "o_proj", attended_size);
        let local_query_heads = shard.scaled_range(heads.query_heads);
        let local_heads =
            Heads { query_heads: local_query_heads.len(), kv_heads: shard.range.len(), ..heads };
        let qkv_proj = weights.linear_slices(hidden_size, qkv.map(|slice| slice.sharded(&shard)))?;
        let o_proj = weights.row_parallel_linear("o_proj", attended_size, hidden_size, &shard)?;
        let mut sinks = None;
        if weights.has("sinks") {
            let all = weights.values("sinks", &[heads.query_heads])?;
            sinks = Some(weights.upload(all[local_query_heads].to_vec(), 1).flatten(0, 1));
        }
        Ok(Self {
            shard,
            heads: local_heads,
            value_dim,
            qkv_proj,
            gate_proj: None,
            head_gate_proj: None,
            o_proj,
            rope: Some(rope),
            qk_norms: None,
            projection_norms: None,
            value_norm: None,
            params: AttentionParams::for_head_dim(heads.head_dim),
            sinks,
            max_lookahead: usize::MAX,
            is_bidirectional: false,
            is_chunked: false,
            temperature: None,
        })
    }

    /// Multiplies the heads' outputs by the sigmoid of a projection of the input.
    pub fn with_gate(self, weights: &Weights, hidden_size: usize, gate: RowSlice) -> Result<Self> {
        let gate_proj = weights.linear_slices(hidden_size, [gate.sharded(&self.shard)])?;
        Ok(Self { gate_proj: Some(gate_proj), ..self })
    }

    /// Multiplies each head's output by one number: the sigmoid of its row of the projection `name` of the input.
    pub fn with_head_gate(
        self,
        weights: &Weights,
        name: &str,
        hidden_size: usize,
        query_heads: usize,
    ) -> Result<Self> {
        let gate = RowSlice::whole(name, query_heads).sharded(&self.shard);
        Ok(Self { head_gate_proj: Some(weights.linear_slices(hidden_size, [gate])?), ..self })
    }

    /// Removes the rope (NoPE), so that queries and keys carry no position.
    pub fn without_rope(self) -> Self {
        Self { rope: None, ..self }
    }

    /// Applies RMS norms to each query head and each key head, before any rope.
    pub fn with_qk_norms(self, query_and_key_norms: [Norm; 2]) -> Self {
        Self { qk_norms: Some(Norm::qk_pair(query_and_key_norms)), ..self }
    }

    /// Applies the RMS norms `q_norm` and `k_norm`, each of which spans all of a token's heads, before any rope.
    pub fn with_projection_norms(self, weights: &Weights, epsilon: f32) -> Result<Self> {
        let kv_heads = self.shard.total;
        let query_heads = kv_heads * (self.heads.query_heads / self.heads.kv_heads);
        let sizes = [query_heads, kv_heads].map(|heads| heads * self.heads.head_dim);
        let norms = ProjectionNorms::load(weights, sizes, epsilon, &self.shard)?;
        Ok(Self { projection_norms: Some(norms), ..self })
    }

    /// Applies an RMS norm to each value head.
    pub fn with_value_norm(self, norm: Norm) -> Self {
        Self { value_norm: Some(norm), ..self }
    }

    /// Says whether tokens attend to later tokens too. Call it before [`Self::with_sliding_window`].
    pub fn bidirectional(self, is_bidirectional: bool) -> Self {
        Self { is_bidirectional, ..self }
    }

    /// Limits each token to the last `window` positions, its own included. In bidirectional attention a token sees that
    /// many on either side, as in transformers.
    pub fn with_sliding_window(mut self, window: Option<usize>) -> Self {
        if let Some(radius) = window
            && self.is_bidirectional
        {
            return self.with_symmetric_window(radius);
        }
        self.params.window = window;
        self
    }

    /// Limits each token to `radius` positions on either side.
    pub fn with_symmetric_window(mut self, radius: usize) -> Self {
        self.max_lookahead = radius;
        self.params.window = Some(radius + 1);
        self
    }

    /// Limits each token to its own chunk of the sequence. `chunk_size` must be a multiple of the KV block size.
    pub fn with_chunks(self, chunk_size: Option<usize>) -> Self {
        Self { is_chunked: chunk_size.is_some(), ..self.with_sliding_window(chunk_size) }
    }

    pub fn with_temperature(self, temperature: Option<AttentionTemperature>) -> Self {
        Self { temperature, ..self }
    }

    /// Replaces the softmax scale, which is `1 / sqrt(head_dim)` by default.
    pub fn with_scale(mut self, scale: f32) -> Self {
        self.params.scale = scale;
        self
    }

    /// With a cap, the scores become `cap × tanh(scores / cap)` before the softmax.
    pub fn with_soft_cap(mut self, soft_cap: Option<f32>) -> Self {
        self.params.soft_cap = soft_cap;
        self
    }

    /// The batch's sequences as the attention kernel takes them.
    fn spans<'a>(&self, context: &mut ForwardContext<'a>) -> Vec<AttentionSpan<'a>> {
        let mut spans = match self.params.window {
            Some(chunk_size) if self.is_chunked => context.tables.chunked_spans(context.batch, chunk_size),
            window => context.batch.attention_spans(window.is_some()),
        };
        for span in &mut spans {
            span.lookahead = span.lookahead.min(self.max_lookahead);
        }
        spans
    }

    /// The queries, keys and values as the attention kernel takes them.
    fn project(&self, x: Tensor<2>, context: &mut ForwardContext) -> Result<[Tensor<2>; 3]> {
        let backend = context.backend;
        let [mut queries, mut keys, mut values] = self.qkv_proj.forward_each(x);
        if let Some(norm) = &self.value_norm {
            values = norm.forward(values, backend);
        }
        if let Some(norms) = &self.projection_norms {
            [queries, keys] = norms.forward([queries, keys], &self.shard, backend)?;
        }
        if let Some(rope) = &self.rope {
            [queries, keys] =
                context.apply_rope(rope, [queries, keys], self.qk_norms.clone(), self.heads.head_dim);
        } else if let Some(([query_weight, key_weight], epsilon)) = self.qk_norms.clone() {
            queries = backend.rms_norm(queries, query_weight, epsilon);
            keys = backend.rms_norm(keys, key_weight, epsilon);
        }
        if let Some(temperature) = self.temperature {
            queries = queries * context.values(ValueTable::Temperature(temperature));
        }
        Ok([queries, keys, resize_heads(values, self.value_dim, self.heads.head_dim, backend)])
    }
}

impl Mixer for Attention {
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let backend = context.backend;
        let qkv = self.project(x.clone(), context)?;
        let spans = self.spans(context);
        let kv_cache = context.cache.kv_cache(layer);
        let mut attended = kv_cache.write_and_attend(&spans, qkv, self.params, self.sinks.clone());
        if let Some(head_gate_proj) = &self.head_gate_proj {
            let gates = backend.activate(Activation::Sigmoid, head_gate_proj.forward(x.clone()), None);
            let [tokens, heads] = gates.dims();
            let by_head = attended.reshape([tokens * heads, self.heads.head_dim]);
            let gated = by_head * gates.reshape([tokens * heads, 1]);
            attended = gated.reshape([tokens, self.heads.query_size()]);
        }

        let attended = resize_heads(attended, self.heads.head_dim, self.value_dim, backend);
        let output = match &self.gate_proj {
            Some(gate) => {
                self.o_proj.forward_activated(Activation::Sigmoid, gate.forward(x), Some(attended), backend)
            }
            None => self.o_proj.forward(attended),
        };
        self.shard.all_reduce(output, backend)
    }

    fn write_cache(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<()> {
        let [_, keys, values] = self.project(x, context)?;
        let spans = self.spans(context);
        context.cache.kv_cache(layer).write(&spans, [keys, values]);
        Ok(())
    }

    fn cache_spec(&self) -> CacheSpec {
        let Heads { kv_heads, head_dim, .. } = self.heads;
        CacheSpec::Attention { kv_heads, head_dim, window: self.params.window }
    }
}

/// Cuts each head of `x` to `new_dim` elements, or pads it with zeros.
fn resize_heads(x: Tensor<2>, head_dim: usize, new_dim: usize, backend: &dyn Backend) -> Tensor<2> {
    if new_dim == head_dim {
        return x;
    }
    let [tokens, width] = x.dims();
    let heads = width / head_dim;
    let by_head = x.reshape([tokens * heads, head_dim]);
    let resized = if new_dim < head_dim {
        by_head.narrow(1, 0, new_dim)
    } else {
        Tensor::cat(vec![by_head, backend.full([tokens * heads, new_dim - head_dim], 0.0)], 1)
    };
    resized.reshape([tokens, heads * new_dim])
}

/// The batch's spans, for a layer that attends within chunks.
pub(crate) fn chunked_spans(batch: &Batch, chunk_size: usize) -> Vec<AttentionSpan<'_>> {
    batch.attention_spans(true).into_iter().flat_map(|span| split_into_chunks(span, chunk_size)).collect()
}

/// Presents each chunk that a span touches as a sequence of its own, whose block table starts at the chunk's start.
fn split_into_chunks(span: AttentionSpan<'_>, chunk_size: usize) -> impl Iterator<Item = AttentionSpan<'_>> {
    let span_end = span.start + span.len;
    let first_chunk_start = span.start / chunk_size * chunk_size;
    (first_chunk_start..span_end).step_by(chunk_size).map(move |chunk_start| {
        let start = span.start.max(chunk_start);
        let end = span_end.min(chunk_start + chunk_size);
        let block_table = &span.block_table[chunk_start / KV_BLOCK_SIZE..];
        AttentionSpan { start: start - chunk_start, len: end - start, block_table, ..span }
    })
}
