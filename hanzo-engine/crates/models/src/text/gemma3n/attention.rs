//! Gemma 3n's attention. It normalizes values as well as queries and keys, does not scale its scores, and in the last
//! layers reads an earlier layer's KV cache.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::HeadNorms;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::AttentionParams;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, Linears, Weights};
use hanzo_engine_layers::{ForwardContext, Heads, Norm, Rope};

use super::config::Gemma3nConfig;

pub(super) struct Attention {
    heads: Heads,
    q_proj: Linear,
    /// `None` in a layer that reads another's keys and values.
    kv: Option<KvProjection>,
    /// The layer whose KV cache this one attends to.
    kv_source: usize,
    qk_norms: HeadNorms,
    rope: Arc<Rope>,
    params: AttentionParams,
    o_proj: Linear,
}

struct KvProjection {
    kv_proj: Linears<2>,
    value_norm: Norm,
}

impl Attention {
    pub fn load(config: &Gemma3nConfig, weights: &Weights, layer: usize) -> Result<Self> {
        let decoder = &config.decoder;
        let heads = decoder.heads;
        let kv_source = config.kv_source(layer)?;
        let mut kv = None;
        if kv_source == layer {
            kv = Some(KvProjection {
                kv_proj: weights.linears(
                    decoder.hidden_size,
                    [("k_proj", heads.kv_size()), ("v_proj", heads.kv_size())],
                )?,
                value_norm: Norm::rms_constant(weights, heads.head_dim, 1.0, decoder.norm_eps()),
            });
        }
        // The rope's kernel takes a norm for the keys even where there are none.
        let key_norm_name = if kv.is_some() { "k_norm" } else { "q_norm" };
        let head_norm = |name| decoder.norm_of_size(weights, name, heads.head_dim);
        Ok(Self {
            heads,
            q_proj: weights.linear("q_proj", decoder.hidden_size, heads.query_size())?,
            kv,
            kv_source,
            qk_norms: Norm::qk_pair([head_norm("q_norm")?, head_norm(key_norm_name)?]),
            rope: config.rope(layer),
            params: AttentionParams { scale: 1.0, window: config.window(layer), soft_cap: None },
            o_proj: weights.linear("o_proj", heads.query_size(), decoder.hidden_size)?,
        })
    }

    pub fn cache_spec(&self) -> CacheSpec {
        if self.kv.is_none() {
            return CacheSpec::Shared;
        }
        let Heads { kv_heads, head_dim, .. } = self.heads;
        CacheSpec::Attention { kv_heads, head_dim, window: self.params.window }
    }

    pub fn forward(&self, x: Tensor<2>, context: &mut ForwardContext) -> Tensor<2> {
        let backend = context.backend;
        let spans = context.batch.attention_spans(self.params.window.is_some());
        let queries = self.q_proj.forward(x.clone());
        let attended = if let Some(KvProjection { kv_proj, value_norm }) = &self.kv {
            let [keys, values] = kv_proj.forward_each(x);
            let [queries, keys] = self.normalize_and_rotate([queries, keys], context);
            let values = value_norm.forward(values, backend);
            context.cache.kv_cache(self.kv_source).write_and_attend(
                &spans,
                [queries, keys, values],
                self.params,
                None,
            )
        } else {
            // The rope's kernel takes keys too, so one query head stands in for them.
            let unused_keys = queries.clone().narrow(1, 0, self.heads.head_dim);
            let [queries, _] = self.normalize_and_rotate([queries, unused_keys], context);
            // The source layer may be on another device.
            let queries = queries.to_device(&context.layer_backend(self.kv_source).device());
            let attended =
                context.cache.kv_cache(self.kv_source).paged_attention(&spans, queries, self.params, None);
            attended.to_device(&backend.device())
        };
        self.o_proj.forward(attended)
    }

    fn normalize_and_rotate(
        &self,
        queries_and_keys: [Tensor<2>; 2],
        context: &mut ForwardContext,
    ) -> [Tensor<2>; 2] {
        context.apply_rope(&self.rope, queries_and_keys, Some(self.qk_norms.clone()), self.heads.head_dim)
    }
}
