//! Qwen 3: Qwen 2 with a norm on each query and key head.

use super::config::parse;
use super::llama::Llama;
use super::qwen2::Windows;
use super::{Architecture, gguf};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf: gguf::Mapping { name: "qwen3", interleaves_rope: false },
    configure: |config| {
        let (windows, llama) = (parse::<Windows>(config)?, Llama::new(config)?);
        let epsilon = llama.epsilon;
        Ok(llama.assemble(move |attention, weights, layer| {
            attention.with_window(windows.of(layer)).with_qk_norms(weights, epsilon)
        }))
    },
};
