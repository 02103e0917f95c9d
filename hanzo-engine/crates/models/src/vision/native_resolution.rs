//! Parts of the towers that take a whole image at about its own size, and merge each square of patches into a token.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::Heads;
use hanzo_engine_layers::weights::Weights;
use serde_json::{Value, json};

use crate::config::Dimension;
use crate::multimodal::keys::{IMAGE_PROCESSOR, require_values};

/// The largest limit on an image's pixels that is followed.
pub(super) const MAX_PIXELS: usize = 1 << 26;
/// The most pixels along a token's side, so that a damaged config cannot ask for a huge image.
const MAX_TOKEN_SIZE: usize = 256;

/// How an image is cut into patches, and those are merged into tokens.
#[derive(Clone, Copy)]
pub(super) struct Patching {
    pub patch_size: usize,
    /// The side of the square of patches that becomes one token.
    pub merge_size: usize,
    /// The frames of a video that one patch covers. An image fills them all.
    pub frames: usize,
}

impl Patching {
    /// Takes the tower's sizes, and refuses an image processor that has others.
    pub fn new(
        patch_size: Dimension,
        merge_size: Dimension,
        frames: Dimension,
        processor: &Value,
    ) -> Result<Self> {
        let patching = Self { patch_size: patch_size.0, merge_size: merge_size.0, frames: frames.0 };
        if patching.token_size() > MAX_TOKEN_SIZE {
            return Err(Error::InvalidModel("its image encoder has an impossible patch size".into()));
        }
        let expected =
            json!({"patch_size": patch_size.0, "merge_size": merge_size.0, "temporal_patch_size": frames.0});
        require_values(IMAGE_PROCESSOR, processor, expected)?;
        Ok(patching)
    }

    /// The side of the square of pixels that becomes one token.
    pub fn token_size(self) -> usize {
        self.patch_size * self.merge_size
    }

    /// Joins the consecutive rows of each token's patches into one, as a convolution's kernel is laid out: the first
    /// channel of all the patches, then the second, and so on.
    pub fn merge_by_channel(self, patches: Tensor<2>) -> Tensor<2> {
        let [num_patches, channels] = patches.dims();
        let patches_per_token = self.merge_size * self.merge_size;
        let num_tokens = num_patches / patches_per_token;
        let by_token = patches.reshape([num_tokens, patches_per_token, channels]);
        by_token.swap_dims(1, 2).reshape([num_tokens, channels * patches_per_token])
    }
}

/// The heads of an encoder whose rope gives half of a head's pairs to rows, and half to columns.
pub(super) fn heads_for_axial_rope(hidden_size: usize, num_heads: usize) -> Result<Heads> {
    let heads = Heads::multi_head(hidden_size, num_heads)?;
    if !heads.head_dim.is_multiple_of(4) {
        return Err(Error::InvalidModel("its image encoder has an impossible head size".into()));
    }
    Ok(heads)
}

/// The indexes along one axis that a point is interpolated from, each with its weight.
pub(super) type Taps<const N: usize> = [(usize, f32); N];

/// Learnt position embeddings for a square of patches, which are stretched over an image of any shape.
pub(super) struct PositionTable {
    pub side: usize,
    hidden_size: usize,
    values: Vec<f32>,
}

impl PositionTable {
    pub fn load(weights: &Weights, side: usize, hidden_size: usize) -> Result<Self> {
        Ok(Self { side, hidden_size, values: weights.values("weight", &[side * side, hidden_size])? })
    }

    /// Loads a table that is stored with an axis for its rows and one for its columns.
    pub fn load_grid(weights: &Weights, side: usize, hidden_size: usize) -> Result<Self> {
        Ok(Self { side, hidden_size, values: weights.values("weight", &[side, side, hidden_size])? })
    }

    /// Returns a row for each point, which is given as its taps among the table's rows and those among its columns.
    pub fn interpolate<const N: usize>(
        &self,
        points: impl ExactSizeIterator<Item = [Taps<N>; 2]>,
        backend: &dyn Backend,
    ) -> Tensor<2> {
        let mut embeddings = vec![0.0; points.len() * self.hidden_size];
        for (embedding, [row_taps, column_taps]) in embeddings.chunks_exact_mut(self.hidden_size).zip(points)
        {
            for (row, row_weight) in row_taps {
                for (column, column_weight) in column_taps {
                    let entry = &self.values[(row * self.side + column) * self.hidden_size..];
                    for (sum, value) in embedding.iter_mut().zip(entry) {
                        *sum += value * (row_weight * column_weight);
                    }
                }
            }
        }
        backend.upload(embeddings, self.hidden_size)
    }
}
