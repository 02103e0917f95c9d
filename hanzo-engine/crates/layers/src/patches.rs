//! From a picture to a row for each of its squares.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::RgbImage;

use crate::weights::{Linear, Weights};

/// For each channel, what each byte stands for.
pub type NormalizationTable = [[f32; 256]; 3];
/// A patch's row and column.
pub type PatchPosition = [usize; 2];

/// A picture as a model takes it: three floats for each pixel, row after row.
pub struct NormalizedImage {
    pub width: usize,
    pub values: Vec<[f32; 3]>,
}

pub struct PatchEmbedding {
    pub patch_size: usize,
    levels: NormalizationTable,
    embedding: Linear,
}

impl NormalizedImage {
    pub fn new(picture: &RgbImage, levels: &NormalizationTable) -> Self {
        let level = |&[red, green, blue]: &[u8; 3]| {
            [levels[0][usize::from(red)], levels[1][usize::from(green)], levels[2][usize::from(blue)]]
        };
        Self { width: picture.width, values: picture.pixels.as_chunks().0.iter().map(level).collect() }
    }

    /// PyTorch's bicubic interpolation to a square, which neither smooths nor rounds.
    pub fn resize_bicubic(&self, side: usize) -> Self {
        const SHARPNESS: f32 = -0.75;
        let weight = |distance: f32| match distance.abs() {
            near @ ..=1.0 => ((SHARPNESS + 2.0) * near - (SHARPNESS + 3.0)) * near * near + 1.0,
            far => (((far - 5.0) * far + 8.0) * far - 4.0) * SHARPNESS,
        };
        let taps = |len: usize| {
            Vec::from_iter((0..side).map(|at| {
                let centre = (at as f32 + 0.5) * (len as f32 / side as f32) - 0.5;
                [-1.0, 0.0, 1.0, 2.0]
                    .map(|step| centre.floor() + step)
                    .map(|tap| ((tap as usize).min(len - 1), weight(tap - centre)))
            }))
        };
        let (rows, columns) = (taps(self.values.len() / self.width), taps(self.width));
        let mut values = vec![[0.0; 3]; side * side];
        for (at, sums) in values.iter_mut().enumerate() {
            for (row, down) in rows[at / side] {
                for (column, across) in columns[at % side] {
                    let pixel = self.values[row * self.width + column];
                    sums.iter_mut().zip(pixel).for_each(|(sum, value)| *sum += value * down * across);
                }
            }
        }
        Self { width: side, values }
    }
}

impl PatchEmbedding {
    /// A kernel made for video is summed over its frames, which for an image are all the same.
    pub fn load(
        weights: &Weights,
        width: usize,
        side: usize,
        frames: usize,
        levels: NormalizationTable,
    ) -> Result<Self> {
        let area = side * side;
        let kernel = match (frames, weights.has("weight.1")) {
            (1, _) if weights.columns_of("weight")? != side => {
                weights.values("weight", &[width, 3 * area])?
            }
            (1, _) => weights.values("weight", &[width, 3, side, side])?,
            // GGUF keeps two frames apart.
            (_, true) => {
                let frame = |name| weights.values(name, &[width, 3, side, side]);
                frame("weight")?
                    .iter()
                    .zip(frame("weight.1")?)
                    .map(|(first, second)| first + second)
                    .collect()
            }
            _ => {
                let all = weights.values("weight", &[width, 3, frames, side, side])?;
                let sum = |channel: &[f32], at: usize| channel[at..].iter().step_by(area).sum::<f32>();
                all.chunks(frames * area)
                    .flat_map(|channel| (0..area).map(move |at| sum(channel, at)))
                    .collect()
            }
        };
        Ok(Self { patch_size: side, levels, embedding: weights.linear_from_values(&kernel, 3 * area)? })
    }

    pub fn normalize(&self, picture: &RgbImage) -> NormalizedImage {
        NormalizedImage::new(picture, &self.levels)
    }

    pub fn embed(
        &self,
        colours: &NormalizedImage,
        places: &[PatchPosition],
        backend: &dyn Backend,
    ) -> Tensor<2> {
        let (side, width) = (self.patch_size, 3 * self.patch_size * self.patch_size);
        let mut values = Vec::with_capacity(places.len() * width);
        for &[row, column] in places {
            for channel in 0..3 {
                for line in colours.values.chunks_exact(colours.width).skip(row * side).take(side) {
                    values.extend(line[column * side..][..side].iter().map(|pixel| pixel[channel]));
                }
            }
        }
        self.embedding.forward(backend.upload(values, width))
    }
}

/// The patches of so many rows and columns of square blocks, block after block.
pub fn block_order([rows, columns]: [usize; 2], block: usize) -> Vec<PatchPosition> {
    let area = block * block;
    let place = |at: usize| {
        [at / area / columns * block + at % area / block, at / area % columns * block + at % block]
    };
    (0..rows * columns * area).map(place).collect()
}

/// What rotates heads by their tokens' places, given the frequencies of the pairs that turn with each direction.
pub fn axial_rope_table<const AXES: usize>(
    places: impl IntoIterator<Item = [usize; AXES]>,
    frequencies: [&[f32]; AXES],
    backend: &dyn Backend,
) -> Tensor<2> {
    let mut table = Vec::new();
    for place in places {
        for function in [f32::cos, f32::sin] {
            for (at, frequencies) in place.into_iter().zip(frequencies) {
                table.extend(frequencies.iter().map(|frequency| function(at as f32 * frequency)));
            }
        }
    }
    backend.upload(table, 2 * frequencies.iter().map(|own| own.len()).sum::<usize>())
}
