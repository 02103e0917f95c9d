//! The order of query and key rows in a GGUF file.
//!
//! A rope rotates a head's elements in pairs: either neighbours (interleaved), or one from each half. For some
//! architectures llama.cpp uses the other pairing than transformers, and its converter permutes the rows to match.

use hanzo_engine_formats::StoredTensor;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_layers::weights::interleaved_rope_row;
use serde_json::Value;

use super::config::{kv_heads, mrope_sections};
use super::{Keys, Mapping};
use crate::names::MAX_REORDERED_ROWS;

/// The settings that decide the order of a model's query and key rows.
#[derive(Clone, Copy)]
pub struct RopeLayout {
    pub(super) query_heads: usize,
    pub(super) kv_heads: usize,
    /// `None` if whole heads are rotated.
    rotary_dim: Option<usize>,
    has_mrope: bool,
}

impl RopeLayout {
    pub fn from_config(config: &Value) -> Self {
        let count = |key: &str| config[key].as_u64().map(|count| count as usize);
        let query_heads = count("num_attention_heads").unwrap_or(0);
        Self {
            query_heads,
            kv_heads: count("num_key_value_heads").unwrap_or(query_heads),
            rotary_dim: count("rotary_dim"),
            has_mrope: config["rope_parameters"]["mrope_section"].is_array(),
        }
    }

    pub(super) fn from_gguf(file: &Gguf) -> Self {
        let keys = Keys::new(file, file.architecture().unwrap_or_default());
        let query_heads = keys.count("attention.head_count").unwrap_or(0);
        Self {
            query_heads,
            kv_heads: keys.read("attention.head_count_kv", kv_heads).unwrap_or(query_heads),
            rotary_dim: keys.count("rope.dimension_count"),
            has_mrope: mrope_sections(&keys).is_some(),
        }
    }
}

impl Mapping {
    /// For each row as transformers has it, its index in the GGUF tensor `name`.
    ///
    /// Returns `None` if the orders are the same. It does so too for a tensor that does not divide into heads, which is
    /// left for the check of its shape to report.
    pub fn row_order(&self, name: &str, tensor: &StoredTensor, layout: RopeLayout) -> Option<Vec<usize>> {
        let stored_row = if self.interleaves_rope {
            interleaved_rope_row
        } else if self.deinterleaves_mrope && layout.has_mrope {
            deinterleaved_rope_row
        } else {
            return None;
        };
        // In a fused tensor, the value heads follow those that are rotated.
        let (rotated_heads, value_heads) = match name.split('.').nth(2)? {
            "attn_q" => (layout.query_heads, 0),
            "attn_k" => (layout.kv_heads, 0),
            "attn_qkv" => (layout.query_heads.checked_add(layout.kv_heads)?, layout.kv_heads),
            _ => return None,
        };
        let heads = rotated_heads.checked_add(value_heads)?;
        let rows = *tensor.shape.first()?;
        let head_dim = rows.checked_div(heads)?;
        let rotary_dim = layout.rotary_dim.filter(|_| !self.reorders_whole_heads).unwrap_or(head_dim);
        if rows > MAX_REORDERED_ROWS
            || head_dim * heads != rows
            || rotary_dim > head_dim
            || !rotary_dim.is_multiple_of(2)
        {
            return None;
        }
        let rotated_rows = rotated_heads * head_dim;
        let rotated = (0..rotated_rows).map(|row| stored_row(row, head_dim, rotary_dim));
        Some(rotated.chain(rotated_rows..rows).collect())
    }
}

/// The inverse of [`interleaved_rope_row`].
fn deinterleaved_rope_row(row: usize, head_dim: usize, rotary_dim: usize) -> usize {
    let element = row % head_dim;
    if element >= rotary_dim {
        return row;
    }
    let head_start = row - element;
    head_start + element % 2 * (rotary_dim / 2) + element / 2
}
