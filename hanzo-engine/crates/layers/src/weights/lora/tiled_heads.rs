//! Fits a PEFT LoRA of Gated DeltaNet to a GGUF model, whose value heads are in another order.
//!
//! transformers groups the value heads by their key head. llama.cpp's converter tiles them: first one for each key
//! head, then the next for each.

use std::sync::Arc;

use hanzo_engine_formats::InputTransform;
use hanzo_engine_formats::adapter::LoraPair;
use serde_json::Value;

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
        (config["value_heads_are_tiled"] == true && heads.value_heads.is_multiple_of(heads.key_heads))
            .then_some(heads)
    }

    /// Reorders the pair of the layer `name`, if that has value heads. One of a wrong size is left for its check to report.
    pub fn reorder(self, name: &str, pair: &mut LoraPair) {
        let (rows, values) = (pair.up.shape[0], self.value_heads * self.value_dim);
        let Some((_, layer)) = name.split_once(".linear_attn.") else { return };
        match layer.trim_end_matches(".weight") {
            // The values come last.
            "in_proj_qkv" | "in_proj_z" if rows >= values => {
                let first = rows - values;
                let tiled = self.grouped_places(self.value_dim).map(|place| first + place);
                pair.up.row_order = Some((0..first).chain(tiled).collect());
            }
            "in_proj_a" | "in_proj_b" if rows == self.value_heads => {
                pair.up.row_order = Some(self.grouped_places(1).collect());
            }
            "out_proj" if pair.down.columns() == values => {
                let mut tiled_places = vec![0; values];
                for (tiled, grouped) in self.grouped_places(self.value_dim).enumerate() {
                    tiled_places[grouped] = tiled;
                }
                pair.down.input_transform = Some(Arc::new(InputTransform::column_permutation(tiled_places)));
            }
            _ => {}
        }
    }

    /// For each place among the tiled heads, which have `len` values each, its place among the grouped ones.
    fn grouped_places(self, len: usize) -> impl Iterator<Item = usize> {
        let per_key_head = self.value_heads / self.key_heads;
        (0..self.value_heads).flat_map(move |tiled| {
            let grouped = tiled % self.key_heads * per_key_head + tiled / self.key_heads;
            grouped * len..(grouped + 1) * len
        })
    }
}
