//! Decoded images, and the multimodal items that a vision or audio encoder takes.

use std::ops::Range;

use crate::budget::Lease;

/// A BLAKE3 hash, which stands for some contents in a cache's keys.
pub type Digest = [u8; 32];

/// An image with three bytes to a pixel, in row-major order.
///
/// An image with no pixels stands for its size alone. It is resized and cropped like any other at no cost, which is how an
/// image's tokens are counted without decoding it.
#[derive(Clone, Default, PartialEq)]
pub struct RgbImage {
    pub width: usize,
    pub height: usize,
    pub pixels: Vec<u8>,
}

impl RgbImage {
    pub fn size_only(width: usize, height: usize) -> Self {
        Self { width, height, pixels: Vec::new() }
    }

    pub fn crop(&self, columns: Range<usize>, rows: Range<usize>) -> Self {
        let lines = self.pixels.chunks_exact(3 * self.width).take(rows.end).skip(rows.start);
        let parts: Vec<&[u8]> = lines.map(|line| &line[3 * columns.start..3 * columns.end]).collect();
        Self { width: columns.len(), height: rows.len(), pixels: parts.concat() }
    }

    /// Cuts the image into a grid of crops of this size, in row-major order. Any remainder at the edges is left out.
    pub fn crops(&self, [width, height]: [usize; 2]) -> impl Iterator<Item = Self> {
        let grid_columns = self.width / width;
        let grid_rows = self.height / height;
        (0..grid_rows * grid_columns).map(move |index| {
            let left = index % grid_columns * width;
            let top = index / grid_columns * height;
            self.crop(left..left + width, top..top + height)
        })
    }

    /// Puts the image on a larger canvas of one colour, this far from its left and top edges.
    pub fn padded(&self, [width, height]: [usize; 2], [left, top]: [usize; 2], colour: [u8; 3]) -> Self {
        if self.pixels.is_empty() {
            return Self::size_only(width, height);
        }
        let mut pixels = colour.repeat(width * height);
        let canvas_lines = pixels.chunks_exact_mut(3 * width).skip(top);
        for (canvas_line, line) in canvas_lines.zip(self.pixels.chunks_exact(3 * self.width)) {
            canvas_line[3 * left..][..line.len()].copy_from_slice(line);
        }
        Self { width, height, pixels }
    }

    /// Puts the image in the middle of a larger canvas of one colour.
    pub fn centred(&self, [width, height]: [usize; 2], colour: [u8; 3]) -> Self {
        self.padded([width, height], [(width - self.width) / 2, (height - self.height) / 2], colour)
    }
}

impl std::fmt::Debug for RgbImage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RgbImage({}x{})", self.width, self.height)
    }
}

/// The input of one call of an encoder: an image, a crop of one, or a stretch of audio.
///
/// Its output replaces `rows * columns` consecutive placeholder tokens of the prompt.
#[derive(Default)]
pub struct MultimodalItem {
    pub image: RgbImage,
    /// A small copy of the whole image, for an encoder that cuts `image` into crops. It may be empty.
    pub thumbnail: RgbImage,
    /// An audio item's features, frame after frame.
    pub spectrogram: Vec<f32>,
    /// Whatever else a model's processor has to tell its encoder, such as how much of the input is not padding.
    pub encoder_args: [usize; 3],
    /// The height of the grid of tokens. It is 1 if the tokens are not a grid.
    pub rows: usize,
    pub columns: usize,
    /// Stands for the contents in the encoder cache and the prefix cache.
    pub digest: Digest,
    /// Counts the item's bytes against the media budget of all requests.
    pub lease: Option<Lease>,
}

impl MultimodalItem {
    /// An image that becomes a grid of tokens.
    pub fn new(image: RgbImage, rows: usize, columns: usize) -> Self {
        Self { image, rows, columns, ..Self::default() }.with_digest()
    }

    /// An image that its encoder cuts into crops, so that its tokens are not a plain grid.
    pub fn with_crops(
        image: RgbImage,
        thumbnail: RgbImage,
        encoder_args: [usize; 3],
        num_tokens: usize,
    ) -> Self {
        Self { image, thumbnail, encoder_args, rows: 1, columns: num_tokens, ..Self::default() }.with_digest()
    }

    pub fn audio(spectrogram: Vec<f32>, encoder_args: [usize; 3], num_tokens: usize) -> Self {
        Self { spectrogram, encoder_args, rows: 1, columns: num_tokens, ..Self::default() }.with_digest()
    }

    /// The digest goes into the names of the disk prefix cache's files, so what it covers must not change.
    fn with_digest(self) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.image.width.to_le_bytes());
        hasher.update(&self.image.pixels);
        hasher.update(&self.thumbnail.pixels);
        hasher.update(bytemuck::cast_slice(&self.spectrogram));
        // A plain image's digest covers only its width and its pixels.
        if self.encoder_args != [0; 3] {
            hasher.update(bytemuck::cast_slice(&self.encoder_args));
        }
        Self { digest: hasher.finalize().into(), ..self }
    }

    pub fn num_tokens(&self) -> usize {
        self.rows * self.columns
    }

    /// The memory that the pixels and the spectrogram take.
    pub fn bytes(&self) -> usize {
        self.image.pixels.len() + self.thumbnail.pixels.len() + size_of_val(&*self.spectrogram)
    }

    pub fn is_audio(&self) -> bool {
        !self.spectrogram.is_empty()
    }
}

impl std::fmt::Debug for MultimodalItem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "MultimodalItem({}x{} tokens)", self.columns, self.rows)
    }
}
