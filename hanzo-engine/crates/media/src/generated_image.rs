//! An image that a diffusion model has generated.

use hanzo_engine_core::{Error, Result};
use image::{ImageFormat, RgbImage};

/// One of a request's images.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct GeneratedImage {
    /// Its pixels.
    pub image: RgbImage,
    /// The seed with which a request gives this image as its first.
    pub seed: u64,
}

impl GeneratedImage {
    #[doc(hidden)]
    pub fn new(image: RgbImage, seed: u64) -> Self {
        Self { image, seed }
    }

    /// The image as a PNG file.
    pub fn to_png(&self) -> Result<Vec<u8>> {
        let mut file = std::io::Cursor::new(Vec::new());
        self.image
            .write_to(&mut file, ImageFormat::Png)
            .map_err(|error| Error::Internal(format!("cannot write a PNG: {error}")))?;
        Ok(file.into_inner())
    }
}

impl std::fmt::Debug for GeneratedImage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GeneratedImage({}x{}, seed {})", self.image.width(), self.image.height(), self.seed)
    }
}
