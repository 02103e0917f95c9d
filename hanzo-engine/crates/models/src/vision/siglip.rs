//! SigLIP's image encoder, which its users also give pictures that are not its own square.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderMask, EncoderNames, Norm, NormalizedImage, PatchEmbedding, PatchPosition,
    block_order,
};

use super::clip::VitShape;
use super::pixels::PixelTransform;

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
    pub patches: PatchEmbedding,
    positions: Tensor<2>,
    /// Of the square that has those positions, in patches.
    side: usize,
    encoder: Encoder,
    norm: Norm,
}

impl Siglip {
    pub fn load(root: &Weights, shape: VitShape, pixels: &PixelTransform) -> Result<Self> {
        let (model, side) =
            (root.prefix_containing("embeddings.patch_embedding.weight", "vision_model"), shape.side());
        Ok(Self {
            patches: shape.patches(&model.at("embeddings.patch_embedding"), pixels)?,
            positions: model.dense_matrix(
                "embeddings.position_embedding.weight",
                side * side,
                shape.encoder.hidden_size,
            )?,
            side,
            encoder: Encoder::load(&model.at("encoder.layers"), &EncoderNames::CLIP, shape.encoder)?,
            norm: shape.layer_norm(&model.at("post_layernorm"))?,
        })
    }

    /// For its own square. Returns `[token, patch of its block, width]`.
    pub fn forward(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<3>> {
        let places = block_order([tile.rows, tile.columns], self.side / tile.rows);
        let positions =
            backend.gather(&self.positions, places.iter().map(|[row, column]| row * self.side + column));
        let x = self.patches.embed(&self.patches.normalize(&tile.image), &places, backend) + positions;
        let x = self
            .norm
            .forward(self.encoder.forward(x, EncoderMask::Full, None, backend, still_wanted)?, backend);
        let [patches, width] = x.dims();
        Ok(x.reshape([tile.num_tokens(), patches / tile.num_tokens(), width]))
    }

    /// For any shape. Returns a row for each patch, line after line.
    pub fn forward_any(
        &self,
        picture: &RgbImage,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let grid = [picture.height, picture.width].map(|len| len / self.patches.patch_size);
        let x = self.unnormalized(
            &self.patches.normalize(picture),
            &block_order(grid, 1),
            grid,
            backend,
            still_wanted,
        )?;
        Ok(self.norm.forward(x, backend))
    }

    /// The positions are spread over the first patches, which fill `grid`. The others are padding, and are not seen.
    pub fn unnormalized(
        &self,
        colours: &NormalizedImage,
        places: &[PatchPosition],
        grid: [usize; 2],
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let ([rows, columns], seen) = (grid.map(|len| self.nearest_positions(len)), grid[0] * grid[1]);
        let position =
            |&[row, column]: &PatchPosition| Some(rows.get(row)? * self.side + columns.get(column)?);
        let positions =
            backend.gather(&self.positions, places.iter().map(|place| position(place).unwrap_or(0)));
        let x = self.patches.embed(colours, places, backend) + positions;
        self.encoder.forward(x, EncoderMask::Prefixes(&[[places.len(), seen]]), None, backend, still_wanted)
    }

    /// The arithmetic rounds as transformers' does, which decides for a patch that starts on an edge.
    fn nearest_positions(&self, len: usize) -> Vec<usize> {
        let edges = Vec::from_iter((1..self.side).map(|edge| (edge as f64 / self.side as f64) as f32));
        (0..len).map(|at| edges.partition_point(|&edge| edge <= at as f32 * (len as f32).recip())).collect()
    }
}
