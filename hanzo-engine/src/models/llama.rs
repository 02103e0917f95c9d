//! Llama, and the assembly that its near relatives share.

use std::sync::Arc;

use hanzo_engine_kernels::Activation;
use serde::Deserialize;
use serde_json::Value;

use super::config::{Size, activation, parse};
use super::{Architecture, Assemble, Task, gguf};
use crate::nn::{Attention, Decoder, GatedMlp, Heads, Layer, Mlp, Network, Norm, Rope, RopeConfig};
use crate::weights::{Linear, Weights};
use crate::{Error, Result};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "llama",
    class: "LlamaForCausalLM",
    gguf: gguf::Mapping { interleaves_rope: true, ..gguf::Mapping::decoder(&["llama"]) },
    configure: |config| Ok(Llama::new(config)?.assemble(|llama, layer, _| llama.attention(layer, false))),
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
    activation: Activation,
    pub variation: Variation,
}

/// What a relative may change outside its layers.
#[derive(Clone, Copy, Default)]
pub(super) struct Variation {
    /// Is added to the stored weights of each norm.
    pub norm_offset: f32,
    /// Whether embeddings are multiplied by the root of their width.
    pub scales_embedding: bool,
    pub is_bidirectional: bool,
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
        let scaling = config.rope_scaling.clone().or(config.rope_parameters.clone()).unwrap_or_default();
        let nested_theta =
            scaling.rope_theta.or(config.rope_parameters.as_ref().and_then(|rope| rope.rope_theta));
        let theta = nested_theta.or(config.rope_theta).unwrap_or(10_000.0);
        let rope =
            Rope::new(&scaling, theta, dim, config.max_position_embeddings.map_or(2048, |length| length.0))?;
        Ok(Self {
            heads: Heads { queries, keys, dim },
            rope: Arc::new(rope),
            activation: activation(config.hidden_act.as_deref().unwrap_or("silu"))?,
            variation: Variation::default(),
            config,
        })
    }

    pub fn width(&self) -> usize {
        self.config.hidden_size.0
    }

    pub fn norm(&self, weights: &Weights, len: usize) -> Result<Norm> {
        Ok(Norm::rms(weights, len, self.config.rms_norm_eps.unwrap_or(1e-6))?
            .offset_by(self.variation.norm_offset))
    }

    /// The attention of a layer, with norms on its query and key heads if `normalized`.
    pub fn attention(&self, layer: &Weights, normalized: bool) -> Result<Attention> {
        let weights = layer.at("self_attn");
        let attention = Attention::load(&weights, self.width(), self.heads, Arc::clone(&self.rope))?;
        match normalized {
            true => attention.with_qk_norms(&weights, |weights, len| self.norm(weights, len)),
            false => Ok(attention),
        }
    }

    pub fn mlp(&self, layer: &Weights) -> Result<GatedMlp> {
        GatedMlp::load(&layer.at("mlp"), self.width(), self.config.intermediate_size.0, self.activation)
    }

    /// Llama's layers, each with the attention that is made from its weights and its index.
    pub fn assemble(
        self,
        attention: impl Fn(&Self, &Weights, usize) -> Result<Attention> + 'static,
    ) -> Assemble {
        self.assemble_from(move |llama, weights, index| {
            Ok(Layer {
                mixer_norm: llama.norm(&weights.at("input_layernorm"), llama.width())?,
                mixer: Box::new(attention(llama, weights, index)?),
                feed_forward_norm: llama.norm(&weights.at("post_attention_layernorm"), llama.width())?,
                feed_forward: Box::new(llama.mlp(weights)?),
            })
        })
    }

    pub fn assemble_from(
        self,
        layer: impl Fn(&Self, &Weights, usize) -> Result<Layer> + 'static,
    ) -> Assemble {
        Box::new(move |root, task| {
            let (model, width) = (root.holding("embed_tokens.weight", "model"), self.width());
            // The largest matrices go first, while there is most room for their mapped originals.
            let embedding = model.linear("embed_tokens", width, self.config.vocab_size.0)?;
            let head = match task {
                Task::Generate => self.language_head(root, &model, &embedding)?.into(),
                Task::Embed => Mlp::default(),
                Task::Classify { labels } => root.linear("score", width, labels)?.into(),
            };
            let layers = (0..self.config.num_hidden_layers.0)
                .map(|index| layer(&self, &model.at("layers").at(index), index));
            let decoder = Decoder {
                embedding,
                embedding_scale: self.variation.scales_embedding.then(|| (width as f32).sqrt()),
                layers: layers.collect::<Result<_>>()?,
                norm: self.norm(&model.at("norm"), width)?,
            };
            Ok(Network {
                stack: Box::new(decoder),
                head,
                vocab_size: self.config.vocab_size.0,
                width,
                context_length: self.rope.context_length,
                is_bidirectional: self.variation.is_bidirectional,
            })
        })
    }

    /// A stored head is used whatever the config says, unless it only repeats the embedding.
    fn language_head(&self, root: &Weights, model: &Weights, embedding: &Linear) -> Result<Linear> {
        let outer =
            if root.has("language_model.lm_head.weight") { root.at("language_model") } else { root.clone() };
        let tied = match outer.has("lm_head.weight") {
            true => outer.are_copies("lm_head.weight", model, "embed_tokens.weight")?,
            false => self.config.tie_word_embeddings != Some(false),
        };
        if tied {
            Ok(embedding.clone())
        } else {
            outer.linear("lm_head", self.width(), self.config.vocab_size.0)
        }
    }
}
