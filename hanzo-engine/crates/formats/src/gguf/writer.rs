//! Writes GGUF files of version 3.

use hanzo_engine_core::Result;
use hanzo_engine_cpu::DType;

use super::metadata::value_type;
use super::{Gguf, RawEntry, Value};
use crate::AtomicFile;

const VERSION: u32 = 3;
const ALIGNMENT: usize = 32;
/// The type id of a tensor that has no data.
const NO_DATA: u32 = u32::MAX;
/// The type id of a tensor of 32-bit integers.
const I32: u32 = 26;

/// Metadata keys in order, each with the bytes of its type and its value.
#[derive(Default)]
pub struct EncodedMetadata(Vec<(String, Vec<u8>)>);

pub struct TensorInfo {
    pub name: String,
    pub shape: Vec<usize>,
    /// `None` writes a shape with no data. Only UQFF's copy of a header does that, as no other program could read it.
    pub dtype: Option<DType>,
    /// Whether the tensor is a table of indices. It is given as F32, and written as I32.
    pub is_integer: bool,
}

impl EncodedMetadata {
    /// Copies a file's metadata with its exact types, except for the keys that describe that file's layout.
    pub fn copy_from(gguf: &Gguf) -> Result<Self> {
        let mut entries = Vec::new();
        for RawEntry { key, file, bytes } in &gguf.raw_entries {
            if key.starts_with("split.") || key == "general.alignment" || key == "general.file_type" {
                continue;
            }
            let encoded = file.map(bytes.start, (bytes.end - bytes.start) as usize)?;
            entries.push((key.clone(), encoded.to_vec()));
        }
        Ok(Self(entries))
    }

    /// Appends a key. Numbers are 32 bits wide, and integers are signed only in lists, as llama.cpp wants them.
    pub fn push(&mut self, key: &str, value: &Value) {
        let mut encoded = type_id(value).to_le_bytes().to_vec();
        put_value(&mut encoded, value);
        self.0.push((key.into(), encoded));
    }
}

/// Writes a whole GGUF at the end of `output`, whose length must be a multiple of 32.
///
/// `tensor_data` is called with the index of each tensor that has a type, in order, and gives its bytes.
pub fn write(
    output: &mut AtomicFile,
    metadata: &EncodedMetadata,
    tensors: &[TensorInfo],
    tensor_data: impl Fn(usize) -> Result<Box<dyn AsRef<[u8]>>>,
) -> Result<()> {
    output.write(&encode_header(metadata, tensors))?;
    for (index, tensor) in tensors.iter().enumerate() {
        if tensor.dtype.is_some() {
            output.align(ALIGNMENT as u64)?;
            let data = tensor_data(index)?;
            let bytes: &[u8] = (*data).as_ref();
            if tensor.is_integer {
                output.write(&floats_to_integers(bytes))?;
            } else {
                output.write(bytes)?;
            }
        }
    }
    output.align(ALIGNMENT as u64)
}

fn floats_to_integers(bytes: &[u8]) -> Vec<u8> {
    let (words, _) = bytes.as_chunks();
    words.iter().flat_map(|&word| (f32::from_le_bytes(word) as i32).to_le_bytes()).collect()
}

fn encode_header(metadata: &EncodedMetadata, tensors: &[TensorInfo]) -> Vec<u8> {
    let mut header = b"GGUF".to_vec();
    header.extend(VERSION.to_le_bytes());
    put_u64(&mut header, tensors.len());
    put_u64(&mut header, metadata.0.len());
    for (key, encoded_value) in &metadata.0 {
        put_string(&mut header, key);
        header.extend(encoded_value);
    }
    let mut data_offset = 0;
    for TensorInfo { name, shape, dtype, is_integer } in tensors {
        put_string(&mut header, name);
        header.extend((shape.len() as u32).to_le_bytes());
        for &len in shape.iter().rev() {
            put_u64(&mut header, len);
        }
        let type_id = if *is_integer { I32 } else { dtype.map_or(NO_DATA, |dtype| dtype as u32) };
        header.extend(type_id.to_le_bytes());
        put_u64(&mut header, data_offset);
        if let Some(dtype) = dtype {
            data_offset += dtype.bytes_for(shape.iter().product()).next_multiple_of(ALIGNMENT);
        }
    }
    header
}

fn type_id(value: &Value) -> u32 {
    match value {
        Value::Int(_) => value_type::U32,
        Value::Float(_) => value_type::F32,
        Value::Bool(_) => value_type::BOOL,
        Value::Text(_) => value_type::STRING,
        Value::List(_) => value_type::ARRAY,
    }
}

fn item_type_id(items: &[Value]) -> u32 {
    match items.first() {
        None => value_type::STRING,
        Some(Value::Int(_)) => value_type::I32,
        Some(item) => type_id(item),
    }
}

fn put_u64(bytes: &mut Vec<u8>, number: usize) {
    bytes.extend((number as u64).to_le_bytes());
}

fn put_string(bytes: &mut Vec<u8>, text: &str) {
    put_u64(bytes, text.len());
    bytes.extend(text.bytes());
}

fn put_value(bytes: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Int(number) => bytes.extend((*number as u32).to_le_bytes()),
        Value::Float(number) => bytes.extend((*number as f32).to_le_bytes()),
        Value::Bool(flag) => bytes.push(u8::from(*flag)),
        Value::Text(text) => put_string(bytes, text),
        Value::List(items) => {
            bytes.extend(item_type_id(items).to_le_bytes());
            put_u64(bytes, items.len());
            for item in items {
                put_value(bytes, item);
            }
        }
    }
}
