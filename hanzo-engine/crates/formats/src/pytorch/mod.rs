//! Reads the files of `torch.save`, such as `pytorch_model.bin`: a pickle that describes tensors, and their raw bytes.
//!
//! Since PyTorch 1.6 those are entries of a zip archive. Before that they followed each other.

mod opcode;
mod pickle;

use std::collections::HashMap;
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use pickle::{Pickle, PickleError, TensorView};

use crate::file::diagnose_bad_download;
use crate::model_file::ModelFile;
use crate::safetensors::float_dtype;
use crate::tensor::contiguous_strides;
use crate::{StoredTensor, Tensors};

struct Contents<'a> {
    /// The state dict: each tensor's name, and its view of a storage.
    views: Vec<(&'a str, TensorView<'a>)>,
    /// Where the file has each storage, by its key.
    storages: HashMap<String, Range<u64>>,
}

pub(crate) fn read(path: &Path) -> Result<Tensors> {
    let file = Arc::new(ModelFile::open(path)?);
    let bytes = file.map(0, file.len as usize)?;
    if let Some(reason) = diagnose_bad_download(&bytes) {
        return Err(Error::file(path, reason));
    }
    let contents = if bytes.starts_with(b"PK") { read_zip(&bytes) } else { read_legacy(&bytes) };
    let Contents { views, storages } = contents.map_err(|error| explain(path, error))?;

    let mut tensors = Tensors::new();
    for (name, view) in views {
        let stored = storages.get(view.storage.key).ok_or_else(|| explain(path, PickleError::Damaged))?;
        tensors.insert(name.into(), to_stored_tensor(&file, name, view, stored)?);
    }
    Ok(tensors)
}

fn explain(path: &Path, error: PickleError) -> Error {
    let reason = match error {
        PickleError::Damaged => "it is cut short, or is not a PyTorch checkpoint; get it again".into(),
        PickleError::Unsupported(feature) => format!(
            "its pickle has {feature}, and only plain tensors are read, with no code run; convert it to safetensors"
        ),
    };
    Error::file(path, reason)
}

/// The zip format has the state dict in `data.pkl`, and each storage, uncompressed, in `data/KEY`.
fn read_zip(bytes: &[u8]) -> Result<Contents<'_>, PickleError> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).or(Err(PickleError::Damaged))?;
    let mut views = None;
    let mut storages = HashMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).or(Err(PickleError::Damaged))?;
        let start = entry.data_start().ok_or(PickleError::Damaged)?;
        let range = start..start.saturating_add(entry.compressed_size());
        let contents = bytes.get(range.start as usize..range.end as usize).ok_or(PickleError::Damaged)?;
        let is_compressed = entry.compression() != zip::CompressionMethod::Stored;
        // All the entries are in one folder, whose name is arbitrary.
        let name = String::from_utf8_lossy(entry.name_raw());
        let name = name.split_once('/').map_or("", |(_, inner)| inner);
        if is_compressed && name.starts_with("data") {
            return Err(PickleError::Unsupported("compressed entries".into()));
        }
        if name == "byteorder" && contents == b"big" {
            return Err(PickleError::Unsupported("big-endian numbers".into()));
        }
        if name == "data.pkl" && views.is_none() {
            views = Some(Pickle::read(contents)?.state_dict()?);
        } else if let Some(key) = name.strip_prefix("data/") {
            storages.insert(key.to_owned(), range);
        }
    }
    Ok(Contents { views: views.ok_or(PickleError::Damaged)?, storages })
}

/// The older format starts with five pickles: a magic number, a version, facts of the machine, the state dict, and the keys of the
/// storages. Then each storage has its number of elements, in 64 bits, and its bytes.
fn read_legacy(bytes: &[u8]) -> Result<Contents<'_>, PickleError> {
    const MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
    if !bytes[..bytes.len().min(32)].windows(MAGIC.len()).any(|window| window == MAGIC) {
        return Err(PickleError::Damaged);
    }
    let mut rest = bytes;
    for _ in 0..3 {
        rest = Pickle::read(rest)?.rest;
    }
    let state = Pickle::read(rest)?;
    let views = state.state_dict()?;
    let keys = Pickle::read(state.rest)?;

    let by_key: HashMap<_, _> = views.iter().map(|(_, view)| (view.storage.key, view.storage)).collect();
    let mut storages = HashMap::new();
    let mut end = (bytes.len() - keys.rest.len()) as u64;
    for key in keys.string_list()? {
        let storage = by_key.get(key).ok_or(PickleError::Damaged)?;
        let start = end + size_of::<u64>() as u64;
        end = start.saturating_add(storage.element_bytes.saturating_mul(storage.elements as u64));
        if end > bytes.len() as u64 {
            return Err(PickleError::Damaged);
        }
        storages.insert(key.to_owned(), start..end);
    }
    Ok(Contents { views, storages })
}

/// The tensor that `view` describes. `stored` is where the file has its storage.
fn to_stored_tensor(
    file: &Arc<ModelFile>,
    name: &str,
    view: TensorView,
    stored: &Range<u64>,
) -> Result<StoredTensor> {
    let TensorView { storage, start, shape, strides } = view;
    let dtype = float_dtype(storage.type_name);
    let elements = ((stored.end - stored.start) / storage.element_bytes) as usize;
    let flat = StoredTensor::new(file, name.into(), vec![elements], dtype.clone(), stored.start)?;

    let offset = stored.start.saturating_add(storage.element_bytes.saturating_mul(start as u64));
    if is_contiguous(&shape, &strides) {
        let tensor = StoredTensor::new(file, name.into(), shape, dtype, offset)?;
        if start.saturating_add(tensor.element_count()) > elements {
            return Err(tensor.invalid("does not fit its storage; the file is damaged"));
        }
        return Ok(tensor);
    }
    match dtype {
        Ok(_) => flat.strided(shape, start, strides),
        // Only floats can be rearranged. Any other type is an error, but only if the tensor is needed.
        Err(type_name) => {
            StoredTensor::new(file, name.into(), shape, Err(format!("strided {type_name}")), offset)
        }
    }
}

/// Whether the strides are those of a row-major tensor. The stride of a dimension of one does not matter.
fn is_contiguous(shape: &[usize], strides: &[usize]) -> bool {
    let row_major = contiguous_strides(shape);
    (0..shape.len()).all(|axis| shape[axis] <= 1 || strides[axis] == row_major[axis])
}
