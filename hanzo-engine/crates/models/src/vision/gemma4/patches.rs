//! The start of both of Gemma 4's image towers: the pixels of each patch, and the embedding of its position.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{NormalizationTable, NormalizedImage, PatchPosition};

/// Cuts an image into square patches.
pub(super) struct PatchCutter {
    pub patch_size: usize,
    pub normalization: NormalizationTable,
    /// Whether a patch has all of one channel before the next, as an `mmproj` file's weights expect. If not, it has each
    /// pixel's three channels together.
    pub is_channel_major: bool,
}

impl PatchCutter {
    /// The number of values in a patch.
    pub fn patch_len(&self) -> usize {
        3 * self.patch_size * self.patch_size
    }

    /// Returns a row for each of the patches at `positions`.
    pub fn cut(&self, image: &RgbImage, positions: &[PatchPosition], backend: &dyn Backend) -> Tensor<2> {
        let image = NormalizedImage::new(image, &self.normalization);
        let size = self.patch_size;
        let mut values: Vec<f32> = Vec::with_capacity(positions.len() * self.patch_len());
        for &[row, column] in positions {
            let lines = image.values.chunks_exact(image.width).skip(row * size).take(size);
            let pixels = lines.flat_map(|line| &line[column * size..][..size]);
            if self.is_channel_major {
                for channel in 0..3 {
                    values.extend(pixels.clone().map(|pixel| pixel[channel]));
                }
            } else {
                values.extend(pixels.flatten());
            }
        }
        backend.upload(values, self.patch_len())
    }
}

/// A patch's position embedding is the sum of one for its column and one for its row.
pub(super) struct PositionEmbedding {
    by_column: Tensor<2>,
    by_row: Tensor<2>,
}

impl PositionEmbedding {
    /// Keeps only the `len` first positions of each axis, which are all that an image can reach.
    pub fn load(weights: &Weights, hidden_size: usize, len: usize) -> Result<Self> {
        // The first of these has the two axes' tables one after the other. The second has their rows in turn.
        const AXIS_MAJOR: &str = "position_embedding_table";
        const POSITION_MAJOR: &str = "pos_embedding";
        let is_axis_major = !weights.has(POSITION_MAJOR);
        let name = if is_axis_major { AXIS_MAJOR } else { POSITION_MAJOR };
        let stored_len = weights.shape_of(name)?.get(usize::from(is_axis_major)).copied().unwrap_or(0);
        if stored_len < len {
            return Err(Error::InvalidModel(format!(
                "its images can be {len} patches across, and its `{name}` has only {stored_len} positions"
            )));
        }
        let shape = if is_axis_major { [2, stored_len, hidden_size] } else { [stored_len, 2, hidden_size] };
        let stored = weights.values(name, &shape)?;
        let [by_column, by_row] = [0, 1].map(|axis| {
            let mut values = Vec::with_capacity(len * hidden_size);
            for position in 0..len {
                let row = if is_axis_major { axis * stored_len + position } else { 2 * position + axis };
                values.extend_from_slice(&stored[row * hidden_size..][..hidden_size]);
            }
            weights.upload(values, hidden_size)
        });
        Ok(Self { by_column, by_row })
    }

    pub fn embed(&self, positions: &[PatchPosition], backend: &dyn Backend) -> Tensor<2> {
        let columns = backend.gather(&self.by_column, positions.iter().map(|&[_, column]| column));
        columns + backend.gather(&self.by_row, positions.iter().map(|&[row, _]| row))
    }
}
