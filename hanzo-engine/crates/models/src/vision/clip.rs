//! CLIP's image encoder, which LLaVA and Phi 3 Vision use.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderMask, EncoderNames, Norm, NormalizedImage, PatchEmbedding, block_order,
};

use super::image_processing::PixelTransform;
use super::vit::{VitConfig, pixel_shuffle};

pub(super) struct Clip {
    pub config: VitConfig,
    pub patch_embedding: PatchEmbedding,
    class_embedding: Tensor<2>,
    position_embedding: Tensor<2>,
    pre_norm: Norm,
    encoder: Encoder,
}

impl Clip {
    pub fn load(root: &Weights, config: VitConfig, transform: &PixelTransform) -> Result<Self> {
        let model = root.prefix_containing("embeddings.class_embedding", "vision_model");
        let embeddings = model.at("embeddings");
        let hidden_size = config.hidden_size();
        let num_positions = 1 + config.patches_per_side().pow(2);
        Ok(Self {
            config,
            patch_embedding: config.load_patch_embedding(&embeddings.at("patch_embedding"), transform)?,
            class_embedding: embeddings.dense_matrix("class_embedding", 1, hidden_size)?,
            position_embedding: embeddings.dense_matrix(
                "position_embedding.weight",
                num_positions,
                hidden_size,
            )?,
            // CLIP's checkpoints misspell this name.
            pre_norm: config.load_layer_norm(&model.at("pre_layrnorm"))?,
            encoder: Encoder::load(&model.at("encoder.layers"), &EncoderNames::CLIP, config.encoder)?,
        })
    }

    /// Returns a row for each square of `merge_size` patches a side, which concatenates their features. The class token
    /// is dropped.
    pub fn forward(
        &self,
        image: &NormalizedImage,
        merge_size: usize,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let side = self.config.patches_per_side();
        let patches = self.patch_embedding.embed(image, &block_order([side; 2], 1), backend);
        let x = Tensor::cat(vec![self.class_embedding.clone(), patches], 0) + self.position_embedding.clone();
        let x = self.pre_norm.forward(x, backend);
        let x = self.encoder.forward(x, EncoderMask::Full, None, backend, check_cancelled)?;
        Ok(pixel_shuffle(&x, 1, side, merge_size, backend))
    }
}
