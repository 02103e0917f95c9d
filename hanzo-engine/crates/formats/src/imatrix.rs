//! llama.cpp's importance matrices: the mean square of each input of each matrix, over some text.

use std::collections::BTreeMap;
use std::path::Path;

use hanzo_engine_core::{Error, Result};

use crate::file::{CUT_SHORT, ModelFile, impostor};
use crate::gguf::Gguf;

/// By the name of the weight. A stack has each expert's in turn.
pub type ImportanceMatrix = BTreeMap<String, Vec<f32>>;

/// Reads either form: GGUF, or the older one.
pub fn read(path: &Path) -> Result<ImportanceMatrix> {
    let file = ModelFile::open(path)?;
    let bytes = file.map(0, file.len as usize)?;
    let squares = match impostor(&bytes) {
        Some(reason) => return Err(Error::file(path, reason)),
        None if bytes.starts_with(b"GGUF") => from_gguf(&Gguf::open(path)?)?,
        None => older(&bytes)
            .ok_or_else(|| Error::file(path, format!("it is not an importance matrix, or {CUT_SHORT}")))?,
    };
    if squares.is_empty() || !squares.values().flatten().all(|square| square.is_finite() && *square >= 0.0) {
        return Err(Error::file(
            path,
            "it is not an importance matrix, or is damaged; make one with llama-imatrix",
        ));
    }
    Ok(squares)
}

/// Only their proportions within a matrix matter, so the counts of tokens are not needed.
fn from_gguf(file: &Gguf) -> Result<ImportanceMatrix> {
    let sums = file.tensors.iter().filter_map(|(name, sums)| Some((name.strip_suffix(".in_sum2")?, sums)));
    sums.map(|(name, sums)| Ok((name.to_owned(), sums.to_f32()?))).collect()
}

/// A count, and then for each matrix its name, its number of calls and its values.
fn older(mut rest: &[u8]) -> Option<ImportanceMatrix> {
    fn count(rest: &mut &[u8]) -> Option<usize> {
        usize::try_from(i32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)).ok()
    }
    let entries = (0..count(&mut rest)?).map(|_| {
        let len = count(&mut rest)?;
        let name = str::from_utf8(rest.split_off(..len)?).ok()?.to_owned();
        let (_calls, len) = (count(&mut rest)?, count(&mut rest)?);
        Some((
            name,
            rest.split_off(..len.checked_mul(4)?)?
                .as_chunks()
                .0
                .iter()
                .map(|&word| f32::from_le_bytes(word))
                .collect(),
        ))
    });
    entries.collect()
}
