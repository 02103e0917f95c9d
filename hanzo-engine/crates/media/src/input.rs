//! Gets an input's bytes from a path or a URL. `argument` is the name that errors give it: `image` or `audio`.

use std::fmt::Display;
use std::fs::File;
use std::path::Path;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, Result};

/// Opens a regular file of up to `max_bytes`.
pub(crate) fn open_file(argument: &'static str, path: &Path, max_bytes: u64) -> Result<File> {
    let unreadable =
        |reason: &dyn Display| Error::argument(argument, format!("cannot read {}: {reason}", path.display()));
    // The type is checked before opening, because opening a pipe would block for ever.
    let metadata = path.metadata().map_err(|error| unreadable(&error))?;
    if !metadata.is_file() {
        return Err(unreadable(&"it is not a regular file"));
    }
    if metadata.len() > max_bytes {
        return Err(unreadable(&format!("it is over the limit of {}", ByteSize(max_bytes))));
    }
    File::open(path).map_err(|error| unreadable(&error))
}

/// Reads a `data:`, `http:` or `https:` URL. With `public_only`, it must not lead to a private address.
pub(crate) fn read_url(argument: &'static str, url: &str, public_only: bool) -> Result<Vec<u8>> {
    let url = url.trim();
    if url.get(.."data:".len()).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
        return decode_data_uri(argument, url);
    }
    download(argument, url, public_only)
}

#[cfg(feature = "hub")]
fn download(argument: &'static str, url: &str, public_only: bool) -> Result<Vec<u8>> {
    use crate::fetch::{self, FetchLimits};

    let limits = FetchLimits { public_only, ..FetchLimits::default() };
    hanzo_engine_core::budget::with_download_permit(|| match fetch::download(url, limits, None) {
        Ok(download) => Ok(download.bytes),
        Err(reason) => Err(Error::argument(argument, format!("cannot fetch `{url:.200}`: {reason}"))),
    })
}

#[cfg(not(feature = "hub"))]
fn download(_: &'static str, _: &str, _: bool) -> Result<Vec<u8>> {
    Err(crate::missing_feature_error("hub", "URLs"))
}

/// Decodes what clients really send. The stated type is ignored, since it is often wrong. Line breaks, missing padding
/// and the URL-safe alphabet are accepted.
fn decode_data_uri(argument: &'static str, uri: &str) -> Result<Vec<u8>> {
    let Some((_, encoded)) = uri.split_once(";base64,") else {
        return Err(Error::argument(argument, "a data URI must start like `data:image/png;base64,`"));
    };
    let to_standard_alphabet = |digit| match digit {
        b'-' => b'+',
        b'_' => b'/',
        digit => digit,
    };
    let digits: Vec<_> =
        encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(to_standard_alphabet).collect();
    let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    GeneralPurpose::new(&STANDARD, config)
        .decode(digits)
        .map_err(|error| Error::argument(argument, format!("its data is not base64: {error}")))
}
