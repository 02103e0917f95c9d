//! SmolLM 3: Llama in which some layers have no rope (NoPE). Those layers may have a sliding window instead.

use hanzo_engine_core::Result;
use hanzo_engine_layers::DecoderLayer;
use hanzo_engine_layers::weights::Weights;
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "smollm3",
    class: "SmolLM3ForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: gguf::Mapping { names: &["smollm3"], settings: gguf_settings, ..llama::GGUF },
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet {
    read: "no_rope_layers no_rope_layer_interval use_sliding_window sliding_window",
    // transformers ignores this key too.
    harmless: "max_window_layers",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    /// Despite its name, this has a one for each layer with a rope.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Dimension,
    use_sliding_window: Option<bool>,
    sliding_window: Option<Dimension>,
    #[serde(default)]
    layer_types: LayerTypes,
}

impl Config {
    fn has_rope(&self, layer: usize) -> bool {
        match self.no_rope_layers.as_ref().and_then(|flags| flags.get(layer)) {
            Some(&flag) => flag != 0,
            None => !(layer + 1).is_multiple_of(self.no_rope_layer_interval.0),
        }
    }

    fn is_sliding(&self, layer: usize) -> bool {
        self.use_sliding_window == Some(true)
            && self.layer_types.is_sliding(layer).unwrap_or(!self.has_rope(layer))
    }
}

struct SmolLm3 {
    decoder: DecoderConfig,
    config: Config,
}

fn configure(config: &Value) -> Result<Assemble> {
    let json = with_defaults(config, json!({"rope_theta": 2e6, "no_rope_layer_interval": 4}));
    Ok(decoder::assemble(SmolLm3 { decoder: DecoderConfig::new(&json)?, config: parse(&json)? }))
}

impl DecoderModel for SmolLm3 {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let mut attention = self.decoder.attention(weights)?;
        if !self.config.has_rope(index) {
            attention = attention.without_rope();
        }
        if self.config.is_sliding(index) {
            attention = attention.with_sliding_window(self.config.sliding_window.map(usize::from));
        }
        let mlp = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), mlp)
    }
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    config["no_rope_layers"] = keys.rope_layers();
}
