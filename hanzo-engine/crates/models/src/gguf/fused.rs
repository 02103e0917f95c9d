//! Takes apart the matrices whose rows a converter has concatenated, for llama.cpp's speed.

use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::{StoredTensor, Tensors};

use super::RopeLayout;

/// Replaces each tensor of the `fused` kind, such as `attn_qkv`, by its `parts`, in the layers that `applies_to` accepts.
/// `later_rows` has the number of rows of each part but the first, which has the rest.
///
/// A tensor that cannot be so divided is left, and is then reported by its name or by that of a missing part.
pub(crate) fn split(
    tensors: &mut Tensors,
    fused: &str,
    parts: &[&str],
    later_rows: &[usize],
    applies_to: impl Fn(&str) -> bool,
) {
    let infix = format!(".{fused}.");
    let names = Vec::from_iter(tensors.keys().filter(|name| name.contains(&infix)).cloned());
    for name in names {
        if let Some((layer, suffix)) = name.split_once(&infix)
            && applies_to(layer)
            && let Some(pieces) = split_rows(&tensors[&name], later_rows)
        {
            tensors.remove(&name);
            for (part, piece) in parts.iter().zip(pieces) {
                tensors.insert(format!("{layer}.{part}.{suffix}"), piece);
            }
        }
    }
}

/// Separates the queries, keys and values of each attention layer, which the converter's `--fuse-qkv` joins.
pub(crate) fn split_attention(file: &Gguf, tensors: &mut Tensors) {
    let size = |key| file.arch_value(key).and_then(|size| size.as_usize());
    let RopeLayout { query_heads, kv_heads, .. } = RopeLayout::from_gguf(file);
    let head_dim =
        size("attention.key_length").or_else(|| size("embedding_length")?.checked_div(query_heads));
    let kv_rows = kv_heads.saturating_mul(head_dim.unwrap_or(0));
    // In a recurrent layer, `attn_qkv` is a matrix that transformers has too.
    let has_attention = |layer: &str| file.tensors.contains_key(&format!("{layer}.attn_output.weight"));
    split(tensors, "attn_qkv", &["attn_q", "attn_k", "attn_v"], &[kv_rows; 2], has_attention);
}

/// Returns tensors that read their bytes from `fused` when they are loaded.
fn split_rows(fused: &StoredTensor, later_rows: &[usize]) -> Option<Vec<StoredTensor>> {
    let (&total_rows, row_shape) = fused.shape.split_first()?;
    let first_rows = later_rows.iter().try_fold(total_rows, |left, &rows| left.checked_sub(rows))?;
    let dtype = fused.dtype.clone().ok()?;
    let row_len: usize = row_shape.iter().product();
    if first_rows == 0 || later_rows.contains(&0) || !row_len.is_multiple_of(dtype.block_len()) {
        return None;
    }
    let mut pieces = Vec::new();
    let mut start_row = 0;
    for &rows in [first_rows].iter().chain(later_rows) {
        let source = fused.clone();
        let start = dtype.bytes_for(start_row * row_len);
        let mut piece = fused.derived(dtype, [&[rows], row_shape].concat(), move |bytes| {
            bytes.copy_from_slice(&source.bytes()?[start..start + bytes.len()]);
            Ok(())
        });
        piece.input_transform.clone_from(&fused.input_transform);
        pieces.push(piece);
        start_row += rows;
    }
    Some(pieces)
}
