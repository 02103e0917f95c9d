//! Reads the tensors of a safetensors file: a 64-bit length, a JSON header of that length, and the data.
//!
//! The `safetensors` crate parses and validates the header. Its `read_metadata` is not used, since that needs a map of
//! the whole file, and gives one error for a truncated file and for one with harmless bytes at its end.

use std::path::Path;
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
use safetensors::tensor::Metadata;

use crate::file::{SNIFFED_BYTES, diagnose_bad_download};
use crate::model_file::{ModelFile, TRUNCATED};
use crate::{StoredTensor, Tensors};

const HEADER_START: u64 = size_of::<u64>() as u64;
/// The limit that the format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(crate) fn read(path: &Path) -> Result<Tensors> {
    let file = Arc::new(ModelFile::open(path)?);
    let header_len = read_header_len(&file)?;
    let header: Metadata = serde_json::from_slice(&file.map(HEADER_START, header_len as usize)?)
        .map_err(|error| header_error(path, &error))?;
    let data_start = HEADER_START + header_len;
    if data_start.saturating_add(header.data_len() as u64) > file.len {
        return Err(Error::file(path, TRUNCATED));
    }

    let mut tensors = Tensors::new();
    for (name, info) in header.tensors() {
        let dtype = float_dtype(&info.dtype.to_string());
        let offset = data_start + info.data_offsets.0 as u64;
        let tensor = StoredTensor::new(&file, name.clone(), info.shape.clone(), dtype, offset)?;
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

/// The engine's type for one of safetensors' type names, or else that name as the error.
pub(crate) fn float_dtype(name: &str) -> Result<DType, String> {
    match name {
        "F32" => Ok(DType::F32),
        "F16" => Ok(DType::F16),
        "BF16" => Ok(DType::BF16),
        other => Err(other.into()),
    }
}

fn read_header_len(file: &ModelFile) -> Result<u64> {
    let start = file.map(0, file.len.min(SNIFFED_BYTES as u64) as usize)?;
    if let Some(reason) = diagnose_bad_download(&start) {
        return Err(Error::file(&file.path, reason));
    }
    let Some(&bytes) = start.first_chunk() else { return Err(Error::file(&file.path, TRUNCATED)) };
    let header_len = u64::from_le_bytes(bytes);
    if header_len > MAX_HEADER_BYTES {
        let reason = format!("it is not a safetensors file: it claims a header of {header_len} bytes");
        return Err(Error::file(&file.path, reason));
    }
    Ok(header_len)
}

fn header_error(path: &Path, error: &serde_json::Error) -> Error {
    // The type is the header's only enum. A file with a newer type than the crate knows is not damaged.
    if error.to_string().starts_with("unknown variant") {
        return Error::file(path, format!("it has a tensor of a type that is not supported: {error}"));
    }
    Error::file(path, format!("its header is damaged: {error}"))
}
