//! The safetensors header: a length, then JSON that places each tensor.

use std::path::Path;
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::file::{CUT_SHORT, ModelFile, impostor};
use crate::{StoredTensor, Tensors};

/// The limit that the format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// Our type for one of safetensors' names, or else that name.
pub(super) fn float_type(name: &str) -> Result<DType, String> {
    match name {
        "F32" => Ok(DType::F32),
        "F16" => Ok(DType::F16),
        "BF16" => Ok(DType::BF16),
        other => Err(other.into()),
    }
}

pub(super) fn read(path: &Path) -> Result<Tensors> {
    let file = Arc::new(ModelFile::open(path)?);
    let start = file.map(0, file.len.min(256) as usize)?;
    if let Some(reason) = impostor(&start) {
        return Err(Error::file(path, reason));
    }
    let header_len = u64::from_le_bytes(*start.first_chunk().ok_or_else(|| Error::file(path, CUT_SHORT))?);
    if header_len > MAX_HEADER_BYTES {
        return Err(Error::file(
            path,
            format!("it is not a safetensors file: it claims a header of {header_len} bytes"),
        ));
    }
    let damaged =
        |reason: &dyn std::fmt::Display| Error::file(path, format!("its header is damaged: {reason}"));
    let header: Map<String, Value> =
        serde_json::from_slice(&file.map(8, header_len as usize)?).map_err(|error| damaged(&error))?;

    let mut tensors = Tensors::new();
    for (name, entry) in header.into_iter().filter(|(name, _)| name != "__metadata__") {
        let Entry { dtype, shape, data_offsets: [begin, end] } =
            serde_json::from_value(entry).map_err(|error| damaged(&format_args!("`{name}`: {error}")))?;
        let dtype = float_type(&dtype);
        let tensor = StoredTensor::new(&file, name, shape, dtype, begin.saturating_add(8 + header_len))?;
        if let Ok(dtype) = tensor.dtype
            && end.checked_sub(begin) != Some(dtype.bytes_for(tensor.element_count()) as u64)
        {
            return Err(damaged(&format_args!("the size of `{}` does not match its shape", tensor.name)));
        }
        tensors.insert(tensor.name.clone(), tensor);
    }
    Ok(tensors)
}
