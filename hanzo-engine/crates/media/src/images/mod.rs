//! Turns an image from any source into RGB pixels, and resizes those.

mod decode;
mod memory;
mod resize;

use std::io::Read;
use std::path::Path;

use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::request::ImageSource;
use hanzo_engine_core::{Error, Image, Result};
pub use resize::resize;

use crate::DecodeMode;
use crate::input::{open_file, read_url};

const MAX_FILE_BYTES: u64 = 256 << 20;

/// Decodes `image` to upright, opaque pixels, and passes them to `process`.
///
/// The image counts against the memory for decoding until `process` returns, so `process` should shrink it.
pub fn with_decoded_image<T>(
    image: &Image,
    mode: DecodeMode,
    process: impl FnOnce(RgbImage) -> Result<T>,
) -> Result<T> {
    let on_panic = |reason| Error::argument("image", format!("it could not be decoded: {reason}"));
    catch_panic(on_panic, || {
        let decoded = match &*image.0 {
            ImageSource::Pixels(pixels) => decode::from_pixels(pixels, mode)?,
            ImageSource::Encoded(bytes) => decode::from_file(bytes, mode)?,
            ImageSource::Path(path) => decode::from_file(&read_file(path)?, mode)?,
            ImageSource::Url { url, public_only } => {
                decode::from_file(&read_url("image", url, *public_only)?, mode)?
            }
        };
        let outcome = process(decoded.image);
        drop(decoded.reservation);
        outcome
    })
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let file = open_file("image", path, MAX_FILE_BYTES)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(Error::io(path))?;
    Ok(bytes)
}
