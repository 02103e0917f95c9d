//! Reading files, and naming what a wrong one really is.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::{Mmap, MmapOptions};
use serde_json::Value;

use crate::monitor::Size;
use crate::{Error, Result};

/// The largest config, tokenizer or template that is read.
const MAX_TEXT_BYTES: u64 = 256 << 20;
pub(super) const CUT_SHORT: &str = "the file is cut short, perhaps by an interrupted download; get it again";

/// An open file of a model.
#[derive(Debug)]
pub(crate) struct ModelFile {
    pub path: PathBuf,
    pub len: u64,
    file: File,
    whole: OnceLock<Result<Arc<Mmap>>>,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        // Checked first, because opening a pipe would wait for ever.
        let metadata = path.metadata().map_err(Error::io(path))?;
        if !metadata.is_file() {
            return Err(Error::file(path, "it is not a regular file"));
        }
        Ok(Self {
            path: path.into(),
            len: metadata.len(),
            file: File::open(path).map_err(Error::io(path))?,
            whole: OnceLock::new(),
        })
    }

    pub fn metadata(&self) -> std::io::Result<std::fs::Metadata> {
        self.file.metadata()
    }

    /// One map for all that stays in the file, since a process may have only so many.
    pub fn map_whole(&self) -> Result<Arc<Mmap>> {
        self.whole.get_or_init(|| self.map(0, self.len as usize).map(Arc::new)).clone()
    }

    /// Maps part of the file. Its pages stop counting against the process when the map is dropped.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mmap> {
        let len_now = self.metadata().map_err(Error::io(&self.path))?.len();
        if offset.saturating_add(len as u64) > len_now {
            return Err(Error::file(&self.path, CUT_SHORT));
        }
        // SAFETY: the range is inside the file. As with any mapping, another process must not rewrite the file
        // meanwhile: while the model loads, or for as long as it leaves weights there.
        unsafe { MmapOptions::new().offset(offset).len(len).map(&self.file) }.map_err(Error::io(&self.path))
    }
}

/// Recognizes what people often save in place of a model file.
pub(super) fn impostor(bytes: &[u8]) -> Option<&'static str> {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(256)]).to_ascii_lowercase();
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

/// Reads text as editors save it: UTF-8 or UTF-16, with or without a byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let ModelFile { len, mut file, .. } = ModelFile::open(path)?;
    if len > MAX_TEXT_BYTES {
        return Err(Error::file(
            path,
            format!("it is over the limit of {} for a text file", Size(MAX_TEXT_BYTES)),
        ));
    }
    let mut bytes = Vec::with_capacity(len as usize);
    file.read_to_end(&mut bytes).map_err(Error::io(path))?;
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().map(|&pair| unit(pair)))
            .collect::<Result<String, _>>()
            .ok()
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8(rest.to_vec()).ok(),
        _ => String::from_utf8(bytes).ok(),
    };
    text.ok_or_else(|| Error::file(path, "it is not UTF-8 text; save it as UTF-8"))
}

/// Reads a file that must hold one JSON object.
pub(crate) fn read_json(path: &Path) -> Result<Value> {
    parse_json(path, &read_text(path)?)
}

pub(super) fn parse_json(path: &Path, text: &str) -> Result<Value> {
    let parsed = serde_json::from_str(text)
        .or_else(|error| serde_json::from_str(&without_infinities(text)).or(Err(error)));
    match parsed {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(Error::file(path, "it does not hold a JSON object")),
        Err(error) => Err(bad_json(path, text, error)),
    }
}

pub(crate) fn bad_json(path: &Path, text: &str, error: impl std::fmt::Display) -> Error {
    match impostor(text.as_bytes()) {
        Some(reason) => Error::file(path, reason),
        None => Error::file(path, format!("its JSON is damaged: {error}")),
    }
}

/// Python writes `NaN` and `Infinity`, which JSON does not have. They are read as null.
fn without_infinities(text: &str) -> String {
    let (mut out, mut rest) = (String::with_capacity(text.len()), text);
    let (mut quoted, mut escaped) = (false, false);
    while let Some(character) = rest.chars().next() {
        let after_word = ["NaN", "Infinity", "-Infinity"].iter().find_map(|word| rest.strip_prefix(word));
        if let Some(after) = after_word.filter(|_| !quoted) {
            out.push_str("null");
            rest = after;
            continue;
        }
        quoted ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        out.push(character);
        rest = &rest[character.len_utf8()..];
    }
    out
}
