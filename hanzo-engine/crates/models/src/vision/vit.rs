//! The config of a vision transformer that was trained on square images, as CLIP, SigLIP and their relatives have it.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{EncoderConfig, Heads, Norm, PatchEmbedding, block_order};
use serde::Deserialize;
use serde_json::{Value, json};

use super::image_processing::{MAX_SIDE, PixelTransform};
use super::keys::VISION_CONFIG;
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::settings::KeySet;

pub(super) const KEYS: KeySet = KeySet {
    read: "hidden_size intermediate_size num_hidden_layers num_attention_heads image_size patch_size layer_norm_eps
        hidden_act",
    // These are for the pooling heads, which are not run.
    harmless: "projection_dim vision_use_head",
    fixed: "num_channels=3",
    ..VISION_CONFIG
};

#[derive(Deserialize)]
struct VisionConfig {
    hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    image_size: Dimension,
    patch_size: Dimension,
    layer_norm_eps: f32,
    hidden_act: String,
}

#[derive(Clone, Copy)]
pub(super) struct VitConfig {
    pub encoder: EncoderConfig,
    /// The side of the images that the encoder was trained on, in pixels.
    pub image_size: usize,
    pub patch_size: usize,
}

impl VitConfig {
    /// Reads the model's `vision_config`. `defaults` has the values in which its class differs from SigLIP's.
    pub fn new(config: &Value, defaults: Value) -> Result<Self> {
        let siglip_defaults = json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
            "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
        });
        let defaults = with_defaults(&defaults, siglip_defaults);
        let vision: VisionConfig = parse(&with_defaults(&config["vision_config"], defaults))?;
        if !(vision.patch_size.0..=MAX_SIDE).contains(&vision.image_size.0) {
            return Err(Error::InvalidModel(format!(
                "its images must be from one patch to {MAX_SIDE} pixels wide"
            )));
        }
        // Fails if the heads do not divide the hidden size.
        Heads::multi_head(vision.hidden_size.0, vision.num_attention_heads.0)?;
        let encoder = EncoderConfig {
            hidden_size: vision.hidden_size.0,
            intermediate_size: vision.intermediate_size.0,
            layers: vision.num_hidden_layers.0,
            heads: vision.num_attention_heads.0,
            epsilon: vision.layer_norm_eps,
            activation: activation(&vision.hidden_act)?,
        };
        Ok(Self { encoder, image_size: vision.image_size.0, patch_size: vision.patch_size.0 })
    }

    /// Like [`Self::new`], where `defaults` has the values in which the class differs from CLIP's.
    pub fn with_clip_defaults(config: &Value, defaults: Value) -> Result<Self> {
        let clip_defaults = json!({"patch_size": 32, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"});
        Self::new(config, with_defaults(&defaults, clip_defaults))
    }

    /// Drops the layers after the one that gives the image features. `stated` indexes transformers' `hidden_states`, in
    /// which 0 is the embeddings and -1 is the last layer's output.
    pub fn with_feature_layer(mut self, stated: &Value, default: i64) -> Result<Self> {
        let num_states = self.encoder.layers as i64 + 1;
        let index = if stated.is_null() { Some(default) } else { stated.as_i64() };
        let Some(index) = index.filter(|index| (-num_states..num_states).contains(index)) else {
            return Err(Error::Unsupported(format!(
                "its image features must be those of one layer, not {stated}"
            )));
        };
        self.encoder.layers = index.rem_euclid(num_states) as usize;
        Ok(self)
    }

    pub fn hidden_size(&self) -> usize {
        self.encoder.hidden_size
    }

    pub fn patches_per_side(&self) -> usize {
        self.image_size / self.patch_size
    }

    /// The tokens along a side when each square of `merge_size` patches a side becomes one.
    pub fn merged_side(&self, merge_size: usize) -> Result<usize> {
        let side = self.patches_per_side();
        if !side.is_multiple_of(merge_size) {
            return Err(Error::InvalidModel(format!(
                "its {side} patches a side cannot be merged by {merge_size}"
            )));
        }
        Ok(side / merge_size)
    }

    pub fn load_patch_embedding(
        &self,
        weights: &Weights,
        transform: &PixelTransform,
    ) -> Result<PatchEmbedding> {
        PatchEmbedding::load(weights, self.hidden_size(), self.patch_size, 1, transform.normalization)
    }

    pub fn load_layer_norm(&self, weights: &Weights) -> Result<Norm> {
        Norm::layer(weights, self.hidden_size(), self.encoder.epsilon)
    }
}

/// The base of a vision encoder's 2D rotary embedding, under either of its spellings.
pub(super) fn rope_theta(vision_config: &Value) -> f32 {
    let stated =
        vision_config["rope_parameters"]["rope_theta"].as_f64().or(vision_config["rope_theta"].as_f64());
    stated.unwrap_or(1e4) as f32
}

/// The pixel shuffle: concatenates the rows of each square of `merge_size` patches a side. The patches of a square image
/// lie in `x` in raster order, from row `first_index` on.
pub(super) fn pixel_shuffle(
    x: &Tensor<2>,
    first_index: usize,
    patches_per_side: usize,
    merge_size: usize,
    backend: &dyn Backend,
) -> Tensor<2> {
    let [_, hidden_size] = x.dims();
    let side = patches_per_side / merge_size;
    let indexes = block_order([side; 2], merge_size)
        .into_iter()
        .map(|[row, column]| first_index + row * patches_per_side + column);
    backend.gather(x, indexes).reshape([side * side, merge_size * merge_size * hidden_size])
}

/// Refuses a list of layers whose outputs are used, unless they exist and are in order.
pub(super) fn check_layer_indexes(key: &str, indexes: &[usize], num_layers: usize) -> Result<()> {
    if !indexes.is_sorted_by(|a, b| a < b) || indexes.iter().any(|&layer| layer >= num_layers) {
        return Err(Error::InvalidModel(format!("its `{key}` are not layers in order")));
    }
    Ok(())
}
