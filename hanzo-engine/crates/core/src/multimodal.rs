//! Decoded images, and the tiles that a model looks at or listens to.

use std::ops::Range;

use crate::budget::Lease;

/// Pixels of three bytes, row after row.
///
/// A picture with no pixels stands for its size alone. It is resized and cut like any other at no cost, which is how
/// an image's tokens are counted.
#[derive(Clone, Default, PartialEq)]
pub struct RgbImage {
    pub width: usize,
    pub height: usize,
    pub pixels: Vec<u8>,
}

/// Stands for a tile's contents in the caches.
pub type Digest = [u8; 32];

/// A picture or a stretch of sound that is encoded in one go, into a grid of tokens.
#[derive(Default)]
pub struct MultimodalItem {
    pub image: RgbImage,
    /// A small copy of the whole, for a tower that cuts `picture` into crops. It may be empty.
    pub thumbnail: RgbImage,
    /// A sound's spectrogram, frame after frame.
    pub spectrogram: Vec<f32>,
    /// What else an architecture's cutter tells its tower, such as how much of the contents is not padding.
    pub encoder_args: [usize; 3],
    pub rows: usize,
    pub columns: usize,
    pub digest: Digest,
    /// Counts its bytes against the budget of all requests.
    pub lease: Option<Lease>,
}

impl RgbImage {
    pub fn size_only(width: usize, height: usize) -> Self {
        Self { width, height, pixels: Vec::new() }
    }

    pub fn crop(&self, columns: Range<usize>, rows: Range<usize>) -> Self {
        let lines = self.pixels.chunks_exact(3 * self.width).take(rows.end).skip(rows.start);
        let pixels = Vec::from_iter(lines.map(|line| &line[3 * columns.start..3 * columns.end])).concat();
        Self { width: columns.len(), height: rows.len(), pixels }
    }

    /// Its parts of this width and height, row after row.
    pub fn crops(&self, [width, height]: [usize; 2]) -> impl Iterator<Item = Self> {
        let across = self.width / width;
        (0..across * (self.height / height)).map(move |index| {
            let (left, top) = (index % across * width, index / across * height);
            self.crop(left..left + width, top..top + height)
        })
    }

    /// Puts it on a larger canvas of one colour, this far from the left and the top.
    pub fn padded(&self, [width, height]: [usize; 2], [left, top]: [usize; 2], colour: [u8; 3]) -> Self {
        if self.pixels.is_empty() {
            return Self::size_only(width, height);
        }
        let mut pixels = colour.repeat(width * height);
        for (line, own) in
            pixels.chunks_exact_mut(3 * width).skip(top).zip(self.pixels.chunks_exact(3 * self.width))
        {
            line[3 * left..][..own.len()].copy_from_slice(own);
        }
        Self { width, height, pixels }
    }

    pub fn centred(&self, [width, height]: [usize; 2], colour: [u8; 3]) -> Self {
        self.padded([width, height], [(width - self.width) / 2, (height - self.height) / 2], colour)
    }
}

impl MultimodalItem {
    pub fn new(picture: RgbImage, rows: usize, columns: usize) -> Self {
        Self { image: picture, rows, columns, ..Self::default() }.with_digest()
    }

    /// A picture whose tokens are not a plain grid.
    pub fn with_crops(picture: RgbImage, overview: RgbImage, notes: [usize; 3], tokens: usize) -> Self {
        Self {
            image: picture,
            thumbnail: overview,
            encoder_args: notes,
            rows: 1,
            columns: tokens,
            ..Self::default()
        }
        .with_digest()
    }

    pub fn audio(frames: Vec<f32>, notes: [usize; 3], tokens: usize) -> Self {
        Self { spectrogram: frames, encoder_args: notes, rows: 1, columns: tokens, ..Self::default() }
            .with_digest()
    }

    fn with_digest(self) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.image.width.to_le_bytes()).update(&self.image.pixels);
        hasher.update(&self.thumbnail.pixels).update(bytemuck::cast_slice(&self.spectrogram));
        // Saved contexts know a plain picture by its pixels alone.
        if self.encoder_args != [0; 3] {
            hasher.update(bytemuck::cast_slice(&self.encoder_args));
        }
        Self { digest: hasher.finalize().into(), ..self }
    }

    pub fn num_tokens(&self) -> usize {
        self.rows * self.columns
    }

    pub fn bytes(&self) -> usize {
        self.image.pixels.len() + self.thumbnail.pixels.len() + size_of_val(&*self.spectrogram)
    }

    pub fn is_audio(&self) -> bool {
        !self.spectrogram.is_empty()
    }
}

impl std::fmt::Debug for RgbImage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Picture({}x{})", self.width, self.height)
    }
}

impl std::fmt::Debug for MultimodalItem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tile({}x{} tokens)", self.columns, self.rows)
    }
}
