//! SigLIP's image encoder, which takes squares of one size.

use burn::tensor::Tensor;
use hanzo_engine_kernels::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use super::pixels::{MAX_SIDE, Pixels};
use crate::backend::Backend;
use crate::models::config::{Size, activation, parse, with_defaults};
use crate::nn::{EncoderLayer, Mlp, Norm, Patches, StillWanted, Vit, head_dim};
use crate::picture::Tile;
use crate::weights::Weights;
use crate::{Error, Result};

pub(super) const GGUF_TENSORS: [(&str, &str); 11] = [
    ("v.patch_embd", "vision_model.embeddings.patch_embedding"),
    ("v.position_embd", "vision_model.embeddings.position_embedding"),
    ("v.blk.#.ln1", "vision_model.encoder.layers.#.layer_norm1"),
    ("v.blk.#.attn_q", "vision_model.encoder.layers.#.self_attn.q_proj"),
    ("v.blk.#.attn_k", "vision_model.encoder.layers.#.self_attn.k_proj"),
    ("v.blk.#.attn_v", "vision_model.encoder.layers.#.self_attn.v_proj"),
    ("v.blk.#.attn_out", "vision_model.encoder.layers.#.self_attn.out_proj"),
    ("v.blk.#.ln2", "vision_model.encoder.layers.#.layer_norm2"),
    ("v.blk.#.ffn_up", "vision_model.encoder.layers.#.mlp.fc1"),
    ("v.blk.#.ffn_down", "vision_model.encoder.layers.#.mlp.fc2"),
    ("v.post_ln", "vision_model.post_layernorm"),
];

#[derive(Deserialize)]
pub(super) struct Config {
    pub hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size,
    num_attention_heads: Size,
    pub image_size: Size,
    patch_size: Size,
    pub layer_norm_eps: f32,
    hidden_act: String,
}

pub(super) struct Siglip {
    vit: Vit,
    norm: Norm,
}

impl Config {
    /// `defaults` has those in which the model's class differs from SigLIP's own.
    pub fn new(config: &Value, defaults: Value) -> Result<Self> {
        let usual = json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
            "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
        });
        let config: Self = parse(&with_defaults(&config["vision_config"], with_defaults(&defaults, usual)))?;
        if !(config.patch_size.0..=MAX_SIDE).contains(&config.image_size.0) {
            return Err(Error::InvalidModel(format!(
                "its images must be from one patch to {MAX_SIDE} pixels wide"
            )));
        }
        config.heads_and_activation()?;
        Ok(config)
    }

    /// How many runs of `len` patches an image's side has.
    pub fn side_over(&self, len: usize) -> Result<usize> {
        let side = self.image_size.0 / self.patch_size.0;
        let uneven = || Error::InvalidModel(format!("its {side} patches a side cannot be merged by {len}"));
        side.is_multiple_of(len).then(|| side / len).ok_or_else(uneven)
    }

    fn heads_and_activation(&self) -> Result<(usize, Activation)> {
        Ok((head_dim(self.hidden_size.0, self.num_attention_heads.0)?, activation(&self.hidden_act)?))
    }
}

impl Siglip {
    pub fn load(root: &Weights, config: &Config, pixels: &Pixels, block: usize) -> Result<Self> {
        let model = root.holding("embeddings.patch_embedding.weight", "vision_model");
        let (width, side, (head_dim, activation)) =
            (config.hidden_size.0, config.side_over(1)?, config.heads_and_activation()?);
        let norm = |weights: Weights| Norm::layer(&weights, width, config.layer_norm_eps);
        let layer = |index| {
            let weights = model.at("encoder.layers").at(index);
            let (attention, widths) = (weights.at("self_attn"), [width, config.intermediate_size.0, width]);
            Ok(EncoderLayer {
                attention_norm: norm(weights.at("layer_norm1"))?,
                qkv: attention.linears(width, ["q_proj", "k_proj", "v_proj"].map(|name| (name, width)))?,
                output: attention.linear("out_proj", width, width)?,
                feed_forward_norm: norm(weights.at("layer_norm2"))?,
                feed_forward: Box::new(Mlp::load(&weights.at("mlp"), ["fc1", "fc2"], widths, activation)?),
            })
        };
        let embeddings = model.at("embeddings");
        let vit = Vit {
            patches: Patches::load(
                &embeddings.at("patch_embedding"),
                width,
                config.patch_size.0,
                1,
                pixels.levels,
            )?,
            block,
            positions: Some((embeddings.values("position_embedding.weight", &[side * side, width])?, side)),
            rotates: false,
            windows: None,
            cache_type: root.scratch_cache_type(),
            heads: config.num_attention_heads.0,
            head_dim,
            layers: (0..config.num_hidden_layers.0).map(layer).collect::<Result<_>>()?,
        };
        Ok(Self { vit, norm: norm(model.at("post_layernorm"))? })
    }

    /// Returns `[token, patch of its block, width]`.
    pub fn forward(
        &self,
        tile: &Tile,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Tensor<3>> {
        let x = self.norm.forward(self.vit.forward(tile, &[], backend, still_wanted)?.remove(0), backend);
        let [patches, width] = x.dims();
        Ok(x.reshape([tile.tokens(), patches / tile.tokens(), width]))
    }
}
