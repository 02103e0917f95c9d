//! Parses a GGUF header from untrusted bytes.
//!
//! Every count is checked against a limit, and against the bytes that are left, before anything is allocated for it.

use std::ops::Range;

use super::metadata::value_type;
use super::{Metadata, Value};
use crate::file::diagnose_bad_download;
use crate::model_file::TRUNCATED;

pub(super) const MAX_BYTES: usize = 256 << 20;
/// The most items in all the lists of a file together. The largest vocabularies take about a million.
const MAX_LIST_ITEMS: usize = 1 << 22;
/// The most keys, and the most tensors.
const MAX_ENTRIES: usize = 1 << 18;
const MAX_LIST_DEPTH: usize = 4;
const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;

pub(super) struct Header {
    pub metadata: Metadata,
    /// Each key, and where the header has its type and value.
    pub value_ranges: Vec<(String, Range<usize>)>,
    pub tensors: Vec<TensorEntry>,
    /// The offset of the tensors' data from the start of the header.
    pub data_start: u64,
}

pub(super) struct TensorEntry {
    pub name: String,
    /// Outermost dimension first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// The offset from [`Header::data_start`].
    pub offset: u64,
}

/// The error is a reason, to which the caller adds the file's name.
type Result<T> = std::result::Result<T, String>;

impl Header {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let rest = bytes.strip_prefix(b"GGUF").ok_or_else(|| explain_wrong_magic(bytes))?;
        let mut reader = Reader { rest, total_len: bytes.len(), list_items_left: MAX_LIST_ITEMS };
        match reader.u32()? {
            2 | 3 => {}
            0x0200_0000 | 0x0300_0000 => return Err("it is big-endian; use a little-endian file".into()),
            version => {
                return Err(format!("it has GGUF version {version}, and only versions 2 and 3 are read"));
            }
        }
        let tensor_count = reader.count("tensors", MAX_ENTRIES)?;
        let key_count = reader.count("keys", MAX_ENTRIES)?;

        let mut metadata = Metadata::new();
        let mut value_ranges = Vec::new();
        for _ in 0..key_count {
            let key = reader.string()?;
            let start = reader.position();
            let type_id = reader.u32()?;
            metadata.insert(key.clone(), reader.value(type_id, 0)?);
            value_ranges.push((key, start..reader.position()));
        }
        let alignment = alignment(&metadata)?;
        let tensors = (0..tensor_count).map(|_| reader.tensor(alignment)).collect::<Result<_>>()?;
        let data_start = (reader.position() as u64).next_multiple_of(alignment);
        Ok(Self { metadata, value_ranges, tensors, data_start })
    }
}

/// The architecture that the first bytes of a file name. It is `None` unless that is the first key, as llama.cpp writes it.
pub(crate) fn leading_architecture(start: &[u8]) -> Option<String> {
    let mut reader =
        Reader { rest: start.strip_prefix(b"GGUF")?, total_len: start.len(), list_items_left: 0 };
    let _version_and_counts: [u8; 20] = reader.take().ok()?;
    if reader.string().ok()? != "general.architecture" || reader.u32().ok()? != value_type::STRING {
        return None;
    }
    reader.string().ok()
}

fn explain_wrong_magic(bytes: &[u8]) -> &'static str {
    if let Some(reason) = diagnose_bad_download(bytes) {
        return reason;
    }
    match bytes {
        _ if b"GGUF".starts_with(bytes) => TRUNCATED,
        // `ggml`, `ggjt` or `ggmf`, as a little-endian number.
        [b'l' | b't' | b'f', b'm' | b'j', b'g', b'g', ..] => {
            "this is the older GGML format; convert it to GGUF"
        }
        _ => "it is not a GGUF file; give a .gguf file, a model's folder or a Hub id",
    }
}

fn alignment(metadata: &Metadata) -> Result<u64> {
    match metadata.get("general.alignment") {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(&Value::Int(alignment @ 1..=0xffff_ffff)) if alignment.count_ones() == 1 => Ok(alignment as u64),
        Some(other) => Err(format!("its alignment, {}, is not a power of two", other.to_json())),
    }
}

struct Reader<'a> {
    /// The bytes that have not been read.
    rest: &'a [u8],
    total_len: usize,
    list_items_left: usize,
}

impl Reader<'_> {
    fn position(&self) -> usize {
        self.total_len - self.rest.len()
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(TRUNCATED)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_le_bytes)
    }

    /// Reads a count of items that each take at least a byte. `items` names them in an error.
    fn count(&mut self, items: &str, limit: usize) -> Result<usize> {
        let count = self.u64()?;
        if count > limit as u64 {
            return Err(format!("its header declares {count} {items}, and the limit is {limit}"));
        }
        if count > self.rest.len() as u64 {
            return Err(TRUNCATED.into());
        }
        Ok(count as usize)
    }

    fn string(&mut self) -> Result<String> {
        let len = self.count("bytes of text", MAX_BYTES)?;
        let (bytes, rest) = self.rest.split_at(len);
        self.rest = rest;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }

    /// `depth` is the number of lists around the value.
    fn value(&mut self, type_id: u32, depth: usize) -> Result<Value> {
        Ok(match type_id {
            value_type::U8 => Value::Int(u8::from_le_bytes(self.take()?).into()),
            value_type::I8 => Value::Int(i8::from_le_bytes(self.take()?).into()),
            value_type::U16 => Value::Int(u16::from_le_bytes(self.take()?).into()),
            value_type::I16 => Value::Int(i16::from_le_bytes(self.take()?).into()),
            value_type::U32 => Value::Int(self.u32()?.into()),
            value_type::I32 => Value::Int(i32::from_le_bytes(self.take()?).into()),
            value_type::U64 => Value::Int(self.u64()?.try_into().unwrap_or(i64::MAX)),
            value_type::I64 => Value::Int(i64::from_le_bytes(self.take()?)),
            value_type::F32 => Value::Float(f32::from_le_bytes(self.take()?).into()),
            value_type::F64 => Value::Float(f64::from_le_bytes(self.take()?)),
            value_type::BOOL => Value::Bool(self.take()? != [0]),
            value_type::STRING => Value::Text(self.string()?),
            value_type::ARRAY => Value::List(self.list(depth)?),
            _ => return Err(format!("its header is damaged: {type_id} is not a type of value")),
        })
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Value>> {
        if depth == MAX_LIST_DEPTH {
            return Err(format!("its lists are nested more than {MAX_LIST_DEPTH} deep"));
        }
        let item_type = self.u32()?;
        let len = self.count("list items", self.list_items_left)?;
        self.list_items_left -= len;
        (0..len).map(|_| self.value(item_type, depth + 1)).collect()
    }

    fn tensor(&mut self, alignment: u64) -> Result<TensorEntry> {
        let name = self.string()?;
        let dimensions = self.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(format!("its header is damaged: a tensor declares {dimensions} dimensions"));
        }
        let mut shape = Vec::new();
        for _ in 0..dimensions {
            shape.insert(0, usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        }
        let type_id = self.u32()?;
        let offset = self.u64()?;
        if !offset.is_multiple_of(alignment) {
            return Err(format!(
                "its header is damaged: the tensor `{name}` is not aligned to {alignment} bytes"
            ));
        }
        Ok(TensorEntry { name, shape, type_id, offset })
    }
}
