//! SigLIP 2's image encoder for images of any shape (NaFlex). Its square of position embeddings is resized to each
//! image's grid of patches.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderMask, EncoderNames, Norm, PatchEmbedding, PatchPosition,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::image_processing::PixelTransform;
use super::tiling::{Grid, Size};
use super::vit::VitConfig;
use crate::config::{Dimension, parse, with_defaults};

#[derive(Deserialize)]
struct Patches {
    /// The number of position embeddings.
    num_patches: Dimension,
    patch_size: Dimension,
}

/// Reads the model's `vision_config`. The result's `image_size` is that of the square of position embeddings.
pub(super) fn config(model_config: &Value) -> Result<VitConfig> {
    let mut vision = with_defaults(&model_config["vision_config"], json!({}));
    // An mmproj file gives the number under another name, and an `image_size` that means nothing.
    let num_patches = vision["num_position_embeddings"].as_u64().unwrap_or(256);
    let patches: Patches =
        parse(&with_defaults(&vision, json!({"num_patches": num_patches, "patch_size": 16})))?;
    let side = patches.num_patches.0.isqrt();
    if side * side != patches.num_patches.0 {
        return Err(Error::InvalidModel("its `num_patches` is not a square number".into()));
    }
    vision["image_size"] = json!(side * patches.patch_size.0);
    VitConfig::new(&json!({"vision_config": vision}), json!({}))
}

pub(super) struct Siglip2 {
    config: VitConfig,
    patch_embedding: PatchEmbedding,
    /// A row for each position of the square, in raster order.
    position_embedding: Vec<f32>,
    encoder: Encoder,
    post_norm: Norm,
}

impl Siglip2 {
    pub fn load(root: &Weights, config: VitConfig, transform: &PixelTransform) -> Result<Self> {
        let model = root.prefix_containing("embeddings.patch_embedding.weight", "vision_model");
        let patches = model.at("embeddings.patch_embedding");
        // transformers has a linear layer, and llama.cpp's converter makes it a convolution.
        let patch_embedding = if patches.shape_of("weight")?.len() == 2 {
            PatchEmbedding::load_pixel_major(
                &patches,
                config.hidden_size(),
                config.patch_size,
                transform.normalization,
            )?
        } else {
            config.load_patch_embedding(&patches, transform)?
        };
        let table_shape = [config.patches_per_side().pow(2), config.hidden_size()];
        Ok(Self {
            config,
            patch_embedding,
            position_embedding: model.values("embeddings.position_embedding.weight", &table_shape)?,
            encoder: Encoder::load(&model.at("encoder.layers"), &EncoderNames::CLIP, config.encoder)?,
            post_norm: config.load_layer_norm(&model.at("post_layernorm"))?,
        })
    }

    /// Returns a row for each of `positions`, which must be all of the image's patches, in any order.
    pub fn forward(
        &self,
        image: &RgbImage,
        positions: &[PatchPosition],
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let grid = Size::of(image).grid(self.config.patch_size);
        let position_embeddings =
            backend.upload(self.resized_positions(grid, positions), self.config.hidden_size());
        let image = self.patch_embedding.normalize(image);
        let x = self.patch_embedding.embed(&image, positions, backend) + position_embeddings;
        let x = self.encoder.forward(x, EncoderMask::Full, None, backend, check_cancelled)?;
        Ok(self.post_norm.forward(x, backend))
    }

    /// The embeddings at `positions`, once the square is resized to `grid`.
    fn resized_positions(&self, grid: Grid, positions: &[PatchPosition]) -> Vec<f32> {
        let side = self.config.patches_per_side();
        let hidden_size = self.config.hidden_size();
        let row_taps = Vec::from_iter((0..grid.rows).map(|row| bilinear_taps(row, side, grid.rows)));
        let column_taps =
            Vec::from_iter((0..grid.columns).map(|column| bilinear_taps(column, side, grid.columns)));

        let mut resized = vec![0.0; positions.len() * hidden_size];
        for (sums, &[row, column]) in resized.chunks_exact_mut(hidden_size).zip(positions) {
            for &(source_row, row_weight) in &row_taps[row] {
                for &(source_column, column_weight) in &column_taps[column] {
                    let source =
                        &self.position_embedding[(source_row * side + source_column) * hidden_size..];
                    for (sum, value) in sums.iter_mut().zip(source) {
                        *sum += value * row_weight * column_weight;
                    }
                }
            }
        }
        resized
    }
}

/// The input indices that one output index is interpolated from, each with its weight, as in PyTorch's bilinear
/// `interpolate` with antialiasing: when it shrinks, its triangle widens to cover every input.
fn bilinear_taps(output_index: usize, input_len: usize, output_len: usize) -> Vec<(usize, f32)> {
    let scale = input_len as f32 / output_len as f32;
    let centre = (output_index as f32 + 0.5) * scale - 0.5;
    let triangle = |index: usize| (index, 1.0 - (index as f32 - centre).abs() / scale.max(1.0));
    let taps = Vec::from_iter((0..input_len).map(triangle).filter(|&(_, weight)| weight > 0.0));
    let total: f32 = taps.iter().map(|&(_, weight)| weight).sum();
    taps.into_iter().map(|(index, weight)| (index, weight / total)).collect()
}
