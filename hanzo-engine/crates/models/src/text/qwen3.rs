//! Qwen 3: Qwen 2 with a norm on each query and key head, and perhaps with experts.

use serde_json::json;

use super::llama::Llama;
use super::qwen2::Windows;
use super::{llama, qwen2};
use crate::config::{parse, with_defaults};
use crate::names::transpose_input_major_experts;
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Capabilities, TextArchitecture, gguf};

pub(crate) const QWEN3: TextArchitecture = TextArchitecture {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    capabilities: Capabilities { exports_gguf: true, ..Capabilities::DECODER },
    keys: qwen2::ARCHITECTURE.keys,
    gguf: gguf::Mapping::decoder(&["qwen3", "qwen3vl"]),
    configure: |config| {
        let windows: Windows = parse(config)?;
        Ok(Llama::new(config)?.assemble(move |llama, layer, index| {
            Ok(llama.attention(layer, true)?.with_window(windows.of(index)))
        }))
    },
    ..llama::ARCHITECTURE
};

pub(crate) const QWEN3_MOE: TextArchitecture = TextArchitecture {
    name: "qwen3_moe",
    class: "Qwen3MoeForCausalLM",
    capabilities: Capabilities::DECODER,
    gguf: gguf::Mapping::decoder(&["qwen3moe"]),
    // If any layer has a window, all have.
    configure: |config| (QWEN3.configure)(&with_defaults(&json!({"max_window_layers": 0}), config.clone())),
    ..QWEN3
};

pub(crate) const QWEN3_VL_MOE: TextArchitecture = TextArchitecture {
    name: "qwen3_vl_moe_text",
    class: "Qwen3VLMoeTextModel",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &qwen2::KEYS, &OMNI_KEYS],
    gguf: gguf::Mapping::decoder(&["qwen3vlmoe"]),
    configure: |config| (QWEN3_MOE.configure)(&with_defaults(config, json!({"norm_topk_prob": true}))),
    adapt: |tensors| (QWEN3.adapt)(tensors).map(transpose_input_major_experts),
};

/// Qwen 3 Omni has this, and transformers normalizes whatever it says.
const OMNI_KEYS: KeySet = KeySet { harmless: "use_qk_norm", ..KeySet::NONE };
