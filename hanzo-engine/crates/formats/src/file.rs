//! Reading files, and naming what a wrong one really is.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, Result};
use memmap2::{Mmap, MmapOptions};
use serde_json::Value;

/// The largest config, tokenizer or template that is read.
const MAX_TEXT_BYTES: u64 = 256 << 20;
pub(super) const CUT_SHORT: &str = "the file is cut short, perhaps by an interrupted download; get it again";

const CHANGED: &str = "the file was changed while the model was using it; load the model again. \
                       To replace such a file, write the new one beside it and rename that";
const VERIFIED_AT_ONCE: usize = 1 << 20;

/// The hash that some bytes of a file had when they were written.
#[derive(Debug)]
pub(super) struct Checksum {
    /// What they hold, as a message names it.
    pub subject: String,
    pub bytes: Range<u64>,
    pub hash: blake3::Hash,
}

/// An open file of a model.
#[derive(Debug)]
pub struct ModelFile {
    pub path: PathBuf,
    pub len: u64,
    /// When it had last been written, as of its opening.
    modified: Option<SystemTime>,
    file: File,
    /// Those that its format records.
    pub(super) checksums: Vec<Checksum>,
    whole: OnceLock<Result<Arc<Mmap>>>,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        // Checked first, because opening a pipe would wait for ever.
        let metadata = path.metadata().map_err(Error::io(path))?;
        if !metadata.is_file() {
            return Err(Error::file(path, "it is not a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        let metadata = file.metadata().map_err(Error::io(path))?;
        Ok(Self {
            path: path.into(),
            len: metadata.len(),
            modified: metadata.modified().ok(),
            file,
            checksums: Vec::new(),
            whole: OnceLock::new(),
        })
    }

    pub fn metadata(&self) -> std::io::Result<std::fs::Metadata> {
        self.file.metadata()
    }

    /// Fails if it has been written since it was opened. Renaming or deleting it changes nothing.
    pub(super) fn check_unchanged(&self) -> Result<()> {
        // A network file system can fail to answer for a moment, and that says nothing of the file.
        match self.metadata() {
            Ok(now) if now.len() != self.len || now.modified().ok() != self.modified => {
                Err(Error::file(&self.path, CHANGED))
            }
            _ => Ok(()),
        }
    }

    /// Whether anything besides this file holds its whole map.
    pub(super) fn is_mapped(&self) -> bool {
        matches!(self.whole.get(), Some(Ok(map)) if Arc::strong_count(map) > 1)
    }

    pub(super) fn has_checksums(&self) -> bool {
        !self.checksums.is_empty()
    }

    /// Reads all that has a checksum. `proceed` is called before each piece, and can wait or fail.
    pub(super) fn verify(&self, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        self.checksums.iter().try_for_each(|checksum| self.verify_part(checksum, proceed))
    }

    /// It reads without a map, so that a file that shrinks meanwhile is an error and not SIGBUS.
    pub(super) fn verify_part(&self, checksum: &Checksum, proceed: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut hasher = blake3::Hasher::new();
        let mut piece = Vec::new();
        for offset in checksum.bytes.clone().step_by(VERIFIED_AT_ONCE) {
            proceed()?;
            piece.resize((checksum.bytes.end - offset).min(VERIFIED_AT_ONCE as u64) as usize, 0);
            read_at(&self.file, offset, &mut piece).map_err(Error::io(&self.path))?;
            hasher.update(&piece);
        }
        if hasher.finalize() != checksum.hash {
            let subject = &checksum.subject;
            let reason = format!(
                "{subject} does not match its checksum, so the file is damaged; get or write it again"
            );
            return Err(Error::file(&self.path, reason));
        }
        Ok(())
    }

    /// One map for all that stays in the file, since a process may have only so many.
    pub fn map_whole(&self) -> Result<Arc<Mmap>> {
        self.whole.get_or_init(|| self.map(0, self.len as usize).map(Arc::new)).clone()
    }

    /// Maps part of the file. Its pages stop counting against the process when the map is dropped.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mmap> {
        self.check_unchanged()?;
        if offset.saturating_add(len as u64) > self.len {
            return Err(Error::file(&self.path, CUT_SHORT));
        }
        // SAFETY: the range is inside the file. As with any mapping, another process must not rewrite the file
        // meanwhile: while the model loads, or for as long as it leaves weights there. `MappedFiles` notices one that
        // has done so between two steps.
        unsafe { MmapOptions::new().offset(offset).len(len).map(&self.file) }.map_err(Error::io(&self.path))
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> std::io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, offset: u64, bytes: &mut [u8]) -> std::io::Result<()> {
    std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(offset))?;
    file.read_exact(bytes)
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

/// Reads a file that holds no weights, such as a config or a tokenizer.
pub(super) fn read_small(path: &Path) -> Result<Vec<u8>> {
    let ModelFile { len, mut file, .. } = ModelFile::open(path)?;
    if len > MAX_TEXT_BYTES {
        return Err(Error::file(
            path,
            format!("it is over the limit of {} for a text file", ByteSize(MAX_TEXT_BYTES)),
        ));
    }
    let mut bytes = Vec::with_capacity(len as usize);
    file.read_to_end(&mut bytes).map_err(Error::io(path))?;
    Ok(bytes)
}

/// Reads text as editors save it: UTF-8 or UTF-16, with or without a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_small(path)?;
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
pub fn read_json(path: &Path) -> Result<Value> {
    parse_json(path, &read_text(path)?)
}

pub(super) fn parse_json(path: &Path, text: &str) -> Result<Value> {
    let parsed = serde_json::from_str(text)
        .or_else(|error| serde_json::from_str(&without_infinities(text)).or(Err(error)));
    match parsed {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(Error::file(path, "it does not hold a JSON object")),
        Err(error) => Err(json_error(path, text, error)),
    }
}

pub fn json_error(path: &Path, text: &str, error: impl std::fmt::Display) -> Error {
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
