//! Presents a GGUF file as transformers would have saved the model, so that one model definition serves both formats.
//!
//! Three things are translated. The metadata becomes a config (`config.rs`). Tensors get transformers' names, through
//! each architecture's [`Mapping`]. And query and key rows that llama.cpp's converter reordered for its rope are read in
//! their first order (`row_order.rs`). [`export`] goes the other way.

mod config;
pub mod export;
pub(crate) mod fused;
mod keys;
mod row_order;

pub(crate) use config::{to_config, unread_keys};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::prequantized::apply_nvfp4_tensor_scales;
use hanzo_engine_formats::{Tensors, is_in_disk_table};
use hanzo_engine_layers::weights::is_used;
pub(crate) use keys::Keys;
pub use row_order::RopeLayout;
use serde_json::Value;

use crate::names::{NameTable, rename};

/// How one architecture is stored in GGUF.
pub struct Mapping {
    /// The values of `general.architecture`.
    pub names: &'static [&'static str],
    /// Whether the converter reordered query and key rows, so that a head's neighbouring elements rotate together.
    pub(crate) interleaves_rope: bool,
    /// Whether it so reordered whole heads, whatever the file's `rope.dimension_count` says.
    pub(crate) reorders_whole_heads: bool,
    /// Whether it did the opposite in files with a multimodal rope, for which llama.cpp rotates only a head's halves.
    pub(crate) deinterleaves_mrope: bool,
    /// Tables from GGUF's tensor names to transformers'. The first match counts.
    pub(crate) tensors: &'static [&'static NameTable],
    /// Adds to the config the settings that only this architecture has.
    pub(crate) settings: fn(&Keys, &mut Value),
    /// Gives the tensors, still under GGUF's names, the shapes that the model expects.
    pub(crate) rearrange: fn(&Gguf, &mut Tensors),
}

/// The tensor names that all decoders share.
pub(crate) const DECODER_TENSORS: &NameTable = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("cls.output", "score"),
    ("dense_2", "2_Dense.linear"),
    ("dense_3", "3_Dense.linear"),
    ("blk.#.attn_norm", "model.layers.#.input_layernorm"),
    ("blk.#.attn_q", "model.layers.#.self_attn.q_proj"),
    ("blk.#.attn_k", "model.layers.#.self_attn.k_proj"),
    ("blk.#.attn_v", "model.layers.#.self_attn.v_proj"),
    ("blk.#.attn_output", "model.layers.#.self_attn.o_proj"),
    ("blk.#.attn_q_norm", "model.layers.#.self_attn.q_norm"),
    ("blk.#.attn_k_norm", "model.layers.#.self_attn.k_norm"),
    ("blk.#.ffn_norm", "model.layers.#.post_attention_layernorm"),
    ("blk.#.ffn_gate", "model.layers.#.mlp.gate_proj"),
    ("blk.#.ffn_up", "model.layers.#.mlp.up_proj"),
    ("blk.#.ffn_down", "model.layers.#.mlp.down_proj"),
    ("blk.#.attn_qkv", "model.layers.#.self_attn.qkv_proj"),
    ("blk.#.attn_sinks.weight", "model.layers.#.self_attn.sinks"),
    ("blk.#.post_attention_norm", "model.layers.#.post_attention_layernorm"),
    ("blk.#.ffn_gate_inp", "model.layers.#.mlp.gate"),
    ("blk.#.exp_probs_b.bias", "model.layers.#.mlp.gate.e_score_correction_bias"),
    ("blk.#.ffn_gate_exps", "model.layers.#.mlp.experts.gate_proj"),
    ("blk.#.ffn_up_exps", "model.layers.#.mlp.experts.up_proj"),
    ("blk.#.ffn_gate_up_exps", "model.layers.#.mlp.experts.gate_up_proj"),
    ("blk.#.ffn_down_exps", "model.layers.#.mlp.experts.down_proj"),
    ("blk.#.ffn_gate_shexp", "model.layers.#.mlp.shared_experts.gate_proj"),
    ("blk.#.ffn_up_shexp", "model.layers.#.mlp.shared_experts.up_proj"),
    ("blk.#.ffn_down_shexp", "model.layers.#.mlp.shared_experts.down_proj"),
    ("blk.#.ffn_gate_inp_shexp", "model.layers.#.mlp.shared_expert_gate"),
    ("blk.#.nextn.eh_proj", "model.layers.#.eh_proj"),
    ("blk.#.nextn.enorm", "model.layers.#.enorm"),
    ("blk.#.nextn.hnorm", "model.layers.#.hnorm"),
    ("blk.#.nextn.embed_tokens", "model.layers.#.embed_tokens"),
    ("blk.#.nextn.shared_head_norm", "model.layers.#.shared_head.norm"),
    ("blk.#.nextn.shared_head_head", "model.layers.#.shared_head.head"),
];

/// For the files whose `ffn_up` holds the gate projection too.
pub(crate) const FUSED_GATE_UP_TENSORS: &NameTable = &[("blk.#.ffn_up", "model.layers.#.mlp.gate_up_proj")];

impl Mapping {
    /// The mapping of a decoder that has only the shared tensors and settings.
    pub(crate) const fn decoder(names: &'static [&'static str]) -> Self {
        Self {
            names,
            interleaves_rope: false,
            reorders_whole_heads: false,
            deinterleaves_mrope: false,
            tensors: &[DECODER_TENSORS],
            settings: |_, _| {},
            rearrange: |_, _| {},
        }
    }

    /// The tensors under GGUF's names, with those that the converter fused taken apart.
    pub fn unfused(&self, file: &Gguf, mut tensors: Tensors) -> Tensors {
        (self.rearrange)(file, &mut tensors);
        tensors
    }

    /// The file's weights under transformers' names. A tensor that has no such name is an error, because the model would
    /// run without it and be wrong.
    pub fn tensors(&self, file: &Gguf) -> Result<Tensors> {
        let num_layers = config::num_layers(&Keys::new(file, file.architecture()?)).unwrap_or(usize::MAX);
        self.tensors_where(file, |name| is_used(name, num_layers, true))
    }

    /// The same for the tensors whose GGUF names `is_wanted` accepts.
    pub(crate) fn tensors_where(&self, file: &Gguf, is_wanted: impl Fn(&str) -> bool) -> Result<Tensors> {
        let mut stored = apply_nvfp4_tensor_scales(file.tensors.clone())?;
        for (name, transform) in file.hadamard_transforms()? {
            if let Some(tensor) = stored.get_mut(name) {
                tensor.input_transform = Some(transform);
            }
        }
        let architecture = file.architecture()?;
        let rope_layout = RopeLayout::from_gguf(file);

        let mut tensors = Tensors::new();
        for (name, mut tensor) in self.unfused(file, stored) {
            // These scales are for a way of quantizing the KV cache that the engine does not use.
            let is_cache_scale = name.ends_with(".k_scale") || name.ends_with(".v_scale");
            if is_cache_scale || config::is_rope_setting(&name) || !is_wanted(&name) {
                continue;
            }
            let renamed = self.transformers_name(&name);
            // A table that stays on disk may have a type that the kernels lack.
            if !renamed.as_deref().is_some_and(is_in_disk_table) {
                tensor.supported_dtype()?;
            }
            let Some(renamed) = renamed else {
                return Err(Error::Unsupported(format!(
                    "this `{architecture}` model is a variant that is not supported: it has a tensor `{name}`"
                )));
            };
            tensor.row_order = self.row_order(&name, &tensor, rope_layout);
            tensors.insert(renamed, tensor);
        }
        Ok(tensors)
    }

    pub fn transformers_name(&self, gguf_name: &str) -> Option<String> {
        rename(gguf_name, self.tensors)
    }

    pub fn gguf_name(&self, transformers_name: &str) -> Option<String> {
        let reversed = Vec::from_iter(self.tensors.iter().copied().flatten().map(|&(from, to)| (to, from)));
        rename(transformers_name, &[&reversed])
    }
}

/// The number of rows of a matrix. A matrix of one row may be stored as a vector.
pub(crate) fn rows_of(file: &Gguf, tensor: &str) -> Option<usize> {
    file.tensors.get(tensor).map(|tensor| tensor.shape.iter().rev().skip(1).product())
}
