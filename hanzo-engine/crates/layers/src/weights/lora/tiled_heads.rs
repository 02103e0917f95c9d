//! Fits a PEFT LoRA for Gated DeltaNet layers to a GGUF model, which stores the value heads in another order.
//!
//! Several value heads share each key head. transformers *groups* them: all of key head 0's, and then all of key head
//! 1's. llama.cpp's converter *tiles* them: the first value head of every key head, and then the second of each.

use std::sync::Arc;

use hanzo_engine_formats::InputTransform;
use hanzo_engine_formats::adapter::LoraPair;
use serde_json::Value;

/// The head counts of a model whose value heads are tiled.
#[derive(Clone, Copy)]
pub struct TiledHeads {
    key_heads: usize,
    value_heads: usize,
    value_dim: usize,
}

impl TiledHeads {
    /// `None` unless the model has its heads tiled.
    pub fn in_config(config: &Value) -> Option<Self> {
        let size = |key: &str| {
            config[key].as_u64().filter(|size| (1..1 << 16).contains(size)).map(|size| size as usize)
        };
        let heads = Self {
            key_heads: size("linear_num_key_heads")?,
            value_heads: size("linear_num_value_heads")?,
            value_dim: size("linear_value_head_dim")?,
        };
        let is_tiled = config["value_heads_are_tiled"] == true;
        (is_tiled && heads.value_heads.is_multiple_of(heads.key_heads)).then_some(heads)
    }

    /// Reorders the LoRA pair for the weight `name`, if that has a dimension of value heads.
    ///
    /// A pair of the wrong size is left as it is, for the shape check to report.
    pub fn reorder(self, name: &str, pair: &mut LoraPair) {
        let rows = pair.up.shape[0];
        let value_width = self.value_heads * self.value_dim;
        let Some((_, layer)) = name.split_once(".linear_attn.") else { return };
        match layer.trim_end_matches(".weight") {
            // The value heads are the last rows, after any queries and keys.
            "in_proj_qkv" | "in_proj_z" if rows >= value_width => {
                let first = rows - value_width;
                let tiled = self.grouped_indices(self.value_dim).map(|index| first + index);
                pair.up.row_order = Some((0..first).chain(tiled).collect());
            }
            "in_proj_a" | "in_proj_b" if rows == self.value_heads => {
                pair.up.row_order = Some(self.grouped_indices(1).collect());
            }
            "out_proj" if pair.down.columns() == value_width => {
                let mut tiled_indices = vec![0; value_width];
                for (tiled, grouped) in self.grouped_indices(self.value_dim).enumerate() {
                    tiled_indices[grouped] = tiled;
                }
                pair.down.input_transform = Some(Arc::new(InputTransform::column_permutation(tiled_indices)));
            }
            _ => {}
        }
    }

    /// For each index in tiled order, the index in grouped order, where each head has `len` elements.
    fn grouped_indices(self, len: usize) -> impl Iterator<Item = usize> {
        let per_key_head = self.value_heads / self.key_heads;
        (0..self.value_heads).flat_map(move |tiled| {
            let grouped = tiled % self.key_heads * per_key_head + tiled / self.key_heads;
            grouped * len..(grouped + 1) * len
        })
    }
}
