//! Reads llama.cpp's importance matrices: for each weight matrix, the summed square of each input over some text.

use std::collections::BTreeMap;
use std::path::Path;

use hanzo_engine_core::{Error, Result};

use crate::file::diagnose_bad_download;
use crate::gguf::Gguf;
use crate::model_file::{ModelFile, TRUNCATED};

/// The importance of each input, by the name of the weight. Stacked experts have each expert's values in turn.
///
/// Only the proportions within a matrix matter, so the values are not divided by the number of tokens.
pub type ImportanceMatrix = BTreeMap<String, Vec<f32>>;

/// Reads either of llama.cpp's formats: GGUF, or the older `.dat`.
pub fn read(path: &Path) -> Result<ImportanceMatrix> {
    let file = ModelFile::open(path)?;
    let bytes = file.map(0, file.len as usize)?;
    if let Some(reason) = diagnose_bad_download(&bytes) {
        return Err(Error::file(path, reason));
    }
    let imatrix = if bytes.starts_with(b"GGUF") {
        from_gguf(&Gguf::open(path)?)?
    } else {
        parse_legacy(&bytes)
            .ok_or_else(|| Error::file(path, format!("it is not an importance matrix, or {TRUNCATED}")))?
    };
    if imatrix.is_empty() || !imatrix.values().flatten().all(|value| value.is_finite() && *value >= 0.0) {
        let reason = "it is not an importance matrix, or is damaged; make one with llama-imatrix";
        return Err(Error::file(path, reason));
    }
    Ok(imatrix)
}

fn from_gguf(gguf: &Gguf) -> Result<ImportanceMatrix> {
    let mut imatrix = ImportanceMatrix::new();
    for (name, tensor) in &gguf.tensors {
        if let Some(weight_name) = name.strip_suffix(".in_sum2") {
            imatrix.insert(weight_name.into(), tensor.to_f32()?);
        }
    }
    Ok(imatrix)
}

/// The older format is a count of matrices, and then for each its name, its number of calls and its values.
fn parse_legacy(mut rest: &[u8]) -> Option<ImportanceMatrix> {
    let mut imatrix = ImportanceMatrix::new();
    for _ in 0..take_count(&mut rest)? {
        let name_len = take_count(&mut rest)?;
        let name = str::from_utf8(rest.split_off(..name_len)?).ok()?;
        let _num_calls = take_count(&mut rest)?;
        let value_bytes = take_count(&mut rest)?.checked_mul(size_of::<f32>())?;
        let (words, _) = rest.split_off(..value_bytes)?.as_chunks();
        imatrix.insert(name.into(), words.iter().copied().map(f32::from_le_bytes).collect());
    }
    Some(imatrix)
}

/// Takes a little-endian `i32`, which must not be negative.
fn take_count(rest: &mut &[u8]) -> Option<usize> {
    let bytes = rest.split_off(..size_of::<i32>())?.try_into().ok()?;
    usize::try_from(i32::from_le_bytes(bytes)).ok()
}
