//! SigLIP's image encoder, which its users also give pictures that are not its own square.

use burn::tensor::Tensor;

use super::clip::Shape;
use super::pixels::Pixels;
use crate::Result;
use crate::backend::Backend;
use crate::nn::{Colours, Encoder, EncoderNames, Norm, Patches, Place, Reach, StillWanted, in_blocks};
use crate::picture::{Picture, Tile};
use crate::weights::Weights;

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
    pub patches: Patches,
    positions: Tensor<2>,
    /// Of the square that has those positions, in patches.
    side: usize,
    encoder: Encoder,
    norm: Norm,
}

impl Siglip {
    pub fn load(root: &Weights, shape: Shape, pixels: &Pixels) -> Result<Self> {
        let (model, side) = (root.holding("embeddings.patch_embedding.weight", "vision_model"), shape.side());
        Ok(Self {
            patches: shape.patches(&model.at("embeddings.patch_embedding"), pixels)?,
            positions: model.table(
                "embeddings.position_embedding.weight",
                side * side,
                shape.encoder.width,
            )?,
            side,
            encoder: Encoder::load(&model.at("encoder.layers"), &EncoderNames::CLIP, shape.encoder)?,
            norm: shape.layer_norm(&model.at("post_layernorm"))?,
        })
    }

    /// For its own square. Returns `[token, patch of its block, width]`.
    pub fn forward(
        &self,
        tile: &Tile,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Tensor<3>> {
        let places = in_blocks([tile.rows, tile.columns], self.side / tile.rows);
        let positions =
            backend.gather(&self.positions, places.iter().map(|[row, column]| row * self.side + column));
        let x = self.patches.embed(&self.patches.colours(&tile.picture), &places, backend) + positions;
        let x = self.norm.forward(self.encoder.forward(x, Reach::All, None, backend, still_wanted)?, backend);
        let [patches, width] = x.dims();
        Ok(x.reshape([tile.tokens(), patches / tile.tokens(), width]))
    }

    /// For any shape. Returns a row for each patch, line after line.
    pub fn forward_any(
        &self,
        picture: &Picture,
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Tensor<2>> {
        let grid = [picture.height, picture.width].map(|len| len / self.patches.side);
        let x = self.unnormalized(
            &self.patches.colours(picture),
            &in_blocks(grid, 1),
            grid,
            backend,
            still_wanted,
        )?;
        Ok(self.norm.forward(x, backend))
    }

    /// The positions are spread over the first patches, which fill `grid`. The others are padding, and are not seen.
    pub fn unnormalized(
        &self,
        colours: &Colours,
        places: &[Place],
        grid: [usize; 2],
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Tensor<2>> {
        let ([rows, columns], seen) = (grid.map(|len| self.nearest_positions(len)), grid[0] * grid[1]);
        let position = |&[row, column]: &Place| Some(rows.get(row)? * self.side + columns.get(column)?);
        let positions =
            backend.gather(&self.positions, places.iter().map(|place| position(place).unwrap_or(0)));
        let x = self.patches.embed(colours, places, backend) + positions;
        self.encoder.forward(x, Reach::Leading(&[[places.len(), seen]]), None, backend, still_wanted)
    }

    /// The arithmetic rounds as transformers' does, which decides for a patch that starts on an edge.
    fn nearest_positions(&self, len: usize) -> Vec<usize> {
        let edges = Vec::from_iter((1..self.side).map(|edge| (edge as f64 / self.side as f64) as f32));
        (0..len).map(|at| edges.partition_point(|&edge| edge <= at as f32 * (len as f32).recip())).collect()
    }
}
