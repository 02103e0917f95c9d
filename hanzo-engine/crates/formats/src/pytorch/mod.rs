//! The files of `torch.save`, such as `pytorch_model.bin`: a pickle that describes tensors, and their raw bytes.
//!
//! Since PyTorch 1.6 those are entries of a zip archive. Before that they followed each other.

mod pickle;

use std::collections::HashMap;
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use pickle::{Fault, Pickle, View};

use crate::file::{ModelFile, impostor};
use crate::safetensors::float_type;
use crate::tensor::contiguous_strides;
use crate::{StoredTensor, Tensors};

/// A state dict, and where the file has each storage, by its key.
struct Contents<'a> {
    views: Vec<(&'a str, View<'a>)>,
    storages: HashMap<String, Range<u64>>,
}

pub(super) fn read(path: &Path) -> Result<Tensors> {
    let file = Arc::new(ModelFile::open(path)?);
    let bytes = file.map(0, file.len as usize)?;
    if let Some(reason) = impostor(&bytes) {
        return Err(Error::file(path, reason));
    }
    let explain = |fault| match fault {
        Fault::Damaged => Error::file(path, "it is cut short, or is not a PyTorch checkpoint; get it again"),
        Fault::Unsupported(what) => Error::file(
            path,
            format!(
                "its pickle has {what}, and only plain tensors are read, with no code run; convert it to safetensors"
            ),
        ),
    };
    let contents = if bytes.starts_with(b"PK") { read_zip(&bytes) } else { read_legacy(&bytes) };
    let Contents { views, storages } = contents.map_err(explain)?;

    let mut tensors = Tensors::new();
    for (name, view) in views {
        let stored = storages.get(view.storage.key).ok_or_else(|| explain(Fault::Damaged))?;
        tensors.insert(name.into(), tensor_of(&file, name, view, stored)?);
    }
    Ok(tensors)
}

fn read_zip(bytes: &[u8]) -> Result<Contents<'_>, Fault> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).or(Err(Fault::Damaged))?;
    let (mut views, mut storages) = (None, HashMap::new());
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).or(Err(Fault::Damaged))?;
        let start = entry.data_start().ok_or(Fault::Damaged)?;
        let place = start..start.saturating_add(entry.compressed_size());
        let contents = bytes.get(place.start as usize..place.end as usize).ok_or(Fault::Damaged)?;
        let is_compressed = entry.compression() != zip::CompressionMethod::Stored;
        // All the entries are in one folder, whose name is arbitrary.
        let name = String::from_utf8_lossy(entry.name_raw());
        let name = name.split_once('/').map_or("", |(_, inner)| inner);
        if is_compressed && name.starts_with("data") {
            return Err(Fault::Unsupported("compressed entries".into()));
        }
        if name == "byteorder" && contents == b"big" {
            return Err(Fault::Unsupported("big-endian numbers".into()));
        }
        if name == "data.pkl" && views.is_none() {
            views = Some(Pickle::read(contents)?.state_dict()?);
        } else if let Some(key) = name.strip_prefix("data/") {
            storages.insert(key.to_owned(), place);
        }
    }
    Ok(Contents { views: views.ok_or(Fault::Damaged)?, storages })
}

/// Five pickles come first: a magic number, a version, facts of the machine, the state dict, and the keys of the
/// storages. Then each storage has its number of elements, in 64 bits, and its bytes.
fn read_legacy(bytes: &[u8]) -> Result<Contents<'_>, Fault> {
    const MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
    if !bytes[..bytes.len().min(32)].windows(MAGIC.len()).any(|window| window == MAGIC) {
        return Err(Fault::Damaged);
    }
    let mut rest = bytes;
    for _ in 0..3 {
        rest = Pickle::read(rest)?.rest;
    }
    let state = Pickle::read(rest)?;
    let (views, keys) = (state.state_dict()?, Pickle::read(state.rest)?);

    let by_key: HashMap<_, _> = views.iter().map(|(_, view)| (view.storage.key, view.storage)).collect();
    let mut storages = HashMap::new();
    let mut end = (bytes.len() - keys.rest.len()) as u64;
    for key in keys.texts()? {
        let storage = by_key.get(key).ok_or(Fault::Damaged)?;
        let start = end + size_of::<u64>() as u64;
        end = start.saturating_add(storage.element_bytes.saturating_mul(storage.elements as u64));
        if end > bytes.len() as u64 {
            return Err(Fault::Damaged);
        }
        storages.insert(key.to_owned(), start..end);
    }
    Ok(Contents { views, storages })
}

fn tensor_of(file: &Arc<ModelFile>, name: &str, view: View, stored: &Range<u64>) -> Result<StoredTensor> {
    let View { storage, start, shape, strides } = view;
    let dtype = float_type(storage.type_name);
    let elements = ((stored.end - stored.start) / storage.element_bytes) as usize;
    let whole = StoredTensor::new(file, name.into(), vec![elements], dtype.clone(), stored.start)?;

    let offset = stored.start.saturating_add(storage.element_bytes.saturating_mul(start as u64));
    let mut dimensions = shape.iter().zip(&strides).zip(contiguous_strides(&shape));
    if dimensions.all(|((&len, &stride), usual)| len <= 1 || stride == usual) {
        let tensor = StoredTensor::new(file, name.into(), shape, dtype, offset)?;
        if start.saturating_add(tensor.element_count()) > elements {
            return Err(tensor.invalid("does not fit its storage; the file is damaged"));
        }
        return Ok(tensor);
    }
    match dtype {
        Ok(_) => whole.strided(shape, start, strides),
        // That is an error only if the tensor is needed.
        Err(type_name) => {
            StoredTensor::new(file, name.into(), shape, Err(format!("strided {type_name}")), offset)
        }
    }
}
