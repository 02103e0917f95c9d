//! Qwen 2 and 2.5: Llama with biases on the queries, keys and values, and windows on chosen layers.

use serde::Deserialize;

use super::llama;
use super::llama::Llama;
use crate::config::{Dimension, parse};
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "qwen2",
    class: "Qwen2ForCausalLM",
    capabilities: Capabilities { exports_gguf: true, ..Capabilities::DECODER },
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: gguf::Mapping::decoder(&["qwen2", "qwen2vl"]),
    configure: |config| {
        let windows: Windows = parse(config)?;
        Ok(Llama::new(config)?.assemble(move |llama, layer, index| {
            Ok(llama.attention(layer, false)?.with_window(windows.of(index)))
        }))
    },
    ..llama::ARCHITECTURE
};

pub(super) const KEYS: KeySet = KeySet {
    read: "use_sliding_window sliding_window max_window_layers",
    // transformers ignores it too. It is vLLM's way past the context that the model was trained on.
    harmless: "dual_chunk_attention_config",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
pub(super) struct Windows {
    use_sliding_window: Option<bool>,
    sliding_window: Option<Dimension>,
    /// Despite its name, the number of layers that come before those with a window.
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
}

impl Windows {
    pub fn of(&self, layer: usize) -> Option<usize> {
        let slides = match &self.layer_types {
            Some(types) => types.get(layer).is_some_and(|kind| kind == "sliding_attention"),
            None => layer >= self.max_window_layers.unwrap_or(28),
        };
        self.sliding_window.filter(|_| slides && self.use_sliding_window == Some(true)).map(|window| window.0)
    }
}
