//! Getting an image's bytes.

use std::io::Read;
use std::path::Path;

use super::Detail;
use super::decode::{convert, decode};
use super::locate::{download, regular_file};
use crate::error::contain;
use crate::picture::Picture;
use crate::request::ImageSource;
use crate::{Error, Image, Result};

const MAX_FILE_BYTES: u64 = 256 << 20;

/// `work` should shrink the picture, since a large one holds up the others until it returns.
pub(crate) fn with_picture<T>(
    image: &Image,
    detail: Detail,
    work: impl FnOnce(Picture) -> Result<T>,
) -> Result<T> {
    let undecodable = |reason| Error::argument("image", format!("it could not be decoded: {reason}"));
    contain(undecodable, || match &*image.0 {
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
