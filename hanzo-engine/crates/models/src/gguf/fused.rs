//! Takes apart the matrices that a converter has joined, row after row, for llama.cpp's speed.

use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::{StoredTensor, Tensors};

use super::heads_of;

/// Replaces each tensor of this `kind`, such as `attn_qkv`, by its `parts`, in the layers that `applies` to.
/// `later_rows` are the heights of all parts but the first, which has the rest.
///
/// A tensor that cannot be so divided is left, and is then reported by its name or by that of a missing part.
pub fn split(
    tensors: &mut Tensors,
    kind: &str,
    parts: &[&str],
    later_rows: &[usize],
    applies: impl Fn(&str) -> bool,
) {
    let infix = format!(".{kind}.");
    let names = Vec::from_iter(tensors.keys().filter(|name| name.contains(&infix)).cloned());
    for name in names {
        let Some((layer, suffix)) = name.split_once(&infix).filter(|(layer, _)| applies(layer)) else {
            continue;
        };
        let Some(pieces) = divided(&tensors[&name], later_rows) else { continue };
        tensors.remove(&name);
        for (part, piece) in parts.iter().zip(pieces) {
            tensors.insert(format!("{layer}.{part}.{suffix}"), piece);
        }
    }
}

/// Separates the queries, keys and values of each layer with attention, which `--fuse-qkv` joins.
pub fn split_attention(file: &Gguf, tensors: &mut Tensors) {
    let size = |key| file.arch_value(key).and_then(|size| size.as_usize());
    let heads = heads_of(file);
    let head_dim = size("attention.key_length")
        .or(size("embedding_length").and_then(|all| all.checked_div(heads.queries)));
    let rows = heads.keys.saturating_mul(head_dim.unwrap_or(0));
    // In a recurrent layer, `attn_qkv` is one matrix of the model's own.
    let attends = |layer: &str| file.tensors.contains_key(&format!("{layer}.attn_output.weight"));
    split(tensors, "attn_qkv", &["attn_q", "attn_k", "attn_v"], &[rows; 2], attends);
}

fn divided(whole: &StoredTensor, later_rows: &[usize]) -> Option<Vec<StoredTensor>> {
    let (&rows, row_shape) = whole.shape.split_first()?;
    let first_rows = later_rows.iter().try_fold(rows, |rest, &own| rest.checked_sub(own))?;
    let dtype = whole.dtype.clone().ok()?;
    let row_len: usize = row_shape.iter().product();
    if first_rows == 0 || later_rows.contains(&0) || !row_len.is_multiple_of(dtype.block_len()) {
        return None;
    }
    let mut pieces = Vec::new();
    let mut first_row = 0;
    for &height in [first_rows].iter().chain(later_rows) {
        let source = whole.clone();
        let start = dtype.bytes_for(first_row * row_len);
        let mut piece = whole.derived(dtype, [&[height], row_shape].concat(), move |bytes| {
            bytes.copy_from_slice(&source.bytes()?[start..start + bytes.len()]);
            Ok(())
        });
        piece.input_transform.clone_from(&whole.input_transform);
        pieces.push(piece);
        first_row += height;
    }
    Some(pieces)
}
