//! The attention of Gemma 3n and Gemma 4. It normalizes values as well as queries and keys, and does not scale its
//! scores. A layer may take its values from its keys' projection, or read an earlier layer's KV cache.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::HeadNorms;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::AttentionParams;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, Linears, Shard, Weights};
use hanzo_engine_layers::{ForwardContext, Heads, Mixer, Norm, Rope};
use hanzo_engine_types::AttentionSpan;

use crate::decoder::DecoderConfig;

/// The settings of one layer's attention.
pub(crate) struct AttentionConfig {
    pub heads: Heads,
    pub rope: Arc<Rope>,
    pub window: Option<usize>,
    /// How many later positions a token may attend to, where the batch lets it attend to any.
    pub max_lookahead: usize,
    pub kv_source: KvSource,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy)]
pub(crate) enum KvSource {
    /// Each has a projection.
    Projections,
    /// The keys' projection gives both.
    KeyProjection,
    /// The KV cache of this earlier layer.
    Layer(usize),
    /// For a draft head, the KV cache of this layer of its model. That ends just before the position of each query.
    TargetLayer(usize),
}

pub(crate) struct Attention {
    /// The KV heads that this rank holds.
    shard: Shard,
    /// The heads of this rank only.
    heads: Heads,
    projections: Projections,
    qk_norms: HeadNorms,
    value_norm: Norm,
    rope: Arc<Rope>,
    params: AttentionParams,
    max_lookahead: usize,
    o_proj: Linear,
}

enum Projections {
    Qkv(Linears<3>),
    Qk(Linears<2>),
    /// The source layer's keys end `lag` positions before the queries.
    Q {
        q_proj: Linear,
        source_layer: usize,
        lag: usize,
    },
}

impl Attention {
    /// `weights` is the layer's `self_attn`.
    pub fn load(decoder: &DecoderConfig, weights: &Weights, config: AttentionConfig) -> Result<Self> {
        let AttentionConfig { heads, rope, window, max_lookahead, kv_source } = config;
        let hidden_size = decoder.hidden_size;
        let shard = weights.shard(heads.kv_heads, "o_proj", heads.query_size());
        let query_heads = shard.scaled_range(heads.query_heads).len();

        let [q, k, v] = heads.qkv_slices(weights).map(|slice| slice.sharded(&shard));
        let projections = match kv_source {
            KvSource::Projections => Projections::Qkv(weights.linear_slices(hidden_size, [q, k, v])?),
            KvSource::KeyProjection => Projections::Qk(weights.linear_slices(hidden_size, [q, k])?),
            KvSource::Layer(source_layer) | KvSource::TargetLayer(source_layer) => {
                let lag = usize::from(matches!(kv_source, KvSource::TargetLayer(_)));
                Projections::Q { q_proj: weights.linear_slices(hidden_size, [q])?, source_layer, lag }
            }
        };
        // The rope's kernel takes a norm for the keys even where there are none.
        let lacks_key_norm = matches!(projections, Projections::Q { .. }) && !weights.has("k_norm.weight");
        let key_norm_name = if lacks_key_norm { "q_norm" } else { "k_norm" };
        let head_norm = |name| decoder.norm_of_size(weights, name, heads.head_dim);
        Ok(Self {
            heads: Heads { query_heads, kv_heads: shard.range.len(), ..heads },
            projections,
            qk_norms: Norm::qk_pair([head_norm("q_norm")?, head_norm(key_norm_name)?]),
            value_norm: Norm::rms_constant(weights, heads.head_dim, 1.0, decoder.norm_eps()),
            rope,
            params: AttentionParams { scale: 1.0, window, ..AttentionParams::for_head_dim(heads.head_dim) },
            max_lookahead,
            o_proj: weights.row_parallel_linear("o_proj", heads.query_size(), hidden_size, &shard)?,
            shard,
        })
    }

    fn spans<'a>(&self, context: &ForwardContext<'a>) -> Vec<AttentionSpan<'a>> {
        let mut spans = context.batch.attention_spans(self.params.window.is_some());
        for span in &mut spans {
            span.lookahead = span.lookahead.min(self.max_lookahead);
        }
        spans
    }

    fn write_and_attend(
        &self,
        [queries, keys, values]: [Tensor<2>; 3],
        layer: usize,
        context: &mut ForwardContext,
    ) -> Tensor<2> {
        let norms = Some(self.qk_norms.clone());
        let [queries, keys] = context.apply_rope(&self.rope, [queries, keys], norms, self.heads.head_dim);
        let values = self.value_norm.forward(values, context.backend);
        let spans = self.spans(context);
        context.cache.kv_cache(layer).write_and_attend(&spans, [queries, keys, values], self.params, None)
    }

    /// Attends to another layer's cache. `queries` has a row for each token of the batch, or only for each output.
    fn attend_to_layer(
        &self,
        queries: Tensor<2>,
        source_layer: usize,
        lag: usize,
        context: &mut ForwardContext,
    ) -> Tensor<2> {
        let backend = context.backend;
        let mut spans = self.spans(context);
        let mut rope_table = context.rope_table(&self.rope);
        if queries.dims()[0] < context.batch.tokens.len() {
            let output_rows = context.batch.output_rows();
            spans = spans_of_outputs(spans, &output_rows);
            rope_table = backend.gather(&rope_table, output_rows.into_iter());
        }
        for span in &mut spans {
            span.start -= lag;
        }
        // The rope's kernel takes keys too, so one query head stands in for them.
        let head_dim = self.heads.head_dim;
        let unused_keys = queries.clone().narrow(1, 0, head_dim);
        let [queries, _] =
            backend.apply_rope([queries, unused_keys], Some(self.qk_norms.clone()), rope_table, head_dim);

        // The source layer may be on another device.
        let queries = queries.to_device(&context.layer_backend(source_layer).device());
        let attended =
            context.cache.kv_cache(source_layer).paged_attention(&spans, queries, self.params, None);
        attended.to_device(&backend.device())
    }
}

impl Mixer for Attention {
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let attended = match &self.projections {
            Projections::Qkv(qkv_proj) => self.write_and_attend(qkv_proj.forward_each(x), layer, context),
            Projections::Qk(qk_proj) => {
                let [queries, keys] = qk_proj.forward_each(x);
                self.write_and_attend([queries, keys.clone(), keys], layer, context)
            }
            Projections::Q { q_proj, source_layer, lag } => {
                self.attend_to_layer(q_proj.forward(x), *source_layer, *lag, context)
            }
        };
        self.shard.all_reduce(self.o_proj.forward(attended), context.backend)
    }

    fn cache_spec(&self) -> CacheSpec {
        if matches!(self.projections, Projections::Q { .. }) {
            return CacheSpec::Shared;
        }
        let Heads { kv_heads, head_dim, .. } = self.heads;
        CacheSpec::Attention { kv_heads, head_dim, window: self.params.window }
    }
}

/// Cuts `spans` down to the tokens at `output_rows`, which are the last ones of their sequences.
fn spans_of_outputs<'a>(spans: Vec<AttentionSpan<'a>>, mut output_rows: &[usize]) -> Vec<AttentionSpan<'a>> {
    let mut kept = Vec::new();
    let mut end_row = 0;
    for span in spans {
        end_row += span.len;
        let len = output_rows.partition_point(|&row| row < end_row);
        output_rows = &output_rows[len..];
        if len > 0 {
            kept.push(AttentionSpan { start: span.start + span.len - len, len, ..span });
        }
    }
    kept
}
