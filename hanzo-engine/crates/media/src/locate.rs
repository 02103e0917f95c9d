//! From a path or a URL to a file. `name` is that of the argument which gave it.

use std::fs::File;
use std::path::Path;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, Result};

pub(super) fn regular_file(name: &'static str, path: &Path, max_bytes: u64) -> Result<File> {
    let unreadable = |reason: &dyn std::fmt::Display| {
        Error::argument(name, format!("cannot read {}: {reason}", path.display()))
    };
    // Checked first, because opening a pipe would wait for ever.
    match path.metadata().map_err(|error| unreadable(&error))? {
        file if !file.is_file() => Err(unreadable(&"it is not a regular file")),
        file if file.len() > max_bytes => {
            Err(unreadable(&format!("it is over the limit of {}", ByteSize(max_bytes))))
        }
        _ => File::open(path).map_err(|error| unreadable(&error)),
    }
}

#[cfg_attr(not(feature = "hub"), expect(unused_variables))]
pub(super) fn download(name: &'static str, url: &str, public_only: bool) -> Result<Vec<u8>> {
    let url = url.trim();
    if url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
        return data_of(name, url);
    }
    #[cfg(feature = "hub")]
    return hanzo_engine_core::budget::with_download_permit(|| {
        crate::fetch::download(url, crate::fetch::FetchLimits { public_only, ..Default::default() }, None)
            .map(|download| download.bytes)
            .map_err(|reason| Error::argument(name, format!("cannot fetch `{url:.200}`: {reason}")))
    });
    #[cfg(not(feature = "hub"))]
    Err(crate::missing_feature_error("hub", "URLs"))
}

/// The stated type is ignored, since clients often get it wrong. So are line breaks and missing padding.
fn data_of(name: &'static str, uri: &str) -> Result<Vec<u8>> {
    let (_, text) = uri
        .split_once(";base64,")
        .ok_or_else(|| Error::argument(name, "a data URI must start like `data:image/png;base64,`"))?;
    let digits = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(|byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        digit => digit,
    });
    let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let bytes = GeneralPurpose::new(&STANDARD, config).decode(digits.collect::<Vec<_>>());
    bytes.map_err(|error| Error::argument(name, format!("its data is not base64: {error}")))
}
