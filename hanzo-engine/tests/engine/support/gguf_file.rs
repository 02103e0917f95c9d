//! Writes GGUF files for tests, valid or not. It shares no code with the engine's own writer.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

/// Stands for negative infinity, which JSON does not have.
const MINUS_INFINITY: &str = "-inf";
/// GGUF's id for unsigned integers of 64 bits.
const U64: u32 = 10;

#[derive(Clone)]
pub struct GgufFile {
    pub version: u32,
    pub metadata: Value,
    pub tensors: Vec<GgufTensor>,
}

#[derive(Clone)]
pub struct GgufTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub type_id: u32,
    pub bytes: Vec<u8>,
}

impl GgufFile {
    /// A file with these `tokenizer.ggml.` keys and no tensors.
    pub fn vocabulary(keys: &Value) -> Self {
        let mut metadata = json!({"general.architecture": "llama"});
        for (key, value) in keys.as_object().unwrap() {
            metadata[format!("tokenizer.ggml.{key}")] = value.clone();
        }
        Self { version: 3, metadata, tensors: Vec::new() }
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.metadata[key] = value.into();
        self
    }

    /// The file, with no padding after its last tensor.
    pub fn bytes(&self) -> Vec<u8> {
        let alignment = self.metadata["general.alignment"].as_u64().unwrap_or(32).max(1) as usize;
        let keys: Vec<_> =
            self.metadata.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()).collect();
        let mut out = [*b"GGUF", self.version.to_le_bytes()].concat();
        put_count(&mut out, self.tensors.len());
        put_count(&mut out, keys.len());
        for (key, value) in keys {
            put_text(&mut out, key);
            out.extend(type_of(value).to_le_bytes());
            put_value(&mut out, value);
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            data.resize(data.len().next_multiple_of(alignment), 0);
            put_text(&mut out, &tensor.name);
            out.extend((tensor.shape.len() as u32).to_le_bytes());
            for &len in tensor.shape.iter().rev() {
                put_count(&mut out, len);
            }
            out.extend(tensor.type_id.to_le_bytes());
            put_count(&mut out, data.len());
            data.extend(&tensor.bytes);
        }
        out.resize(out.len().next_multiple_of(alignment), 0);
        [out, data].concat()
    }

    pub fn save(&self, folder: impl AsRef<Path>, name: &str) -> PathBuf {
        let path = folder.as_ref().join(name);
        std::fs::write(&path, self.bytes()).unwrap();
        path
    }

    /// Splits the file as `llama-gguf-split` does: only the first shard has the metadata.
    pub fn shards(&self, count: usize) -> Vec<Self> {
        let chunks = self.tensors.chunks(self.tensors.len().div_ceil(count)).enumerate();
        let shards = chunks.map(|(index, tensors)| {
            let metadata = if index == 0 { self.metadata.clone() } else { json!({}) };
            Self { version: self.version, metadata, tensors: tensors.to_vec() }
                .with("split.no", index)
                .with("split.count", count)
                .with("split.tensors.count", self.tensors.len())
        });
        shards.collect()
    }
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u64).to_le_bytes());
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    put_count(out, text.len());
    out.extend(text.bytes());
}

/// GGUF's id for the type of a value. Numbers have 32 bits, unless they need more.
fn type_of(value: &Value) -> u32 {
    match value {
        Value::Bool(_) => 7,
        _ if value == MINUS_INFINITY => 6,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        _ if value.is_f64() => 6,
        _ if value.as_u64().is_some_and(|number| number > u64::from(u32::MAX)) => U64,
        _ if value.is_u64() => 4,
        _ => 5,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Bool(flag) => out.push(u8::from(*flag)),
        _ if value == MINUS_INFINITY => out.extend(f32::NEG_INFINITY.to_le_bytes()),
        Value::String(text) => put_text(out, text),
        Value::Array(items) => {
            let item_type = items.iter().map(type_of).max().unwrap_or(8);
            out.extend(item_type.to_le_bytes());
            put_count(out, items.len());
            for item in items {
                match item_type {
                    U64 => out.extend(item.as_u64().unwrap().to_le_bytes()),
                    _ => put_value(out, item),
                }
            }
        }
        _ if type_of(value) == U64 => out.extend(value.as_u64().unwrap().to_le_bytes()),
        _ if value.is_f64() => out.extend((value.as_f64().unwrap() as f32).to_le_bytes()),
        _ => out.extend((value.as_i64().unwrap() as u32).to_le_bytes()),
    }
}
