//! Llama, and the assembly that its near relatives share.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::config::{Size, parse};
use super::{Architecture, Assemble, gguf};
use crate::nn::{Attention, Decoder, GatedMlp, Heads, Layer, RmsNorm, Rope, RopeConfig};
use crate::weights::{Linear, Weights};
use crate::{Error, Result};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "llama",
    class: "LlamaForCausalLM",
    gguf: gguf::Mapping { name: "llama", interleaves_rope: true },
    configure: |config| Ok(Llama::new(config)?.assemble(|attention, _, _| Ok(attention))),
};

#[derive(Deserialize)]
struct Config {
    vocab_size: Size,
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size,
    num_attention_heads: Size,
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
    rotary_dim: Option<Size>,
    max_position_embeddings: Option<Size>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeConfig>,
    rope_parameters: Option<RopeConfig>,
    tie_word_embeddings: Option<bool>,
}

pub(super) struct Llama {
    config: Config,
    heads: Heads,
    rope: Arc<Rope>,
    pub epsilon: f32,
}

impl Llama {
    pub fn new(config: &Value) -> Result<Self> {
        let config: Config = parse(config)?;
        let queries = config.num_attention_heads.0;
        let keys = config.num_key_value_heads.map_or(queries, |keys| keys.0);
        let dim = config.head_dim.map_or(config.hidden_size.0 / queries, |dim| dim.0);
        if !queries.is_multiple_of(keys) || !dim.is_multiple_of(2) || !(2..=4096).contains(&dim) {
            return Err(Error::InvalidModel(format!(
                "{queries} query and {keys} key heads of size {dim} cannot work together"
            )));
        }
        if config.rotary_dim.is_some_and(|rotary| rotary.0 != dim) {
            return Err(Error::Unsupported(
                "this architecture is supported only with whole heads rotated".into(),
            ));
        }
        if let Some(activation) =
            config.hidden_act.as_deref().filter(|name| !["silu", "swish"].contains(name))
        {
            return Err(Error::Unsupported(format!(
                "this architecture is supported with `silu`, not `{activation}`"
            )));
        }
        let scaling = config.rope_scaling.clone().or(config.rope_parameters.clone()).unwrap_or_default();
        let nested_theta =
            scaling.rope_theta.or(config.rope_parameters.as_ref().and_then(|rope| rope.rope_theta));
        let theta = nested_theta.or(config.rope_theta).unwrap_or(10_000.0);
        let rope =
            Rope::new(&scaling, theta, dim, config.max_position_embeddings.map_or(2048, |length| length.0))?;
        Ok(Self {
            heads: Heads { queries, keys, dim },
            rope: Arc::new(rope),
            epsilon: config.rms_norm_eps.unwrap_or(1e-6),
            config,
        })
    }

    /// `adapt` is given each layer's attention, with its weights and the layer's index.
    pub fn assemble(
        self,
        adapt: impl Fn(Attention, &Weights, usize) -> Result<Attention> + 'static,
    ) -> Assemble {
        Box::new(move |root| {
            let (model, hidden, vocab_size) =
                (root.at("model"), self.config.hidden_size.0, self.config.vocab_size.0);
            let norm = |weights: Weights| RmsNorm::load(&weights, hidden, self.epsilon);
            let layer = |index| {
                let weights = model.at("layers").at(index);
                let attention =
                    Attention::load(&weights.at("self_attn"), hidden, self.heads, Arc::clone(&self.rope))?;
                Ok(Layer {
                    mixer_norm: norm(weights.at("input_layernorm"))?,
                    mixer: Box::new(adapt(attention, &weights.at("self_attn"), index)?),
                    feed_forward_norm: norm(weights.at("post_attention_layernorm"))?,
                    feed_forward: Box::new(GatedMlp::load(
                        &weights.at("mlp"),
                        hidden,
                        self.config.intermediate_size.0,
                    )?),
                })
            };
            // The largest matrices go first, while there is most room for their mapped originals.
            let (embedding, head) = self.embedding_and_head(root)?;
            let layers = (0..self.config.num_hidden_layers.0).map(layer).collect::<Result<_>>()?;
            let context_length = self.rope.context_length;
            Ok(Decoder { vocab_size, context_length, embedding, layers, norm: norm(model.at("norm"))?, head })
        })
    }

    /// A stored head is used whatever the config says, unless it only repeats the embedding.
    fn embedding_and_head(&self, root: &Weights) -> Result<(Linear, Linear)> {
        let load = |name| root.linear(name, self.config.hidden_size.0, self.config.vocab_size.0);
        let tied = match root.has("lm_head.weight") {
            true => root.are_copies("lm_head.weight", "model.embed_tokens.weight")?,
            false => self.config.tie_word_embeddings != Some(false),
        };
        let embedding = load("model.embed_tokens")?;
        Ok((embedding.clone(), if tied { embedding } else { load("lm_head")? }))
    }
}
