//! GGUF files, versions 2 and 3, whole or split.

mod folding;
mod header;
mod metadata;
pub mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
pub use metadata::{Metadata, Value};

use crate::file::ModelFile;
use crate::{StoredTensor, Tensors};

#[derive(Debug, Default)]
pub struct Gguf {
    /// The file, or the first shard.
    pub path: PathBuf,
    pub metadata: Metadata,
    pub tensors: Tensors,
    /// Each key as the file has it.
    pub raw_keys: Vec<RawKey>,
    /// If it is inside a UQFF file, the model's tensors. Its own then have little but their shapes.
    pub uqff_tensors: Option<Tensors>,
}

/// A key, its file, and where its type and value are in that.
type RawKey = (String, Arc<ModelFile>, std::ops::Range<u64>);

impl Gguf {
    /// Reads the header of a file. Given any shard of a split model, it reads them all.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let shards = match shard_names(&name) {
            Some(names) => names.into_iter().map(|name| path.with_file_name(name)).collect(),
            None => vec![path.to_owned()],
        };
        if let Some(missing) = shards.iter().find(|shard| shards.len() > 1 && !shard.exists()) {
            return Err(Error::file(
                missing,
                format!("this shard is missing; put all {} in one folder", shards.len()),
            ));
        }
        let mut model = Self::open_one(&shards[0])?;
        for shard in &shards[1..] {
            model.tensors.append(&mut Self::open_one(shard)?.tensors);
        }
        let declared = |key| model.metadata.get(key).and_then(Value::as_usize);
        if let Some(count) = declared("split.count").filter(|&count| count > shards.len()) {
            let rule =
                format!("it is one of {count} shards, whose names must end like `-00001-of-{count:05}.gguf`");
            return Err(Error::file(path, rule));
        }
        if let Some(count) = declared("split.tensors.count").filter(|&count| count != model.tensors.len()) {
            let found = model.tensors.len();
            return Err(Error::file(
                path,
                format!("its shards hold {found} tensors, not {count}; get them again"),
            ));
        }
        Ok(model)
    }

    fn open_one(path: &Path) -> Result<Self> {
        Self::inside(&Arc::new(ModelFile::open(path)?), 0)
    }

    /// The one that begins at `start` in a file.
    pub(super) fn inside(file: &Arc<ModelFile>, start: u64) -> Result<Self> {
        let path = &*file.path;
        let bytes = file.map(start, file.len.saturating_sub(start).min(header::MAX_BYTES as u64) as usize)?;
        let header = header::parse(&bytes).map_err(|reason| Error::file(path, reason))?;
        let (mut tensors, is_legacy) = (Tensors::new(), has_legacy_q2_0(&header));
        for entry in header.tensors {
            let dtype = DType::from_ggml_id(entry.type_id).ok_or_else(|| type_name(entry.type_id));
            let dtype =
                dtype.map(|dtype| if is_legacy && dtype == DType::Q2_0 { DType::PQ2_0 } else { dtype });
            let offset = (start + header.data_start).saturating_add(entry.offset);
            let tensor = StoredTensor::new(file, entry.name, entry.shape, dtype, offset)?;
            if let Some(twin) = tensors.insert(tensor.name.clone(), tensor) {
                return Err(Error::file(path, format!("it has two tensors named `{}`", twin.name)));
            }
        }
        let raw_key = |(key, at): (_, std::ops::Range<usize>)| {
            (key, Arc::clone(file), start + at.start as u64..start + at.end as u64)
        };
        let raw_keys = header.places.into_iter().map(raw_key).collect();
        Ok(Self { path: path.into(), metadata: header.metadata, tensors, raw_keys, uqff_tensors: None })
    }

    pub fn architecture(&self) -> Result<&str> {
        let name = self.metadata.get("general.architecture").and_then(Value::as_str);
        name.ok_or_else(|| Error::file(&self.path, "it has no `general.architecture`, so it is not a model"))
    }

    /// A value under the architecture's own prefix, such as `llama.block_count`.
    pub fn arch_value(&self, key: &str) -> Option<&Value> {
        self.metadata.get(&format!("{}.{key}", self.architecture().ok()?))
    }
}

/// Early ternary files gave Q2_0's number to today's PQ2_0. Only the room that their tensors take shows it.
fn has_legacy_q2_0(header: &header::Header) -> bool {
    let mut starts = Vec::from_iter(header.tensors.iter().map(|entry| entry.offset));
    starts.sort_unstable();
    header.tensors.iter().filter(|entry| entry.type_id == DType::Q2_0 as u32).any(|entry| {
        let next = starts.get(starts.partition_point(|&start| start <= entry.offset));
        let weights = entry.shape.iter().fold(1_usize, |product, &len| product.saturating_mul(len));
        let too_little = DType::PQ2_0.bytes_for(weights) as u64..DType::Q2_0.bytes_for(weights) as u64;
        next.is_some_and(|next| too_little.contains(&(next - entry.offset)))
    })
}

/// All the keys of a GGUF file's header, vocabulary included, as JSON values. No weights are read.
pub fn read_gguf_metadata(path: impl AsRef<Path>) -> Result<serde_json::Map<String, serde_json::Value>> {
    Ok(Gguf::open(path.as_ref())?.metadata.into_iter().map(|(key, value)| (key, value.to_json())).collect())
}

/// If `name` is like `model-00002-of-00003.gguf`, the names of all the shards.
pub(super) fn shard_names(name: &str) -> Option<Vec<String>> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse::<u32>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let count = number(index).and(number(count))?;
    Some((1..=count).map(|index| format!("{stem}-{index:05}-of-{count:05}.gguf")).collect())
}

/// Names a type that this engine does not read.
fn type_name(id: u32) -> String {
    let name = match id {
        9 => "Q8_1",
        15 => "Q8_K",
        24..=28 => ["I8", "I16", "I32", "I64", "F64"][id as usize - 24],
        _ => return id.to_string(),
    };
    name.to_owned()
}
