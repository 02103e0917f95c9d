//! Qwen 3: Qwen 2 with a norm on each query and key head.

use super::config::parse;
use super::llama::Llama;
use super::qwen2::Windows;
use super::{Architecture, gguf};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf: gguf::Mapping::decoder(&["qwen3", "qwen3vl"]),
    configure: |config| {
        let windows: Windows = parse(config)?;
        Ok(Llama::new(config)?.assemble(move |llama, layer, index| {
            Ok(llama.attention(layer, true)?.with_window(windows.of(index)))
        }))
    },
};
