//! Getting an image's bytes.

use std::io::Read;
use std::path::Path;

use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_core::request::ImageSource;
use hanzo_engine_core::{Error, Image, Result};

use crate::DecodeMode;
use crate::decode::{convert, decode};
use crate::locate::{download, regular_file};

const MAX_FILE_BYTES: u64 = 256 << 20;

/// `work` should shrink the picture, since a large one holds up the others until it returns.
pub fn with_decoded_image<T>(
    image: &Image,
    detail: DecodeMode,
    work: impl FnOnce(RgbImage) -> Result<T>,
) -> Result<T> {
    let undecodable = |reason| Error::argument("image", format!("it could not be decoded: {reason}"));
    catch_panic(undecodable, || match &*image.0 {
        ImageSource::Pixels(pixels) => convert(pixels, detail, work),
        ImageSource::Encoded(bytes) => decode(bytes, detail, work),
        ImageSource::Path(path) => decode(&read(path)?, detail, work),
        ImageSource::Url { url, public_only } => decode(&download("image", url, *public_only)?, detail, work),
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, file) = (Vec::new(), regular_file("image", path, MAX_FILE_BYTES)?);
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(Error::io(path))?;
    Ok(bytes)
}
