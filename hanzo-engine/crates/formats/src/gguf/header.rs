//! Parses a GGUF header from untrusted bytes. No count is believed before it is checked against them.

use super::{Metadata, Value};
use crate::file::{CUT_SHORT, impostor};

pub(super) const MAX_BYTES: usize = 256 << 20;
/// Over all the lists of a file. The largest vocabularies take about a million.
const MAX_VALUES: usize = 1 << 22;
/// For keys, and for tensors.
const MAX_ENTRIES: usize = 1 << 18;
const MAX_NESTING: usize = 4;
const MAX_DIMENSIONS: u32 = 4;

pub(super) struct Header {
    pub metadata: Metadata,
    /// Where each key's type and value are.
    pub places: Vec<(String, std::ops::Range<usize>)>,
    pub tensors: Vec<TensorEntry>,
    pub data_start: u64,
}

pub(super) struct TensorEntry {
    pub name: String,
    /// Outermost dimension first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// From the start of the data.
    pub offset: u64,
}

type Parsed<T> = Result<T, String>;

pub(super) fn parse(bytes: &[u8]) -> Parsed<Header> {
    let Some(rest) = bytes.strip_prefix(b"GGUF") else {
        return Err(match bytes {
            _ if let Some(reason) = impostor(bytes) => reason,
            _ if b"GGUF".starts_with(bytes) => CUT_SHORT,
            [b'l' | b't' | b'f', b'm' | b'j', b'g', b'g', ..] => {
                "this is the older GGML format; convert it to GGUF"
            }
            _ => "it is not a GGUF file; give a .gguf file, a model's folder or a Hub id",
        }
        .into());
    };
    let mut reader = Reader { rest, values_left: MAX_VALUES };
    match reader.u32()? {
        2 | 3 => {}
        0x0200_0000 | 0x0300_0000 => return Err("it is big-endian; use a little-endian file".into()),
        version => return Err(format!("it has GGUF version {version}, and only versions 2 and 3 are read")),
    }
    let tensor_count = reader.count("tensors", MAX_ENTRIES)?;
    let key_count = reader.count("keys", MAX_ENTRIES)?;

    let (mut metadata, mut places) = (Metadata::new(), Vec::new());
    for _ in 0..key_count {
        let (key, start, kind) = (reader.text()?, bytes.len() - reader.rest.len(), reader.u32()?);
        metadata.insert(key.clone(), reader.value(kind, 0)?);
        places.push((key, start..bytes.len() - reader.rest.len()));
    }
    let alignment = match metadata.get("general.alignment") {
        None => 32,
        Some(&Value::Int(alignment @ 1..=0xffff_ffff)) if alignment.count_ones() == 1 => alignment as u64,
        Some(other) => return Err(format!("its alignment, {}, is not a power of two", other.to_json())),
    };
    let tensors = (0..tensor_count).map(|_| reader.tensor(alignment)).collect::<Parsed<_>>()?;
    let data_start = ((bytes.len() - reader.rest.len()) as u64).next_multiple_of(alignment);
    Ok(Header { metadata, places, tensors, data_start })
}

struct Reader<'a> {
    rest: &'a [u8],
    values_left: usize,
}

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(CUT_SHORT)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.take().map(u64::from_le_bytes)
    }

    /// Reads a count of things that each take at least a byte.
    fn count(&mut self, things: &str, limit: usize) -> Parsed<usize> {
        match self.u64()? {
            count if count > limit as u64 => {
                Err(format!("its header declares {count} {things}, and the limit is {limit}"))
            }
            count if count > self.rest.len() as u64 => Err(CUT_SHORT.into()),
            count => Ok(count as usize),
        }
    }

    fn text(&mut self) -> Parsed<String> {
        let len = self.count("bytes of text", MAX_BYTES)?;
        let (bytes, rest) = self.rest.split_at(len);
        self.rest = rest;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }

    fn value(&mut self, kind: u32, depth: usize) -> Parsed<Value> {
        Ok(match kind {
            0 => Value::Int(u8::from_le_bytes(self.take()?).into()),
            1 => Value::Int(i8::from_le_bytes(self.take()?).into()),
            2 => Value::Int(u16::from_le_bytes(self.take()?).into()),
            3 => Value::Int(i16::from_le_bytes(self.take()?).into()),
            4 => Value::Int(self.u32()?.into()),
            5 => Value::Int(i32::from_le_bytes(self.take()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.take()?).into()),
            7 => Value::Bool(self.take()? != [0]),
            8 => Value::Text(self.text()?),
            9 if depth == MAX_NESTING => {
                return Err(format!("its lists are nested more than {MAX_NESTING} deep"));
            }
            9 => {
                let (kind, len) = (self.u32()?, self.count("list items", self.values_left)?);
                self.values_left -= len;
                Value::List((0..len).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?)
            }
            10 => Value::Int(self.u64()?.try_into().unwrap_or(i64::MAX)),
            11 => Value::Int(i64::from_le_bytes(self.take()?)),
            12 => Value::Float(f64::from_le_bytes(self.take()?)),
            _ => return Err(format!("its header is damaged: {kind} is not a type of value")),
        })
    }

    fn tensor(&mut self, alignment: u64) -> Parsed<TensorEntry> {
        let (name, dimensions) = (self.text()?, self.u32()?);
        if dimensions > MAX_DIMENSIONS {
            return Err(format!("its header is damaged: a tensor declares {dimensions} dimensions"));
        }
        let dimension = |_| Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        let mut shape = (0..dimensions).map(dimension).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        let (type_id, offset) = (self.u32()?, self.u64()?);
        if !offset.is_multiple_of(alignment) {
            return Err(format!(
                "its header is damaged: the tensor `{name}` is not aligned to {alignment} bytes"
            ));
        }
        Ok(TensorEntry { name, shape, type_id, offset })
    }
}
