//! Getting an image's bytes.

use std::path::Path;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::decode::{convert, decode};
use crate::error::contain;
use crate::monitor::Size;
use crate::picture::Picture;
use crate::request::ImageSource;
use crate::{Error, Image, Result};

const MAX_FILE_BYTES: u64 = 256 << 20;

/// `work` should shrink the picture, since a large one holds up the others until it returns.
pub(crate) fn with_picture<T>(image: &Image, work: impl FnOnce(Picture) -> Result<T>) -> Result<T> {
    let undecodable = |reason| Error::argument("image", format!("it could not be decoded: {reason}"));
    contain(undecodable, || match &*image.0 {
        ImageSource::Pixels(pixels) => convert(pixels, work),
        ImageSource::Encoded(bytes) => decode(bytes, work),
        ImageSource::Path(path) => decode(&read(path)?, work),
        ImageSource::Url { url, public_only } => decode(&download(url.trim(), *public_only)?, work),
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |reason: &dyn std::fmt::Display| {
        Error::argument("image", format!("cannot read {}: {reason}", path.display()))
    };
    // Checked first, because opening a pipe would wait for ever.
    match path.metadata().map_err(|error| unreadable(&error))? {
        file if !file.is_file() => Err(unreadable(&"it is not a regular file")),
        file if file.len() > MAX_FILE_BYTES => {
            Err(unreadable(&format!("it is over the limit of {}", Size(MAX_FILE_BYTES))))
        }
        _ => std::fs::read(path).map_err(|error| unreadable(&error)),
    }
}

#[cfg_attr(not(feature = "hub"), expect(unused_variables))]
fn download(url: &str, public_only: bool) -> Result<Vec<u8>> {
    if url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
        return data_of(url);
    }
    #[cfg(feature = "hub")]
    return super::fetch::download(url, super::fetch::Rules { public_only, ..Default::default() }, None)
        .map(|download| download.bytes)
        .map_err(|reason| Error::argument("image", format!("cannot fetch `{url:.200}`: {reason}")));
    #[cfg(not(feature = "hub"))]
    Err(Error::Unsupported("this build lacks the `hub` feature, which images at URLs need".into()))
}

/// The stated type is ignored, since clients often get it wrong. So are line breaks and missing padding.
fn data_of(uri: &str) -> Result<Vec<u8>> {
    let (_, text) = uri
        .split_once(";base64,")
        .ok_or_else(|| Error::argument("image", "a data URI must start like `data:image/png;base64,`"))?;
    let digits = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(|byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        digit => digit,
    });
    let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let bytes = GeneralPurpose::new(&STANDARD, config).decode(digits.collect::<Vec<_>>());
    bytes.map_err(|error| Error::argument("image", format!("its data is not base64: {error}")))
}
