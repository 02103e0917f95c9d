//! Gemma 4's assistant: a draft head that is published as a checkpoint of its own.
//!
//! It is a few narrow Gemma 4 layers that have no keys or values. Each attends to the KV cache of the model's last layer
//! of the same type, so the assistant keeps no cache and never reads a prompt.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    DecoderLayer, DraftHead, DraftOutput, ForwardContext, Heads, LanguageModel, LoadDraftHead, Norm,
    top_k_indices,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{Family, Gemma4Config};
use crate::config::{Dimension, parse, with_defaults};
use crate::text::gemma3n::{AttentionConfig, KvSource};

const TOKEN_ORDERING: &str = "masked_embedding.token_ordering";

#[derive(Deserialize)]
struct Config {
    /// The hidden size of the model that it drafts for.
    backbone_hidden_size: Dimension,
    use_ordered_embeddings: bool,
    num_centroids: Dimension,
    centroid_intermediate_top_k: Dimension,
}

struct Assistant {
    /// Reads the model's embedding of a token, and then the state before it.
    pre_projection: Linear,
    layers: Vec<DecoderLayer>,
    final_norm: Norm,
    /// Gives the next state.
    post_projection: Linear,
    lm_head: Linear,
    clusters: Option<TokenClusters>,
}

/// The vocabulary in clusters of one size. Only the tokens of the likeliest few are given logits.
struct TokenClusters {
    centroids: Linear,
    /// The tokens of each cluster in turn.
    tokens: Vec<u32>,
    count: usize,
    top_k: usize,
}

pub(super) fn configure(config: &Value, family: Family) -> Result<LoadDraftHead> {
    let defaults = json!({
        "backbone_hidden_size": if family == Family::Unified { 3840 } else { 1536 },
        "use_ordered_embeddings": false, "num_centroids": 2048, "centroid_intermediate_top_k": 32,
    });
    let mut json = with_defaults(config, defaults);
    // Its layers share the model's KV caches, and not each other's.
    json["num_kv_shared_layers"] = json!(0);
    let config: Config = parse(&json)?;
    let text = Gemma4Config::new(&json, family)?;
    Ok(Box::new(move |root, model| Ok(Box::new(Assistant::load(&config, &text, root, model)?))))
}

pub(super) fn adapt_tensors(mut tensors: Tensors) -> Result<Tensors> {
    if let Some(ordering) = tensors.remove(TOKEN_ORDERING) {
        tensors.insert(TOKEN_ORDERING.into(), ordering.integers_as_floats());
    }
    // Its own embedding serves only as its head.
    if let Some(embedding) = tensors.remove("model.embed_tokens.weight") {
        tensors.entry("lm_head.weight".into()).or_insert(embedding);
    }
    Ok(tensors)
}

impl Assistant {
    fn load(config: &Config, text: &Gemma4Config, root: &Weights, model: &LanguageModel) -> Result<Self> {
        let decoder = &text.decoder;
        let state_size = config.backbone_hidden_size.0;
        if (state_size, decoder.vocab_size) != (model.hidden_size, model.vocab_size) {
            return Err(made_for_another_model(format!(
                "a width of {state_size} and {} tokens, and this has {} and {}",
                decoder.vocab_size, model.hidden_size, model.vocab_size
            )));
        }
        let caches = model.backbone.cache_specs();
        let mut layers = Vec::new();
        for index in 0..decoder.num_layers {
            let weights = root.at("model.layers").at(index);
            let attention = reading_model_cache(text.attention(index)?, &caches)?;
            layers.push(text.layer_with(&weights, index, attention, weights.scalar("layer_scalar")?)?);
        }
        let clusters = config.use_ordered_embeddings.then(|| TokenClusters::load(config, text, root));
        Ok(Self {
            pre_projection: root.linear("pre_projection", 2 * state_size, decoder.hidden_size)?,
            layers,
            final_norm: decoder.norm(root, "model.norm")?,
            post_projection: root.linear("post_projection", decoder.hidden_size, state_size)?,
            lm_head: root.linear("lm_head", decoder.hidden_size, decoder.vocab_size)?,
            clusters: clusters.transpose()?,
        })
    }
}

/// Points a layer's attention at the last of the model's `caches` that is of its type.
fn reading_model_cache(own: AttentionConfig, caches: &[CacheSpec]) -> Result<AttentionConfig> {
    for (layer, cache) in caches.iter().enumerate().rev() {
        if let &CacheSpec::Attention { kv_heads, head_dim, window } = cache
            && window.is_some() == own.window.is_some()
            && head_dim == own.heads.head_dim
        {
            return Ok(AttentionConfig {
                heads: Heads::new(own.heads.query_heads, kv_heads, head_dim)?,
                // A window counts the query's own position, which has no key yet.
                window: window.map(|window| window.saturating_sub(1).max(1)),
                kv_source: KvSource::TargetLayer(layer),
                ..own
            });
        }
    }
    let kind = if own.window.is_some() { "sliding" } else { "full" };
    Err(made_for_another_model(format!("{kind} attention with heads of {}", own.heads.head_dim)))
}

fn made_for_another_model(having: String) -> Error {
    Error::argument("draft_model", format!("this assistant was made for a Gemma 4 that has {having}"))
}

impl DraftHead for Assistant {
    fn cache_specs(&self) -> Vec<CacheSpec> {
        Vec::new()
    }

    fn forward(
        &self,
        model: &LanguageModel,
        states: Tensor<2>,
        context: &mut ForwardContext,
    ) -> Result<DraftOutput> {
        let backend = context.backend;
        let embeddings = model.backbone.embed_tokens(context)?;
        let mut x = self.pre_projection.forward(Tensor::cat(vec![embeddings, states], 1));
        for (index, layer) in self.layers.iter().enumerate() {
            let Some(output) = layer.forward_outputs(x, index, context)? else {
                return Ok(DraftOutput::default());
            };
            x = output;
        }
        let hidden = self.final_norm.forward(x, backend);
        let logits = match &self.clusters {
            Some(clusters) => clusters.logits(&self.lm_head, &hidden, backend)?,
            None => backend.download(self.lm_head.forward(hidden.clone()))?,
        };
        Ok(DraftOutput { logits, states: backend.download(self.post_projection.forward(hidden))? })
    }
}

impl TokenClusters {
    fn load(config: &Config, text: &Gemma4Config, root: &Weights) -> Result<Self> {
        let vocab_size = text.decoder.vocab_size;
        let count = config.num_centroids.0;
        if !vocab_size.is_multiple_of(count) {
            return Err(Error::InvalidModel(format!(
                "its {vocab_size} tokens cannot form {count} equal clusters"
            )));
        }
        let tokens = root.values(TOKEN_ORDERING, &[vocab_size])?;
        if let Some(token) = tokens.iter().find(|token| !(0.0..vocab_size as f32).contains(*token)) {
            return Err(Error::InvalidModel(format!(
                "its `token_ordering` has {token}, which is not a token"
            )));
        }
        Ok(Self {
            centroids: root.linear("masked_embedding.centroids", text.decoder.hidden_size, count)?,
            tokens: tokens.into_iter().map(|token| token as u32).collect(),
            count,
            top_k: config.centroid_intermediate_top_k.0,
        })
    }

    /// A row over the whole vocabulary for each row of `hidden`. The tokens of other clusters have minus infinity.
    fn logits(&self, lm_head: &Linear, hidden: &Tensor<2>, backend: &dyn Backend) -> Result<Vec<f32>> {
        let vocab_size = self.tokens.len();
        let cluster_size = vocab_size / self.count;
        let scores = backend.download(self.centroids.forward(hidden.clone()))?;
        let mut logits = vec![f32::NEG_INFINITY; hidden.dims()[0] * vocab_size];
        for (row, scores) in scores.chunks_exact(self.count).enumerate() {
            let mut tokens = Vec::new();
            for cluster in top_k_indices(scores, self.top_k) {
                tokens.extend_from_slice(&self.tokens[cluster * cluster_size..][..cluster_size]);
            }
            let products = lm_head.embed(&tokens) * backend.gather(hidden, std::iter::once(row));
            for (token, logit) in tokens.into_iter().zip(backend.download(products.sum_dim(1))?) {
                logits[row * vocab_size + token as usize] = logit;
            }
        }
        Ok(logits)
    }
}
