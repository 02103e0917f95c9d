//! The settings that CLIP's relatives share, and CLIP's own image encoder.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderConfig, EncoderMask, EncoderNames, Heads, Norm, NormalizedImage,
    PatchEmbedding, block_order,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::pixels::{MAX_SIDE, PixelTransform};
use crate::config::{Dimension, activation, parse, with_defaults};

#[derive(Deserialize)]
struct Config {
    hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    image_size: Dimension,
    patch_size: Dimension,
    layer_norm_eps: f32,
    hidden_act: String,
}

/// That of a vision transformer which was trained on squares.
#[derive(Clone, Copy)]
pub(super) struct VitShape {
    pub encoder: EncoderConfig,
    /// The sides of an image and of a patch, in pixels.
    pub image: usize,
    pub patch: usize,
}

pub(super) struct Clip {
    pub patches: PatchEmbedding,
    class: Tensor<2>,
    positions: Tensor<2>,
    norm: Norm,
    encoder: Encoder,
    /// In patches.
    side: usize,
}

impl VitShape {
    /// `defaults` has those in which the model's class differs from SigLIP's.
    pub fn new(config: &Value, defaults: Value) -> Result<Self> {
        let usual = json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
            "image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh",
        });
        let own: Config = parse(&with_defaults(&config["vision_config"], with_defaults(&defaults, usual)))?;
        if !(own.patch_size.0..=MAX_SIDE).contains(&own.image_size.0) {
            return Err(Error::InvalidModel(format!(
                "its images must be from one patch to {MAX_SIDE} pixels wide"
            )));
        }
        Heads::multi_head(own.hidden_size.0, own.num_attention_heads.0)?;
        let encoder = EncoderConfig {
            hidden_size: own.hidden_size.0,
            intermediate_size: own.intermediate_size.0,
            layers: own.num_hidden_layers.0,
            heads: own.num_attention_heads.0,
            epsilon: own.layer_norm_eps,
            activation: activation(&own.hidden_act)?,
        };
        Ok(Self { encoder, image: own.image_size.0, patch: own.patch_size.0 })
    }

    pub fn of_clip(config: &Value, defaults: Value) -> Result<Self> {
        Self::new(
            config,
            with_defaults(
                &defaults,
                json!({"patch_size": 32, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"}),
            ),
        )
    }

    /// Keeps only the layers before one of transformers' hidden states, which may be counted from the end.
    pub fn up_to(mut self, state: &Value, usual: i64) -> Result<Self> {
        let (layers, wanted) =
            (self.encoder.layers as i64, if state.is_null() { Some(usual) } else { state.as_i64() });
        let Some(wanted) = wanted.filter(|wanted| (-layers - 1..=layers).contains(wanted)) else {
            return Err(Error::Unsupported(format!(
                "its image features must be those of one layer, not {state}"
            )));
        };
        self.encoder.layers = wanted.rem_euclid(layers + 1) as usize;
        Ok(self)
    }

    /// Of an image, in patches.
    pub fn side(&self) -> usize {
        self.image / self.patch
    }

    /// How many runs of `len` patches an image's side has.
    pub fn side_over(&self, len: usize) -> Result<usize> {
        let side = self.side();
        let uneven = || Error::InvalidModel(format!("its {side} patches a side cannot be merged by {len}"));
        side.is_multiple_of(len).then(|| side / len).ok_or_else(uneven)
    }

    pub fn patches(&self, weights: &Weights, pixels: &PixelTransform) -> Result<PatchEmbedding> {
        PatchEmbedding::load(weights, self.encoder.hidden_size, self.patch, 1, pixels.levels)
    }

    pub fn layer_norm(&self, weights: &Weights) -> Result<Norm> {
        Norm::layer(weights, self.encoder.hidden_size, self.encoder.epsilon)
    }
}

impl Clip {
    pub fn load(root: &Weights, shape: VitShape, pixels: &PixelTransform) -> Result<Self> {
        let model = root.prefix_containing("embeddings.class_embedding", "vision_model");
        let (embeddings, width, side) = (model.at("embeddings"), shape.encoder.hidden_size, shape.side());
        Ok(Self {
            patches: shape.patches(&embeddings.at("patch_embedding"), pixels)?,
            class: embeddings.dense_matrix("class_embedding", 1, width)?,
            positions: embeddings.dense_matrix("position_embedding.weight", 1 + side * side, width)?,
            // Its checkpoints spell it so.
            norm: shape.layer_norm(&model.at("pre_layrnorm"))?,
            encoder: Encoder::load(&model.at("encoder.layers"), &EncoderNames::CLIP, shape.encoder)?,
            side,
        })
    }

    /// A row for each block of patches, which has theirs side by side.
    pub fn forward(
        &self,
        colours: &NormalizedImage,
        block: usize,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let (side, across) = (self.side, self.side / block);
        let x = self.patches.embed(colours, &block_order([side; 2], 1), backend);
        let x =
            self.norm.forward(Tensor::cat(vec![self.class.clone(), x], 0) + self.positions.clone(), backend);
        let x = self.encoder.forward(x, EncoderMask::Full, None, backend, still_wanted)?;
        let rows = block_order([across; 2], block).into_iter().map(|[row, column]| 1 + row * side + column);
        Ok(backend.gather(&x, rows).reshape([across * across, block * block * x.dims()[1]]))
    }
}
