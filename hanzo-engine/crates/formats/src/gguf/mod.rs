//! Reads GGUF files of versions 2 and 3, whole or split into shards.
//!
//! Keys and tensors keep llama.cpp's names here. The models crate translates them to transformers'.

mod hadamard;
mod header;
mod metadata;
pub mod writer;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
use header::Header;
pub(crate) use header::leading_architecture;
pub use metadata::{Metadata, Value};

use crate::model_file::ModelFile;
use crate::tensor::saturating_product;
use crate::{StoredTensor, Tensors};

#[derive(Debug, Default)]
pub struct Gguf {
    /// The file, or the first shard.
    pub path: PathBuf,
    pub metadata: Metadata,
    pub tensors: Tensors,
    /// Where the file has each metadata entry, so that a writer can copy it with its exact type.
    pub raw_entries: Vec<RawEntry>,
    /// If this header is inside a UQFF file, the model's tensors. Most of `tensors` then have only their shapes.
    pub uqff_tensors: Option<Tensors>,
}

/// A metadata key, and the bytes of its type and value.
#[derive(Debug)]
pub struct RawEntry {
    key: String,
    file: Arc<ModelFile>,
    bytes: Range<u64>,
}

impl Gguf {
    /// Reads the header of a file. Given any shard of a split model, it reads those of all.
    pub fn open(path: &Path) -> Result<Self> {
        let shards = shard_paths(path)?;
        let mut gguf = Self::open_shard(&shards[0])?;
        for shard in &shards[1..] {
            gguf.tensors.append(&mut Self::open_shard(shard)?.tensors);
        }
        let declared = |key| gguf.metadata.get(key).and_then(Value::as_usize);
        if let Some(count) = declared("split.count")
            && count > shards.len()
        {
            let reason =
                format!("it is one of {count} shards, whose names must end like `-00001-of-{count:05}.gguf`");
            return Err(Error::file(path, reason));
        }
        if let Some(count) = declared("split.tensors.count")
            && count != gguf.tensors.len()
        {
            let reason =
                format!("its shards hold {} tensors, not {count}; get them again", gguf.tensors.len());
            return Err(Error::file(path, reason));
        }
        Ok(gguf)
    }

    fn open_shard(path: &Path) -> Result<Self> {
        Self::read_at(&Arc::new(ModelFile::open(path)?), 0)
    }

    /// Reads the GGUF that begins at offset `start` of a file.
    pub(crate) fn read_at(file: &Arc<ModelFile>, start: u64) -> Result<Self> {
        let path = &file.path;
        let mapped_len = file.len.saturating_sub(start).min(header::MAX_BYTES as u64);
        let header = Header::parse(&file.map(start, mapped_len as usize)?)
            .map_err(|reason| Error::file(path, reason))?;

        let q2_0_means_pq2_0 = has_legacy_q2_0(&header);
        let mut tensors = Tensors::new();
        for entry in header.tensors {
            let dtype = match DType::from_ggml_id(entry.type_id) {
                Some(DType::Q2_0) if q2_0_means_pq2_0 => Ok(DType::PQ2_0),
                Some(dtype) => Ok(dtype),
                None => Err(unsupported_type_name(entry.type_id)),
            };
            let offset = (start + header.data_start).saturating_add(entry.offset);
            let tensor = StoredTensor::new(file, entry.name, entry.shape, dtype, offset)?;
            if let Some(duplicate) = tensors.insert(tensor.name.clone(), tensor) {
                return Err(Error::file(path, format!("it has two tensors named `{}`", duplicate.name)));
            }
        }
        let mut raw_entries = Vec::new();
        for (key, range) in header.value_ranges {
            let bytes = start + range.start as u64..start + range.end as u64;
            raw_entries.push(RawEntry { key, file: Arc::clone(file), bytes });
        }
        Ok(Self { path: path.clone(), metadata: header.metadata, tensors, raw_entries, uqff_tensors: None })
    }

    /// The value of `general.architecture`.
    pub fn architecture(&self) -> Result<&str> {
        let name = self.metadata.get("general.architecture").and_then(Value::as_str);
        name.ok_or_else(|| Error::file(&self.path, "it has no `general.architecture`, so it is not a model"))
    }

    /// The value of a key under the architecture's own prefix: `block_count` gives `llama.block_count`.
    pub fn arch_value(&self, key: &str) -> Option<&Value> {
        let architecture = self.architecture().ok()?;
        self.metadata.get(&format!("{architecture}.{key}"))
    }
}

/// All the keys of a GGUF file's header, vocabulary included, as JSON values. No weights are read.
pub fn read_gguf_metadata(path: impl AsRef<Path>) -> Result<serde_json::Map<String, serde_json::Value>> {
    let gguf = Gguf::open(path.as_ref())?;
    Ok(gguf.metadata.into_iter().map(|(key, value)| (key, value.to_json())).collect())
}

/// If `name` is like `model-00002-of-00003.gguf`, the names of all the shards.
pub(crate) fn shard_names(name: &str) -> Option<Vec<String>> {
    let parse = |digits: &str| digits.parse::<u32>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    parse(index)?;
    let count = parse(count)?;
    Some((1..=count).map(|index| format!("{stem}-{index:05}-of-{count:05}.gguf")).collect())
}

/// The paths of all the shards that `path` is one of, or `path` alone.
fn shard_paths(path: &Path) -> Result<Vec<PathBuf>> {
    let Some(names) = shard_names(&path.file_name().unwrap_or_default().to_string_lossy()) else {
        return Ok(vec![path.into()]);
    };
    let shards: Vec<_> = names.into_iter().map(|name| path.with_file_name(name)).collect();
    if shards.len() > 1
        && let Some(missing) = shards.iter().find(|shard| !shard.exists())
    {
        let reason = format!("this shard is missing; put all {} in one folder", shards.len());
        return Err(Error::file(missing, reason));
    }
    Ok(shards)
}

/// Whether this is an early ternary file, which gave PQ2_0 the type id of Q2_0.
///
/// Only the distance to the next tensor shows it: there is room for PQ2_0, and not for Q2_0.
fn has_legacy_q2_0(header: &Header) -> bool {
    let mut offsets: Vec<_> = header.tensors.iter().map(|entry| entry.offset).collect();
    offsets.sort_unstable();
    header.tensors.iter().filter(|entry| entry.type_id == DType::Q2_0 as u32).any(|entry| {
        let Some(next_offset) = offsets.get(offsets.partition_point(|&offset| offset <= entry.offset)) else {
            return false;
        };
        let room = next_offset - entry.offset;
        let elements = saturating_product(&entry.shape);
        DType::PQ2_0.bytes_for(elements) as u64 <= room && room < DType::Q2_0.bytes_for(elements) as u64
    })
}

/// ggml's ids of the types that the kernels lack, each with its name.
const UNSUPPORTED_TYPES: [(u32, &str); 8] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (43, "F8_E4M3"),
];

/// ggml's name for a type that the kernels lack, or else its id.
pub(crate) fn unsupported_type_name(id: u32) -> String {
    let known = UNSUPPORTED_TYPES.into_iter().find(|&(known_id, _)| known_id == id);
    known.map_or_else(|| id.to_string(), |(_, name)| name.into())
}

/// ggml's id for a type that the kernels lack.
pub(crate) fn unsupported_type_id(name: &str) -> Option<u32> {
    UNSUPPORTED_TYPES.into_iter().find(|&(_, known_name)| known_name == name).map(|(id, _)| id)
}
