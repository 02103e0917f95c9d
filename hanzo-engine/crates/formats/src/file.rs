//! Reads a model's small files, such as configs, tokenizers and templates, and recognizes failed downloads.

use std::fmt::Display;
use std::path::Path;

use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, Result};
use serde_json::Value;

use crate::model_file::ModelFile;

/// The largest config, tokenizer or template that is read.
const MAX_TEXT_BYTES: u64 = 256 << 20;
/// How much of a file [`diagnose_bad_download`] looks at.
pub(crate) const SNIFFED_BYTES: usize = 256;

/// If `bytes` start like something that people often save in place of a model file, says what it is and what to do.
pub(crate) fn diagnose_bad_download(bytes: &[u8]) -> Option<&'static str> {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(SNIFFED_BYTES)]).to_ascii_lowercase();
    let start = start.trim_start_matches('\u{feff}').trim_start();
    if bytes.is_empty() {
        Some("the file is empty; download it again")
    } else if start.starts_with("version https://git-lfs") {
        Some(
            "this is a Git LFS pointer, not the file itself; run `git lfs pull`, or load the model by its Hub id",
        )
    } else if ["<!doctype", "<html", "<head"].iter().any(|tag| start.starts_with(tag)) {
        Some(
            "this is an HTML page, not the file itself; download it from its `resolve` link, or by its Hub id",
        )
    } else {
        None
    }
}

/// Reads all of a file that holds no weights.
pub(crate) fn read_small_file(path: &Path) -> Result<Vec<u8>> {
    let file = ModelFile::open(path)?;
    if file.len > MAX_TEXT_BYTES {
        let limit = ByteSize(MAX_TEXT_BYTES);
        return Err(Error::file(path, format!("it is over the limit of {limit} for a text file")));
    }
    file.read_to_end()
}

/// Reads text as editors save it: UTF-8, or whatever a byte order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_small_file(path)?;
    let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(Error::file(path, "it is not UTF-8 text; save it as UTF-8"));
    }
    Ok(text.into_owned())
}

/// Reads a file that must hold one JSON object.
pub fn read_json(path: &Path) -> Result<Value> {
    parse_json_object(path, &read_text(path)?)
}

/// Parses the text of the file at `path`, which must be one JSON object.
pub(crate) fn parse_json_object(path: &Path, text: &str) -> Result<Value> {
    let value: Value = match serde_json::from_str(text) {
        Ok(value) => value,
        // The first error is the one reported, since its line and column are those of the file.
        Err(error) => serde_json::from_str(&replace_non_finite_numbers(text))
            .map_err(|_| json_error(path, text, error))?,
    };
    if !value.is_object() {
        return Err(Error::file(path, "it does not hold a JSON object"));
    }
    Ok(value)
}

/// The error for a file whose `text` is not valid JSON. A failed download is named as such.
pub fn json_error(path: &Path, text: &str, error: impl Display) -> Error {
    match diagnose_bad_download(text.as_bytes()) {
        Some(reason) => Error::file(path, reason),
        None => Error::file(path, format!("its JSON is damaged: {error}")),
    }
}

/// Replaces `NaN` and `Infinity`, which Python writes and JSON does not have, with `null`.
fn replace_non_finite_numbers(text: &str) -> String {
    const NON_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    let mut json = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    let mut is_escaped = false;
    while let Some(character) = rest.chars().next() {
        if !in_string && let Some(after) = NON_FINITE.iter().find_map(|word| rest.strip_prefix(word)) {
            json.push_str("null");
            rest = after;
            continue;
        }
        if character == '"' && !is_escaped {
            in_string = !in_string;
        }
        is_escaped = character == '\\' && !is_escaped;
        json.push(character);
        rest = &rest[character.len_utf8()..];
    }
    json
}
