//! SmolLM 3: Llama in which some layers have no rope, and perhaps a window instead.

use serde::Deserialize;
use serde_json::json;

use super::llama;
use super::llama::Llama;
use crate::config::{Dimension, parse, with_defaults};
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "smollm3",
    class: "SmolLM3ForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: gguf::Mapping {
        names: &["smollm3"],
        settings: |keys, config| config["no_rope_layers"] = keys.rope_layers(),
        ..llama::ARCHITECTURE.gguf
    },
    configure: |config| {
        let config = with_defaults(config, json!({"rope_theta": 2e6, "no_rope_layer_interval": 4}));
        let own: Config = parse(&config)?;
        Ok(Llama::new(&config)?.assemble(move |llama, layer, index| {
            let stated = own.no_rope_layers.as_ref().and_then(|flags| flags.get(index));
            let rotates =
                stated.map_or(!(index + 1).is_multiple_of(own.no_rope_layer_interval.0), |&flag| flag != 0);
            let slides = own
                .layer_types
                .as_ref()
                .and_then(|types| types.get(index))
                .map_or(!rotates, |kind| kind == "sliding_attention");
            let window = own.sliding_window.filter(|_| slides && own.use_sliding_window == Some(true));
            Ok(llama.attention(layer, false)?.with_rope(rotates).with_window(window.map(|window| window.0)))
        }))
    },
    ..llama::ARCHITECTURE
};

const KEYS: KeySet = KeySet {
    read: "no_rope_layers no_rope_layer_interval use_sliding_window sliding_window",
    // transformers ignores it too.
    harmless: "max_window_layers",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    /// Despite its name, it has a one for each layer with a rope.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Dimension,
    use_sliding_window: Option<bool>,
    sliding_window: Option<Dimension>,
    layer_types: Option<Vec<String>>,
}
