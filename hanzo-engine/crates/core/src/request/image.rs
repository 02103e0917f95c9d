//! An image in a message.

use std::path::PathBuf;
use std::sync::Arc;

/// A PNG, JPEG, WebP, GIF, BMP or TIFF image of up to 67 million pixels. It is read when its request is sent.
///
/// Its EXIF orientation is applied, and what is transparent becomes white. Clones share their data.
#[derive(Clone, PartialEq)]
pub struct Image(pub Arc<ImageSource>);

/// Where an image's data is. With `public_only`, a URL may not lead to this machine or a private network.
#[derive(PartialEq)]
pub enum ImageSource {
    #[cfg(feature = "vision")]
    Pixels(image::DynamicImage),
    Encoded(Vec<u8>),
    Path(PathBuf),
    Url {
        url: String,
        public_only: bool,
    },
}

impl Image {
    /// The contents of an image file.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new(ImageSource::Encoded(bytes.into())))
    }

    /// An image file of up to 256 MiB.
    pub fn from_path(path: impl Into<PathBuf>) -> Self {
        Self(Arc::new(ImageSource::Path(path.into())))
    }

    /// A `data:` URI, or an HTTP URL that gives up to 32 MiB within 20 seconds and 5 redirects.
    pub fn from_url(url: impl Into<String>) -> Self {
        Self(Arc::new(ImageSource::Url { url: url.into(), public_only: false }))
    }

    /// Like [`from_url`](Self::from_url), for URLs from other people: it never connects to this machine or
    /// to a private network, even by a redirect, and so uses no proxy.
    pub fn from_public_url(url: impl Into<String>) -> Self {
        Self(Arc::new(ImageSource::Url { url: url.into(), public_only: true }))
    }
}

#[cfg(feature = "vision")]
impl From<image::DynamicImage> for Image {
    fn from(pixels: image::DynamicImage) -> Self {
        Self(Arc::new(ImageSource::Pixels(pixels)))
    }
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &*self.0 {
            #[cfg(feature = "vision")]
            ImageSource::Pixels(pixels) => write!(f, "Image({}x{})", pixels.width(), pixels.height()),
            ImageSource::Encoded(bytes) => write!(f, "Image({} bytes)", bytes.len()),
            ImageSource::Path(path) => write!(f, "Image({})", path.display()),
            ImageSource::Url { url, .. } => write!(f, "Image({url:.80})"),
        }
    }
}
