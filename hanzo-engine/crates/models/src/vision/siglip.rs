//! SigLIP's image encoder. Some models run it on images of any shape, by spreading its position embeddings over them.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderMask, EncoderNames, Norm, NormalizedImage, PatchEmbedding, PatchPosition,
    block_order,
};

use super::image_processing::PixelTransform;
use super::tiling::{Grid, Size};
use super::vit::VitConfig;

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

pub(super) struct Siglip {
    pub config: VitConfig,
    pub patch_embedding: PatchEmbedding,
    position_embedding: Tensor<2>,
    encoder: Encoder,
    post_norm: Norm,
}

impl Siglip {
    pub fn load(root: &Weights, config: VitConfig, transform: &PixelTransform) -> Result<Self> {
        let model = root.prefix_containing("embeddings.patch_embedding.weight", "vision_model");
        let embeddings = model.at("embeddings");
        let num_positions = config.patches_per_side().pow(2);
        Ok(Self {
            config,
            patch_embedding: config.load_patch_embedding(&embeddings.at("patch_embedding"), transform)?,
            position_embedding: embeddings.dense_matrix(
                "position_embedding.weight",
                num_positions,
                config.hidden_size(),
            )?,
            encoder: Encoder::load(&model.at("encoder.layers"), &EncoderNames::CLIP, config.encoder)?,
            post_norm: config.load_layer_norm(&model.at("post_layernorm"))?,
        })
    }

    /// Encodes a square of the size that the encoder was trained on, and groups the patches by the item's token that
    /// they make. Returns `[tokens, patches of a token, hidden_size]`.
    pub fn forward_square(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<3>> {
        let side = self.config.patches_per_side();
        let positions = block_order([item.rows, item.columns], side / item.rows);
        let position_ids = positions.iter().map(|[row, column]| row * side + column);
        let position_embeddings = backend.gather(&self.position_embedding, position_ids);
        let image = self.patch_embedding.normalize(&item.image);
        let x = self.patch_embedding.embed(&image, &positions, backend) + position_embeddings;
        let x = self.encoder.forward(x, EncoderMask::Full, None, backend, check_cancelled)?;
        let x = self.post_norm.forward(x, backend);
        let [num_patches, hidden_size] = x.dims();
        Ok(x.reshape([item.num_tokens(), num_patches / item.num_tokens(), hidden_size]))
    }

    /// Encodes an image of any shape. Returns a row for each patch, in raster order.
    pub fn forward_any_shape(
        &self,
        image: &RgbImage,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let grid = Size::of(image).grid(self.config.patch_size);
        let image = self.patch_embedding.normalize(image);
        let x = self.forward_padded(&image, &block_order(grid.into(), 1), grid, backend, check_cancelled)?;
        Ok(self.post_norm.forward(x, backend))
    }

    /// Encodes the patches at `positions`, without the final norm. Those inside `unpadded` must come first, and the
    /// position embeddings are spread over them. The others are padding, which no patch attends to.
    pub fn forward_padded(
        &self,
        image: &NormalizedImage,
        positions: &[PatchPosition],
        unpadded: Grid,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let row_buckets = self.position_buckets(unpadded.rows);
        let column_buckets = self.position_buckets(unpadded.columns);
        let position_id =
            |&[row, column]: &PatchPosition| match (row_buckets.get(row), column_buckets.get(column)) {
                (Some(row), Some(column)) => row * self.config.patches_per_side() + column,
                _ => 0,
            };
        let position_embeddings = backend.gather(&self.position_embedding, positions.iter().map(position_id));
        let x = self.patch_embedding.embed(image, positions, backend) + position_embeddings;
        let mask = EncoderMask::Prefixes(&[[positions.len(), unpadded.cells()]]);
        self.encoder.forward(x, mask, None, backend, check_cancelled)
    }

    /// For each of `num_patches` along one side, the trained position whose interval it starts in.
    ///
    /// The arithmetic rounds as transformers' does, which decides for a patch that starts on a boundary.
    fn position_buckets(&self, num_patches: usize) -> Vec<usize> {
        let side = self.config.patches_per_side();
        let boundaries = Vec::from_iter((1..side).map(|index| (index as f64 / side as f64) as f32));
        let bucket = |patch: usize| {
            let start = patch as f32 * (num_patches as f32).recip();
            boundaries.partition_point(|&boundary| boundary <= start)
        };
        (0..num_patches).map(bucket).collect()
    }
}
