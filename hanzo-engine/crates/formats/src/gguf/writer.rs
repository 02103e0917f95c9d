//! Writes GGUF files of version 3.

use hanzo_engine_core::Result;
use hanzo_engine_cpu::DType;

use super::{Gguf, Value};
use crate::AtomicFile;

const ALIGNMENT: usize = 32;

/// Keys, each with the bytes of its type and its value.
#[derive(Default)]
pub struct EncodedMetadata(Vec<(String, Vec<u8>)>);

pub struct TensorInfo {
    pub name: String,
    pub shape: Vec<usize>,
    /// With none it has a shape and no data, which no other program reads.
    pub dtype: Option<DType>,
}

impl EncodedMetadata {
    /// A file's own, with their exact types, less those that say how it is laid out.
    pub fn copy_from(file: &Gguf) -> Result<Self> {
        let is_layout = |key: &str| {
            key.starts_with("split.") || ["general.alignment", "general.file_type"].contains(&key)
        };
        let kept = file.raw_keys.iter().filter(|(key, ..)| !is_layout(key));
        let read = kept.map(|(key, file, at)| {
            Ok((key.clone(), file.map(at.start, (at.end - at.start) as usize)?.to_vec()))
        });
        read.collect::<Result<_>>().map(Self)
    }

    /// Numbers are 32 bits wide, and integers are signed only in lists, as llama.cpp wants them.
    pub fn push(&mut self, key: &str, value: &Value) {
        let mut bytes = kind_of(value, false).to_le_bytes().to_vec();
        put_value(&mut bytes, value);
        self.0.push((key.into(), bytes));
    }
}

fn kind_of(value: &Value, is_listed: bool) -> u32 {
    match value {
        Value::Int(_) => 4 + u32::from(is_listed),
        Value::Float(_) => 6,
        Value::Bool(_) => 7,
        Value::Text(_) => 8,
        Value::List(_) => 9,
    }
}

fn put_count(bytes: &mut Vec<u8>, count: usize) {
    bytes.extend((count as u64).to_le_bytes());
}

fn put_text(bytes: &mut Vec<u8>, text: &str) {
    put_count(bytes, text.len());
    bytes.extend(text.bytes());
}

fn put_value(bytes: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Int(number) => bytes.extend((*number as u32).to_le_bytes()),
        Value::Float(number) => bytes.extend((*number as f32).to_le_bytes()),
        Value::Bool(flag) => bytes.push(u8::from(*flag)),
        Value::Text(text) => put_text(bytes, text),
        Value::List(items) => {
            bytes.extend(items.first().map_or(8, |item| kind_of(item, true)).to_le_bytes());
            put_count(bytes, items.len());
            items.iter().for_each(|item| put_value(bytes, item));
        }
    }
}

/// `data` gives the bytes of each entry that has a type, by its index. `output` must be aligned.
pub fn write(
    output: &mut AtomicFile,
    keys: &EncodedMetadata,
    entries: &[TensorInfo],
    data: impl Fn(usize) -> Result<Vec<u8>>,
) -> Result<()> {
    let (mut header, mut offset) = ([*b"GGUF", 3_u32.to_le_bytes()].concat(), 0);
    put_count(&mut header, entries.len());
    put_count(&mut header, keys.0.len());
    for (key, value) in &keys.0 {
        put_text(&mut header, key);
        header.extend(value);
    }
    for TensorInfo { name, shape, dtype } in entries {
        put_text(&mut header, name);
        header.extend((shape.len() as u32).to_le_bytes());
        shape.iter().rev().for_each(|&len| put_count(&mut header, len));
        header.extend(dtype.map_or(u32::MAX, |dtype| dtype as u32).to_le_bytes());
        put_count(&mut header, offset);
        offset +=
            dtype.map_or(0, |dtype| dtype.bytes_for(shape.iter().product())).next_multiple_of(ALIGNMENT);
    }
    output.write(&header)?;
    for index in (0..entries.len()).filter(|&index| entries[index].dtype.is_some()) {
        output.align(ALIGNMENT as u64)?;
        output.write(&data(index)?)?;
    }
    output.align(ALIGNMENT as u64)
}
