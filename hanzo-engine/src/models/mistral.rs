//! Mistral: Llama with an optional sliding window.

use serde::Deserialize;

use super::Architecture;
use super::config::{Size, parse};
use super::llama::{self, Llama};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "mistral",
    class: "MistralForCausalLM",
    // Converters write it as Llama, with no window.
    gguf: llama::ARCHITECTURE.gguf,
    configure: |config| {
        let window = parse::<Config>(config)?.sliding_window.map(|window| window.0);
        Ok(Llama::new(config)?
            .assemble(move |llama, layer, _| Ok(llama.attention(layer, false)?.with_window(window))))
    },
};

#[derive(Deserialize)]
struct Config {
    /// Null means no window, but transformers gives one to a config that does not mention it.
    #[serde(default = "default_window")]
    sliding_window: Option<Size>,
}

fn default_window() -> Option<Size> {
    Some(Size(4096))
}
