//! Qwen 2 and 2.5: Llama with biases on the queries, keys and values, and an optional sliding window on the later layers.

use hanzo_engine_core::Result;
use hanzo_engine_layers::DecoderLayer;
use hanzo_engine_layers::weights::Weights;
use serde::Deserialize;
use serde_json::Value;

use crate::config::{Dimension, parse};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "qwen2",
    class: "Qwen2ForCausalLM",
    capabilities: Capabilities { exports_gguf: true, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: gguf::Mapping::decoder(&["qwen2", "qwen2vl"]),
    ..TextArchitecture::decoder(configure)
};

pub(super) const KEYS: KeySet = KeySet {
    read: "use_sliding_window sliding_window max_window_layers",
    // vLLM uses this key to go past the context that the model was trained on. transformers ignores it.
    harmless: "dual_chunk_attention_config",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
pub(super) struct WindowConfig {
    use_sliding_window: Option<bool>,
    sliding_window: Option<Dimension>,
    /// Despite its name, this is the number of layers that come before those with a window.
    max_window_layers: Option<usize>,
    #[serde(default)]
    layer_types: LayerTypes,
}

impl WindowConfig {
    pub fn window(&self, layer: usize) -> Option<usize> {
        let is_sliding =
            self.layer_types.is_sliding(layer).unwrap_or(layer >= self.max_window_layers.unwrap_or(28));
        if is_sliding && self.use_sliding_window == Some(true) {
            self.sliding_window.map(usize::from)
        } else {
            None
        }
    }
}

struct Qwen2 {
    decoder: DecoderConfig,
    windows: WindowConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    Ok(decoder::assemble(Qwen2 { decoder: DecoderConfig::new(config)?, windows: parse(config)? }))
}

impl DecoderModel for Qwen2 {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let attention = self.decoder.attention(weights)?.with_sliding_window(self.windows.window(index));
        let mlp = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), mlp)
    }
}
