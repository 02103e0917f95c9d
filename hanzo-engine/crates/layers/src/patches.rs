//! The input of a vision transformer: an image's normalized pixels, their patch embeddings, and the patches' positions.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::RgbImage;

use crate::weights::{Linear, Weights};

/// For each colour channel, the rescaled and normalized value of each byte.
pub type NormalizationTable = [[f32; 256]; 3];

/// A patch's row and column.
pub type PatchPosition = [usize; 2];

/// An image as a model takes it: three floats for each pixel, in row-major order.
pub struct NormalizedImage {
    pub width: usize,
    pub values: Vec<[f32; 3]>,
}

impl NormalizedImage {
    pub fn new(image: &RgbImage, table: &NormalizationTable) -> Self {
        let (pixels, _) = image.pixels.as_chunks::<3>();
        let normalize =
            |pixel: &[u8; 3]| std::array::from_fn(|channel| table[channel][usize::from(pixel[channel])]);
        Self { width: image.width, values: pixels.iter().map(normalize).collect() }
    }

    /// Resizes to a square as PyTorch's bicubic `interpolate` does: with no antialiasing, and no rounding to bytes.
    pub fn resize_bicubic(&self, size: usize) -> Self {
        let height = self.values.len() / self.width;
        let row_taps = Vec::from_iter((0..size).map(|y| bicubic_taps(y, height, size)));
        let column_taps = Vec::from_iter((0..size).map(|x| bicubic_taps(x, self.width, size)));
        let mut values = vec![[0.0; 3]; size * size];
        for (index, output) in values.iter_mut().enumerate() {
            for (row, row_weight) in row_taps[index / size] {
                for (column, column_weight) in column_taps[index % size] {
                    let pixel = self.values[row * self.width + column];
                    for (sum, value) in output.iter_mut().zip(pixel) {
                        *sum += value * row_weight * column_weight;
                    }
                }
            }
        }
        Self { width: size, values }
    }
}

/// The four input indices that one output index is interpolated from, each with its weight. Edges are repeated.
pub fn bicubic_taps(output_index: usize, input_len: usize, output_len: usize) -> [(usize, f32); 4] {
    let centre = (output_index as f32 + 0.5) * (input_len as f32 / output_len as f32) - 0.5;
    [-1.0, 0.0, 1.0, 2.0].map(|offset| {
        let tap = centre.floor() + offset;
        ((tap as usize).min(input_len - 1), cubic_weight((tap - centre).abs()))
    })
}

/// Keys' cubic convolution kernel, with PyTorch's coefficient.
fn cubic_weight(distance: f32) -> f32 {
    const A: f32 = -0.75;
    if distance <= 1.0 {
        ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0
    } else {
        (((distance - 5.0) * distance + 8.0) * distance - 4.0) * A
    }
}

/// A convolution whose stride is its kernel size, computed as a linear layer over flattened patches.
pub struct PatchEmbedding {
    pub patch_size: usize,
    normalization: NormalizationTable,
    projection: Linear,
}

impl PatchEmbedding {
    /// A kernel that was made for video has several `frames`. An image fills them all alike, so they are summed here.
    pub fn load(
        weights: &Weights,
        hidden_size: usize,
        patch_size: usize,
        frames: usize,
        normalization: NormalizationTable,
    ) -> Result<Self> {
        let area = patch_size * patch_size;
        let image_shape = [hidden_size, 3, patch_size, patch_size];
        let kernel = if frames == 1 {
            let is_flattened = weights.columns_of("weight")? != patch_size;
            let flattened_shape = [hidden_size, 3 * area];
            weights.values("weight", if is_flattened { &flattened_shape } else { &image_shape })?
        } else if weights.has("weight.1") {
            // GGUF keeps two frames in separate tensors.
            let first = weights.values("weight", &image_shape)?;
            let second = weights.values("weight.1", &image_shape)?;
            first.iter().zip(second).map(|(first, second)| first + second).collect()
        } else if weights.shape_of("weight")?.len() == 2 {
            // A flattened kernel has one whole frame after another.
            let stored = weights.values("weight", &[hidden_size, frames * 3 * area])?;
            sum_frames(&stored, frames, 3 * area)
        } else {
            let stored = weights.values("weight", &[hidden_size, 3, frames, patch_size, patch_size])?;
            sum_frames(&stored, frames, area)
        };
        Ok(Self { patch_size, normalization, projection: weights.linear_from_values(&kernel, 3 * area)? })
    }

    /// Loads a linear layer whose input has a patch's pixels in raster order, each with its three channels together.
    pub fn load_pixel_major(
        weights: &Weights,
        hidden_size: usize,
        patch_size: usize,
        normalization: NormalizationTable,
    ) -> Result<Self> {
        let patch_len = 3 * patch_size * patch_size;
        let stored = weights.values("weight", &[hidden_size, patch_len])?;
        let mut kernel = Vec::with_capacity(stored.len());
        for row in stored.chunks_exact(patch_len) {
            for channel in 0..3 {
                kernel.extend(row[channel..].iter().step_by(3));
            }
        }
        Ok(Self { patch_size, normalization, projection: weights.linear_from_values(&kernel, patch_len)? })
    }

    pub fn normalize(&self, image: &RgbImage) -> NormalizedImage {
        NormalizedImage::new(image, &self.normalization)
    }

    /// Returns a row for each of the patches at `positions`.
    pub fn embed(
        &self,
        image: &NormalizedImage,
        positions: &[PatchPosition],
        backend: &dyn Backend,
    ) -> Tensor<2> {
        let size = self.patch_size;
        let patch_len = 3 * size * size;
        let mut patches = Vec::with_capacity(positions.len() * patch_len);
        for &[row, column] in positions {
            for channel in 0..3 {
                for line in image.values.chunks_exact(image.width).skip(row * size).take(size) {
                    patches.extend(line[column * size..][..size].iter().map(|pixel| pixel[channel]));
                }
            }
        }
        self.projection.forward(backend.upload(patches, patch_len))
    }
}

/// Sums a `[.., frames, area]` kernel over its frames.
fn sum_frames(kernel: &[f32], frames: usize, area: usize) -> Vec<f32> {
    let mut sums = Vec::with_capacity(kernel.len() / frames);
    for channel in kernel.chunks(frames * area) {
        sums.extend((0..area).map(|pixel| channel[pixel..].iter().step_by(area).sum::<f32>()));
    }
    sums
}

/// The positions of the patches in a grid of `rows × columns` square blocks, one whole block after another. That is the
/// order in which neighbouring patches can be merged by a reshape. A `block_size` of one gives row-major order.
pub fn block_order([rows, columns]: [usize; 2], block_size: usize) -> Vec<PatchPosition> {
    let mut positions = Vec::with_capacity(rows * columns * block_size * block_size);
    for block in 0..rows * columns {
        let top = block / columns * block_size;
        let left = block % columns * block_size;
        for row in top..top + block_size {
            positions.extend((left..left + block_size).map(|column| [row, column]));
        }
    }
    positions
}

/// The rope table of tokens that have a coordinate on each of several axes. The first pairs of a head rotate with the
/// first axis, at that axis's `frequencies`, the next pairs with the second, and so on.
pub fn axial_rope_table<const AXES: usize>(
    positions: impl IntoIterator<Item = [usize; AXES]>,
    frequencies: [&[f32]; AXES],
    backend: &dyn Backend,
) -> Tensor<2> {
    let mut table = Vec::new();
    for position in positions {
        for cos_or_sin in [f32::cos, f32::sin] {
            for (coordinate, axis_frequencies) in position.into_iter().zip(frequencies) {
                table.extend(
                    axis_frequencies.iter().map(|frequency| cos_or_sin(coordinate as f32 * frequency)),
                );
            }
        }
    }
    let pairs: usize = frequencies.iter().map(|axis| axis.len()).sum();
    backend.upload(table, 2 * pairs)
}
